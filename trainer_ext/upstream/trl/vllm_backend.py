"""TRL's `VLLMGeneration` as the backend of an `Engine`.

TRL still starts the engine, talks to the server and translates the sampling settings. But it takes the processes for
replicas that each hold the whole model. So the weights come from our stream, and the `Engine` deals out the prompts.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.modules.patches import Patches
from strategies.refusal import Refusal
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature

_WHY = "the engine deals out the prompts"
# A rollout function may change these, on the one rank of its replica that runs it.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_completion_length", "logprobs"),
    *("generation_kwargs", "structured_outputs_regex", "return_sampling_mask"),
)
_NUM_FIELDS = 5  # that `generate` returns, each a list with an entry for each prompt, or None


def adopting_vllm(trainer_class: type, engine: Any) -> Patches:
    """Until the patches are undone, the `VLLMGeneration` that the trainer builds becomes `engine`'s backend."""
    patches = Patches()
    for module in {sys.modules[cls.__module__] for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.")}:
        if (own := vars(module).get("VLLMGeneration")) is not None:
            patches.set(module, "VLLMGeneration", functools.partial(_build, own, engine), "it gets whole weights")
    return patches


def _build(cls: Any, engine: Any, *, accelerator: Any, **settings: Any) -> Any:
    require(Feature.VLLM)
    if settings["mode"] == "colocate" and (size := settings["tensor_parallel_size"]) > 1:
        raise Refusal(
            f"vllm_tensor_parallel_size={size}: a colocated engine has one GPU. For more, start `vllm serve` with "
            f'--tensor-parallel-size {size} on GPUs of its own, and set vllm_mode="server".'
        )
    with Patches() as patches:
        module = sys.modules[cls.generate.__module__]
        if hasattr(module, "select_adapter_sync"):  # newer TRL would save this rank's part of them for the server
            patches.set(module, "select_adapter_sync", lambda *_, **__: False, "adapters are merged")
        generation = cls(accelerator=_Ranks(accelerator), **settings)
    engine.backend = VllmBackend(generation, engine)
    return generation


class _Ranks:
    """An accelerator whose processes are the ranks. TRL writes its counts to RANK and WORLD_SIZE, for good."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self.process_index = accelerator.topology.world.rank
        self.num_processes = accelerator.topology.world.size

    def __getattr__(self, name: str) -> Any:
        return getattr(self.accelerator, name)


class VllmBackend:
    """Its prompts are pairs of token ids and images. It takes over `generation`'s `sync_weights` and `generate`."""

    def __init__(self, generation: Any, engine: Any) -> None:
        self.generation = generation
        self.engine = engine
        self.is_server = generation.mode == "server"
        self._sleeps = not self.is_server and generation.enable_sleep_mode
        self._whole_model: Any = None
        # TRL would put it to sleep between the turns of a conversation, and waking takes all ranks.
        generation.enable_sleep_mode = False
        generation._iter_named_params = self._named_weights
        self._sync_weights = generation.sync_weights
        self._generate = generation.generate
        # By name, since a replica's first rank announces its calls of these.
        generation.sync_weights = lambda: engine.refresh()
        generation.generate = self._generate_on_engine

    def load(self, whole_model: Any) -> None:
        self._whole_model = whole_model
        if self._sleeps:
            torch.cuda.empty_cache()  # vLLM maps its own memory, and cannot take what torch keeps
            self.generation.llm.wake_up(tags=["weights"])
        self._sync_weights()
        if self._sleeps:  # last, so that the buckets have had its room
            torch.cuda.empty_cache()
            self.generation.llm.wake_up(tags=["kv_cache"])

    def run(self, prompts: Sequence[tuple[list[int], Any]], settings: dict[str, Any]) -> list[Any]:
        ids = [each for each, _ in prompts]
        images = [each for _, each in prompts]
        module = sys.modules[self._generate.__module__]
        with Patches() as patches:
            for name in _SAMPLING:
                patches.set(self.generation, name, settings[name], "as on the rank that asks")
            patches.set(module, "gather_object", lambda own: own, _WHY)
            patches.set(module, "broadcast_object_list", lambda *_, **__: None, _WHY)
            fields = self._generate(ids, images if any(images) else None, settings["num_generations"])
        return list(zip(*([None] * len(ids) if field is None else field for field in fields), strict=True))

    def park(self) -> bool:
        if self._sleeps:
            self.generation.llm.sleep(level=2)  # which drops the weights
        return not self._sleeps

    def _named_weights(self) -> Iterator[tuple[str, Tensor]]:
        for tensors in self._whole_model.saved_tensors(merge_adapters=True, dtype=None):
            yield from tensors.items()

    def _generate_on_engine(
        self, prompts: list[list[int]], images: list[Any] | None, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        settings = {name: getattr(self.generation, name) for name in _SAMPLING} | {"num_generations": num_generations}
        with profiler or contextlib.nullcontext():
            results = self.engine.generate(list(zip(prompts, images or [None] * len(prompts), strict=True)), settings)
        fields = ([result[index] for result in results] for index in range(_NUM_FIELDS))
        return tuple(None if field and field[0] is None else field for field in fields)
