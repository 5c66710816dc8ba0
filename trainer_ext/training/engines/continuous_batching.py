"""transformers' continuous batching, on a copy of the model that exists only while it generates."""

import contextlib
import copy
import gc
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import Trainer

from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import local_part
from strategies.refusal import Refusal
from trainer_ext.model.fast_paths.selection import autocast_dtype
from trainer_ext.model.kv_cache import numbers_per_token
from trainer_ext.training.generation import free_bytes

_MAX_BATCH_TOKENS = 8192  # transformers' default
_MEMORY_SHARE = 0.5  # TRL's default, of what is free
_SPARE_BLOCKS = 1.25  # the scheduler starts no request in the last 15% of the cache
_GIB = 2**30


class ContinuousBatching:
    """Its settings are a `GenerationConfig` and a `ContinuousBatchingConfig`."""

    is_server = False

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self._copy: Any = None

    def load(self, whole_model: Any) -> None:
        args = self.trainer.args
        dtype = autocast_dtype(args)
        self._refuse_unless_it_fits(whole_model, dtype)
        self._copy = whole_model.on_device(dtype).eval()
        if getattr(args, "cast_lm_head_to_fp32", False):
            _keep_embeddings_dtype(self._copy)

    def run(self, prompts: Sequence[list[int]], settings: tuple[Any, Any]) -> list[Any]:
        sampling, batching = map(copy.deepcopy, settings)
        # TRL repeats a prompt for each completion. Asked for once, it is computed once, and its cache is forked.
        num_copies = math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompts)))
        sampling.num_return_sequences = num_copies
        self._size_cache(batching, prompts, sampling.max_new_tokens)
        with _collecting_new_objects_only():
            outputs = self._copy.generate_batch(
                list(prompts[::num_copies]), generation_config=sampling, continuous_batching_config=batching
            )
        # It logs an error, and returns whatever it has by then.
        errors = [output.error for output in outputs.values() if output.error is not None]
        if errors or len(outputs) != len(prompts):
            cause = errors[0] if errors else f"it returned {len(outputs)} of {len(prompts)} completions"
            raise RuntimeError(f"Continuous batching failed: {cause}")
        return list(outputs.values())

    def park(self) -> bool:
        for weight in self._copy.parameters() if self._copy is not None else ():
            weight.data = weight.new_empty(0)  # reference cycles would keep its memory until the next collection
        self._copy = None
        return False

    def _size_cache(self, batching: Any, prompts: Sequence[list[int]], num_new_tokens: int | None) -> None:
        """To what these prompts need. Left alone, it takes its whole share of the memory, after a trial run."""
        if batching.num_blocks is not None or getattr(batching, "num_sectors", None) is not None:
            return
        model = self._copy
        share = batching.max_memory_percent or _MEMORY_SHARE
        if model.device.type == "cpu":  # each rank would take its share of the whole machine
            batching.max_memory_percent = share / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if num_new_tokens is None:
            return
        pages = (math.ceil((len(prompt) + num_new_tokens) / batching.page_size) for prompt in prompts)
        num_blocks = math.ceil(_SPARE_BLOCKS * sum(pages))
        batch_tokens = batching.max_batch_tokens or min(_MAX_BATCH_TOKENS, sum(map(len, prompts)))
        # Beside the cache lies a mask, with a row for each token of a batch.
        numbers = num_blocks * batching.page_size * (numbers_per_token(model.config) + batch_tokens)
        if 2 * numbers * model.dtype.itemsize <= share * free_bytes(model.device):  # as much again for activations
            batching.num_blocks = num_blocks
            batching.max_batch_tokens = batch_tokens

    def _refuse_unless_it_fits(self, whole_model: Any, dtype: torch.dtype | None) -> None:
        topology = whole_model.parallel.topology
        needed = whole_model.bytes_on_device(dtype)
        free = max(free_bytes(topology.device) - self._optimizer_bytes_to_come(whole_model.parallel), 0)
        if topology.layout.splits_model:
            free = min(topology.cpu_world.all_gather_object(free))
        if needed > free:
            raise Refusal(
                f"use_transformers_continuous_batching=True needs a whole copy of the model on each rank. That takes "
                f"{needed / _GIB:.3g} GiB, and training leaves {free / _GIB:.3g} GiB. Use a vLLM server, with "
                'use_vllm=True and vllm_mode="server". Or leave both out, and the model generates as it is split.'
            )

    def _optimizer_bytes_to_come(self, parallel: Any) -> int:
        """The first update creates the state. Without this, the copy might fit in the first step alone."""
        optimizer = self.trainer.optimizer
        if optimizer is None or optimizer.state or "optimizer" in parallel.plan.options.offloaded:
            return 0
        if "betas" not in optimizer.defaults:  # only Adam's kind is known to keep two numbers for each weight
            return 0
        is_8bit = "8bit" in self.trainer.args.optim
        parts = (local_part(weight) for group in optimizer.param_groups for weight in group["params"])
        return sum(2 * (part.numel() if is_8bit else part.nbytes) for part in parts if not part.is_meta)


@contextlib.contextmanager
def _collecting_new_objects_only() -> Iterator[None]:
    """It ends with a collection, to free its cache. Walking all that is imported would take a third of a second."""
    if gc.get_freeze_count():  # the program has seen to that
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _keep_embeddings_dtype(model: Any) -> None:
    """Beside a tied head in fp32, TRL's hook casts them to the dtype of the trained layers, and not the copy's."""
    dtype = next(ModelStructure.of(model).layers[0].parameters()).dtype
    model.get_input_embeddings().register_forward_hook(lambda _module, _inputs, output: output.to(dtype))
