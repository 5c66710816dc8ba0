"""A training step under a pipeline: each chunk runs the trainer's own step function, and computes its part of it.

Which tensors a loss needs is learned as it runs. A step in which a chunk lacked one is completed with zeros, so that no
rank is left waiting. It is then dropped and run again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.compat import tree_map_only
from strategies.mesh.topology import Topology
from strategies.ops.weight_gradients import Deferred
from strategies.pipeline.chunk_pass import StopChunk
from strategies.pipeline.executor import Outgoing
from strategies.pipeline.record import LossPattern, MicroBatchRecord
from strategies.pipeline.schedule.jobs import Job
from strategies.refusal import PipelineRefusal, Refusal, refuse
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.training.data.batch_copy import fresh_copy
from trainer_ext.training.pipeline.all_stages import AllStagesForward
from trainer_ext.training.pipeline.chunk_runner import ChunkRunner, Rehearsal


class Findings:
    """What the micro-batches that have passed the last chunk showed."""

    def __init__(self) -> None:
        self.discovered = LossPattern()
        self.needs_rerun = False
        self.refusal: str | None = None

    def add(self, record: MicroBatchRecord) -> None:
        self.discovered |= record.discovered
        self.needs_rerun |= record.needs_rerun
        self.refusal = self.refusal or record.refusal

    @property
    def has_news(self) -> bool:
        return self.needs_rerun or self.refusal is not None or self.discovered != LossPattern()

    def settle(self, loss_pattern: LossPattern, topology: Topology, instead: str) -> LossPattern:
        """Merges all ranks' findings into `loss_pattern`. `instead` names the layouts to suggest. Collective."""
        everyones = topology.cpu_world.all_gather_object(self)
        refuse(each.refusal for each in everyones if each.refusal)
        learned = functools.reduce(LossPattern.__or__, (each.discovered for each in everyones), loss_pattern)
        if learned == loss_pattern and any(each.needs_rerun for each in everyones):
            raise Refusal(
                "A later call of the model depends on an earlier one by more than the values of its arguments: by a "
                f"gradient, a branch, or state that the loss keeps. A pipeline cannot follow that. Use {instead}."
            )
        return learned


class _BackwardRoot(torch.autograd.Function):
    """One number from which backward reaches all of a chunk's outputs. Data parallelism hangs its hooks on it."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        return None, *gradients


class TrainingWork:
    """The executor's worker for one step. `step(micro_batch)` runs `training_step` and returns the loss that it asked
    to run backward from. `key` must differ by step and by replica."""

    def __init__(
        self,
        runner: ChunkRunner,
        step: Callable[[int], Tensor],
        rng: RngScope,
        key: object,
        rehearsals: Sequence[Rehearsal] = (),
    ) -> None:
        self.runner = runner
        self.parallel = runner.parallel
        self.step = step
        self.rng = rng
        self.key = key
        self.rehearsals = rehearsals
        self.findings = Findings()
        # By micro-batch and chunk: the loss, or the layers' outputs if the chunk was abandoned.
        self._backward_starts: dict[tuple[int, int], tuple[Tensor | None, list[Tensor]]] = {}
        self._deferred: dict[tuple[int, int], Deferred] = {}

    def forward(self, job: Job, record: Any, received: dict[Any, Tensor]) -> tuple[Any, Outgoing]:
        _, micro_batch, chunk = job
        rehearsal = self.rehearsals[micro_batch] if self.rehearsals else None
        record = record or MicroBatchRecord(rehearsal.rng_state if rehearsal else self.rng.state)
        is_run = not record.is_abandoned
        step = functools.partial(self.step, micro_batch)
        chunk_pass, loss = self.runner.run(
            chunk, step, record, received, lambda n: (self.key, micro_batch, n), rehearsal
        )
        if chunk == min(self.parallel.chunks) and record.calls:  # the next micro-batch draws on from here
            self.rng.state = record.calls[-1].rng_state or self.rng.state
        if chunk == chunk_pass.last_chunk:
            self.findings.add(record)
        if is_run and not record.refusal:
            start = (None, chunk_pass.layer_outputs) if record.is_abandoned else (loss, [])
            self._backward_starts[micro_batch, chunk] = start
        return record, chunk_pass.outgoing

    def backward(self, job: Job, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        if (start := self._backward_starts.pop((job.micro_batch, job.chunk), None)) is None:
            return
        root, unfinished = start
        chunk = self.parallel.chunks[job.chunk]
        if unfinished:  # another replica may have gone on, and its backward needs this rank
            outputs = unfinished
            gradients = [each.new_zeros(each.shape) for each in unfinished]
        if outputs:
            root = _BackwardRoot.apply(gradients, *outputs)
        elif root is None or not root.requires_grad:  # this batch met frozen weights alone; another's may not have
            if not any(placement.tensor.requires_grad for placement in chunk.placements):
                return
            root = torch.zeros((), device=self.parallel.topology.device, requires_grad=True)
        deferred: Deferred | None = None
        if job.kind == "backward_input":
            self._deferred[job.micro_batch, job.chunk] = deferred = []
        try:
            self.parallel.backward(chunk, root, deferred=deferred)
        except PipelineRefusal as refusal:  # noted, so that the other stages hear of it and don't wait
            self.findings.refusal = self.findings.refusal or f"{refusal} Or use {self.parallel.plan.instead()}."
            self.findings.needs_rerun = True  # which drops the step's gradients

    def backward_weight(self, job: Job) -> None:
        if (deferred := self._deferred.pop((job.micro_batch, job.chunk), None)) is not None:
            self.parallel.backward_weights(self.parallel.chunks[job.chunk], deferred)


@contextlib.contextmanager
def on_all_stages(
    models: Sequence[AllStagesForward], key: object, micro_batch: int, is_guarded: bool = False
) -> Iterator[None]:
    """For a user's code that may call any of `models`. A call's dropout is the one that it would get in a chunk."""
    numbers = itertools.count()
    with contextlib.ExitStack() as contexts:
        for each in models:
            each.seeds = lambda: (key, micro_batch, next(numbers))
            contexts.enter_context(each.active())
            contexts.enter_context(each.calls.managed())
        contexts.enter_context(models[0].calls.holding_no_weights(is_guarded))
        yield


def rehearse(models: Sequence[AllStagesForward], loss_pattern: LossPattern, function: Callable[[], Any]) -> Rehearsal:
    """For use inside `on_all_stages`. Runs a loss up to its last call, for the true arguments of all its calls."""
    device = models[0].topology.device
    is_generating = False
    rehearsal = Rehearsal(RngState.capture(device))

    def leave_if_complete() -> None:
        if (
            len(rehearsal.arguments) >= loss_pattern.num_calls
            and len(rehearsal.generations) >= loss_pattern.num_generations
        ):
            raise StopChunk

    def on_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_generating:
            rehearsal.arguments.append(tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs)))
            leave_if_complete()

    def on_generate(generate: Callable[[], Any]) -> Any:
        nonlocal is_generating
        is_generating = True
        result = None
        try:
            result = generate()
        finally:
            is_generating = False
        rehearsal.generations.append((fresh_copy(result), RngState.capture(device)))
        leave_if_complete()
        return result

    try:
        for each in models:
            each.on_call = on_call
            each.on_generate = on_generate
        with contextlib.suppress(StopChunk):
            function()
    finally:
        for each in models:
            each.on_call = each.on_generate = None
    return rehearsal
