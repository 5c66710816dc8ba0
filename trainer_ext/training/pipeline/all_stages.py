"""A pipelined forward without gradients whose result every stage gets, for code such as `generate`.

All stages run the same code. A call of the model passes through the chunks one by one, and the last stage broadcasts
the result. Only one stage works at a time, but the code may do anything with that result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies.compat import tree_leaves, tree_map_only
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.pipeline.executor import Executor, Outgoing
from strategies.pipeline.interception import intercept_calls
from strategies.pipeline.record import LossPattern, MicroBatchRecord, ModelCall
from strategies.pipeline.schedule.jobs import Job
from strategies.pipeline.schedule.program import forward_tick
from strategies.refusal import Refusal
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.runtime.rng import RngState
from trainer_ext.training.pipeline.chunk_runner import ChunkRunner, is_in_chunk
from trainer_ext.training.pipeline.stage_cache import StageCache


class ForwardWork:
    """An executor's worker for a pipeline without backward."""

    def __init__(
        self, forward: Callable[[Job, MicroBatchRecord | None, dict[Any, Tensor]], tuple[MicroBatchRecord, Outgoing]]
    ) -> None:
        self._forward = forward

    def forward(self, job: Job, record: Any, received: dict[Any, Tensor]) -> tuple[Any, Outgoing]:
        return self._forward(job, record, received)

    def backward(self, job: Job, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        raise TypeError(f"{job} is in a schedule of forwards")

    def backward_weight(self, job: Job) -> None:
        raise TypeError(f"{job} is in a schedule of forwards")


class AllStagesForward:
    """While it is active, each call of one pipelined model is collective, and returns its result on every stage."""

    def __init__(self, calls: ModelCalls) -> None:
        self.calls = calls
        self.parallel = calls.parallel
        self.topology = calls.parallel.topology
        self.pipeline = calls.parallel.pipeline
        self.loss_pattern = LossPattern()
        self.seeds: Callable[[], object] = lambda: None  # of a call's dropout
        # Set by `rehearse`. The first sees a call's arguments before it runs, and the second wraps `generate`.
        self.on_call: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None
        self.on_generate: Callable[[Callable[[], Any]], Any] | None = None
        self.is_active = self._is_in_unit = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self.is_active:
            yield
            return
        pipeline_modules = self.pipeline.probed.pipeline_modules
        outside_layers = pipeline_modules.units.keys() - pipeline_modules.output_lengths.keys()
        with Patches() as patches:
            why = "every pipeline stage gets the result of a call"
            intercept_calls(patches, pipeline_modules.parents, self._call, why)
            intercept_calls(patches, outside_layers, self._call_unit, why)
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False

    def stay_active(self) -> None:
        """For a frozen model, which the user's code may call at any time."""
        self._activity = self.active()
        self._activity.__enter__()

    def gather_root_weights(self) -> None:
        for chunk in self.parallel.chunks.values():
            self.parallel.gather_root_weights(chunk)

    @contextlib.contextmanager
    def _managed(self) -> Iterator[None]:
        # Weights that were first gathered in inference mode could never be trained.
        released = contextlib.nullcontext() if self.calls.is_managed else self.parallel.released_after()
        with self.calls.unguarded(), torch.inference_mode(False), torch.no_grad(), released:
            yield

    def _call(self, parent: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_in_chunk():
            return run(*args, **kwargs)
        if not self.calls.is_managed:
            self.calls.meet("calls the model")
        if self.on_call is not None:
            self.on_call(args, kwargs)
        cache = StageCache(kwargs, self.pipeline.chunk_modules)
        seed = self.seeds()
        with self._managed():
            while True:
                record, result = self._pass_through(parent, args, kwargs, cache, seed)
                # What the modules returned is of no use to the other stages.
                record.rng_state = None
                record.calls = [ModelCall(0, None, token_shape=c.token_shape) for c in record.calls]
                record, result = from_stage(
                    self.topology, self.parallel.last_stage, (record, cache.removed_from(result))
                )
                if record.refusal:
                    raise Refusal(record.refusal)
                if not record.needs_rerun:
                    cache.mirror(record.notes, record.calls[0].token_shape, self.topology)
                    return cache.restored_to(result)
                # A chunk missed an activation. It is sent from now on, and the call runs again.
                before = self.loss_pattern
                self.loss_pattern = self.loss_pattern | LossPattern(readers=record.discovered.readers)
                if cache.is_given or self.loss_pattern == before:
                    raise Refusal(
                        "This call needs a result from inside another pipeline stage, and cannot be run again, as it "
                        "has filled its cache. Pass use_cache=False."
                    )

    def _pass_through(
        self, parent: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cache: StageCache, seed: object
    ) -> tuple[MicroBatchRecord, Any]:
        """Runs this rank's chunks. The record and the result are complete on the last stage alone."""
        topology = self.topology
        stage_of = self.pipeline.stage_of
        runner = ChunkRunner([self.calls], self.loss_pattern, is_guarded=False, sends_eagerly=True)
        last = (MicroBatchRecord(), None)

        def forward(
            job: Job, record: MicroBatchRecord | None, received: dict[Any, Tensor]
        ) -> tuple[MicroBatchRecord, Outgoing]:
            nonlocal last
            record = record or MicroBatchRecord(RngState.capture(topology.device))
            # Each chunk gets containers of its own, since a model may add to a mapping that it is given.
            own_args, own_kwargs = tree_map_only(Tensor, lambda tensor: tensor, (args, kwargs))
            with cache.seen_by(job.chunk, record.notes):
                call = functools.partial(parent, *own_args, **own_kwargs)
                chunk_pass, result = runner.run(job.chunk, call, record, received, lambda _: seed)
            last = record, result
            return record, chunk_pass.outgoing

        executor = Executor(stage_of, topology, ForwardWork(forward), has_backward=False)
        executor.run(
            job
            for tick in range(len(stage_of))
            for job in forward_tick(stage_of, topology.pipeline.rank, tick, range(1))
        )
        return last

    def _call_unit(self, unit: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Outside the model's forward, as `generate` calls a vision tower. The first stage that holds it runs it."""
        owners = [modules.chunk for modules in self.pipeline.chunk_modules if unit in modules.own]
        if is_in_chunk() or self._is_in_unit or not owners or next(unit.parameters(), None) is None:
            return run(*args, **kwargs)
        # Only one stage runs it, so its random draws are undone, and the stages go on sampling alike.
        devices = [] if self.topology.device.type == "cpu" else [self.topology.device]
        self._is_in_unit = True
        result = None
        try:
            with self._managed(), torch.random.fork_rng(devices):
                if (chunk := self.parallel.chunks.get(owners[0])) is not None:
                    result = self.calls.run(chunk, functools.partial(run, *args, **kwargs), is_guarded=False)
                return from_stage(self.topology, self.pipeline.stage_of[owners[0]], result)
        finally:
            self._is_in_unit = False


def from_stage(topology: Topology, stage: int, value: Any) -> Any:
    """Broadcasts that stage's `value`. The structure goes over the CPU group, and the tensors between the devices."""
    is_source = topology.pipeline.rank == stage
    layout = topology.layout
    source = layout.rank_at(layout.model_axes, pipeline=stage)
    value = value if is_source else None
    own_tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    shapes = tree_map_only(Tensor, lambda tensor: _Shape(tensor.shape, tensor.dtype), value)

    def broadcast(shape: _Shape) -> Tensor:
        tensor = next(own_tensors).to(topology.device) if is_source else shape.empty(topology.device)
        return topology.pipeline.broadcast(tensor.contiguous(), stage)

    return tree_map_only(_Shape, broadcast, topology.cpu_model.broadcast_object(shapes, source))


class _Shape:
    """Not a tuple, which `tree_map_only` would take apart."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)
