"""`model.generate` on a split model, whoever calls it.

The ranks of a replica must sample the same tokens. Replicas finish at different times, so at stage 3 they either
gather the weights once, or go on running forwards until the last has finished.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from accelerate.utils import send_to_device

from strategies.sharding.sharded import Sharded
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.model.guards.lockstep import refuse_unequal_inputs
from trainer_ext.model.guards.partial_cache import mark_caches
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.runtime.rng import RngState
from trainer_ext.training.pipeline.all_stages import AllStagesForward
from trainer_ext.training.pipeline.chunk_runner import is_in_chunk, rehearsed_generation
from trainer_ext.training.pipeline.stage_cache import can_cache
from trainer_ext.training.steps import Steps

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Generation:
    """Stands in for the model's `generate`. `watched` wraps a call that all ranks must make."""

    def __init__(self, calls: ModelCalls, args: Any, watched: Wrapper, all_stages: AllStagesForward | None) -> None:
        """`all_stages` is needed for a model that a pipeline cuts."""
        self.calls = calls
        self.parallel = calls.parallel
        self.args = args
        self.watched = watched
        self.all_stages = all_stages
        self.topology = calls.parallel.topology
        core = calls.parallel.core
        self._is_gathered = False
        if self.topology.layout.splits_model and hasattr(type(core), "generate"):
            own = core.generate
            generate = functools.wraps(own)(functools.partial(self._generate, own))
            self.parallel.split.patches.set(core, "generate", generate, "ranks sample alike, and replicas finish apart")

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, forwards send nothing between replicas. Collective, within a call that the trainer manages."""
        if self._is_gathered:
            yield
            return
        resharding = _layers(self.parallel, gathers_for_each_use=True)
        with self.calls.unguarded():
            gather_kept_layers(self.parallel)
            for layer in resharding:
                layer.set_reshard_after_forward(False, recurse=False)
                layer.unshard()
        self._is_gathered = True
        try:
            with self.calls.lockstep.suspended():
                yield
        finally:
            self._is_gathered = False
            with self.calls.unguarded():
                for layer in resharding:
                    layer.set_reshard_after_forward(True, recurse=False)
                    layer.reshard()

    def gathered_if_room(self) -> contextlib.AbstractContextManager:
        """Collective."""
        lacks_room = self.topology.cpu_world.any([not self._may_gather()])[0]
        return contextlib.nullcontext() if lacks_room else self.gathered()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layout = self.topology.layout
        run = functools.wraps(generate)(lambda: self._in_step_with_replicas(generate, args, kwargs))
        if self.all_stages is not None:
            if is_in_chunk():
                return rehearsed_generation()
            run = functools.wraps(generate)(functools.partial(self._through_pipeline, self.all_stages, run))
        if self.calls.is_managed:
            lockstep = self.calls.lockstep
            if lockstep.is_voting:
                lockstep.before_call("calls generate", needs_replicas=self.calls.forward_needs_replicas)
            with lockstep.suspended():
                return run()
        is_shared = self.parallel.plan.data_parallel.is_sharded or layout.experts_span_replicas
        needs_all_ranks = is_shared or layout.num_replicas == 1
        run = functools.wraps(generate)(functools.partial(self._outside_steps, run, (args, kwargs)))
        if not needs_all_ranks:
            self.calls.lockstep.meet("calls generate", tuple(layout.model_axes))
        result = self.watched(run)() if needs_all_ranks else run()
        if layout.tensor * layout.pipeline > 1:
            mark_caches(result, kwargs)
        return result

    def _outside_steps(self, run: Callable[[], Any], inputs: Any) -> Any:
        parallel = self.parallel
        topology = self.topology
        refuse_unequal_inputs(topology.cpu_model, inputs)
        topology.cpu_model.broadcast_object(RngState.capture(topology.device), 0).restore(topology.device)
        # Weights that were first gathered in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad(), parallel.released_after():
            return run() if self.all_stages else self.calls.run(parallel.chunks[0], run, is_guarded=False)

    def _in_step_with_replicas(self, generate: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.all_stages is not None:
            num_layers = len(self.all_stages.pipeline.probed.pipeline_modules.stacks[-1])
            kwargs = kwargs | ({} if can_cache(self.parallel.core, kwargs, num_layers) else {"use_cache": False})
        if self.topology.layout.experts_span_replicas:  # every forward needs the other replicas
            kwargs = kwargs | {"synced_gpus": True}
        if self._is_gathered or not _layers(self.parallel, gathers_for_each_use=True):
            return generate(*args, **kwargs)
        if self.topology.cpu_world.any([not self._may_gather()])[0]:
            return generate(*args, **kwargs | {"synced_gpus": True})
        with self.gathered():
            return generate(*args, **kwargs)

    def _may_gather(self) -> bool:
        """Half of the free memory is left for the cache. TRL's arguments have a switch of their own."""
        with self.calls.unguarded():
            layers = _layers(self.parallel, gathers_for_each_use=True)
            size = sum(p.numel() * p.dtype.itemsize for layer in layers for p in layer.parameters())
        return getattr(self.args, "ds3_gather_for_generation", True) and 2 * size <= free_bytes(self.topology.device)

    def _through_pipeline(self, all_stages: AllStagesForward, run: Callable[[], Any]) -> Any:
        """Each forward passes through all stages, and every stage gets the logits."""
        with self.calls.unguarded(), self.calls.managed(), all_stages.active():
            all_stages.gather_root_weights()
            return all_stages.on_generate(run) if all_stages.on_generate else run()


def generate_alike(steps: Steps, *args: Any, **kwargs: Any) -> Any:
    """In evaluation mode, and with the same tokens on all replicas."""
    model: Any = steps.parallel.model
    args, kwargs = send_to_device((args, kwargs), steps.topology.device)
    was_training = model.training
    model.eval()
    try:
        with steps.accelerator.rng_tracker.common.active():
            return model.generate(*args, **kwargs)
    finally:
        model.train(was_training)


def gather_kept_layers(parallel: ParallelModel) -> None:
    """Stages 1 and 2 keep a layer once they have gathered it. After this, replicas need not call the model alike."""
    for layer in _layers(parallel, gathers_for_each_use=False):
        layer.unshard()


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def _layers(parallel: ParallelModel, gathers_for_each_use: bool) -> list[Any]:
    wrappers = dict.fromkeys(each for wrappers in parallel.wrappers.values() for each in wrappers)
    return [
        layer
        for each in wrappers
        if isinstance(each, Sharded) and each.gathers_for_each_use == gathers_for_each_use
        for layer in each.part.layers
    ]
