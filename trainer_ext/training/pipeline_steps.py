"""The computing behind a pipeline's jobs: the trainer's own step function, seen through each chunk's window."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.compat import tree_flatten, tree_unflatten
from strategies.ops.weight_gradients import Deferred
from strategies.pipeline.jobs import Job
from strategies.pipeline.p2p import P2PCommunicator
from strategies.refusal import PipelineRefusal, Refusal, refuse
from trainer_ext.model.calls import ModelCalls
from trainer_ext.runtime.rng import RngScope, RngState


class ChunkRunner:
    """Runs what comes before the layers once a chunk, each time with the same RNG state.

    A `Refusal` is noted and not raised, so that the other stages hear of it and don't wait for ever.
    """

    def __init__(self, calls: ModelCalls, rng: RngScope, is_guarded: bool, key: object) -> None:
        """`key` seeds the RNG from the first layer on, and so must differ by step and by replica."""
        self.calls, self.parallel, self.rng, self.is_guarded = calls, calls.parallel, rng, is_guarded
        self.key = key
        self.refusal: str | None = None
        self._rng_states: dict[int, RngState] = {}  # by micro-batch: the state that its first chunk here met

    def run(self, micro_batch: int, index: int, function: Callable[[], Any], received: Tensor | None) -> Any:
        chunks, device, shared = self.parallel.chunks, self.rng.device, self.rng
        assert shared.state is not None
        is_first_here = index == min(chunks)
        if is_first_here:
            self._rng_states[micro_batch] = shared.state
        own = RngScope(device)
        own.state = self._rng_states.pop(micro_batch) if index == max(chunks) else self._rng_states[micro_batch]

        def enter_layers() -> None:
            # From here on the stages run different code, so each chunk gets an RNG state of its own.
            if is_first_here:
                shared.state = RngState.capture(device)
            RngState.seeded(device, self.key, micro_batch, index).restore(device)

        try:
            with own.active():
                return self.calls.run(
                    chunks[index], function, received, is_guarded=self.is_guarded, on_entry=enter_layers
                )
        except Refusal as refusal:
            advice = f" Or use {self.parallel.plan.instead()}." * isinstance(refusal, PipelineRefusal)
            self.refusal = self.refusal or f"{refusal}{advice}"
            return None


class TrainingWork:
    """The executor's worker for one step. `step(micro_batch)` runs `training_step` and returns the loss
    that it asked to run backward from."""

    def __init__(self, runner: ChunkRunner, step: Callable[[int], Tensor]) -> None:
        self.runner, self.parallel, self.step = runner, runner.parallel, step
        self._deferred: dict[tuple[int, int], Deferred] = {}

    def forward(self, job: Job, received: Tensor | None) -> Tensor | None:
        output = self.runner.run(job.micro_batch, job.chunk, lambda: self.step(job.micro_batch), received)
        if output is None or output.requires_grad:
            return output
        # This batch met frozen weights alone. Another replica's may not have, and its backward needs this rank.
        is_trained = any(p.tensor.requires_grad for p in self.parallel.chunks[job.chunk].placements)
        return output.detach().requires_grad_(is_trained)

    def backward(self, job: Job, output: Tensor, gradient: Tensor | None) -> None:
        deferred: Deferred | None = None
        if job.kind == "backward_input":
            self._deferred[job.micro_batch, job.chunk] = deferred = []
        self.parallel.backward(self.parallel.chunks[job.chunk], output, gradient, deferred)

    def backward_weight(self, job: Job) -> None:
        if (deferred := self._deferred.pop((job.micro_batch, job.chunk), None)) is not None:
            self.parallel.backward_weights(self.parallel.chunks[job.chunk], deferred)


def run_forward_only(runner: ChunkRunner, function: Callable[[], Any]) -> Any:
    """Pass one batch through the chunks in turn. Every stage gets what `function` returned on the last."""
    parallel, topology = runner.parallel, runner.parallel.topology
    p2p, rank_of, result = (
        P2PCommunicator(topology),
        dict(enumerate(chunk.stage for chunk in parallel.split.chunks)),
        None,
    )
    for index in sorted(parallel.chunks):
        if rank_of.get(index - 1, topology.pipeline.rank) != topology.pipeline.rank:
            arriving = p2p.recv_activation(rank_of[index - 1])
            result = arriving.wait() if arriving else None
        if index == 0 or result is not None:
            result = runner.run(0, index, function, result)
        if rank_of.get(index + 1, topology.pipeline.rank) != topology.pipeline.rank:
            p2p.send_activation(result, rank_of[index + 1])
    p2p.flush()
    return _from_last_stage(runner, result)


def _from_last_stage(runner: ChunkRunner, result: Any) -> Any:
    """The structure goes over the CPU group, and the tensors between the devices."""
    topology, source = runner.parallel.topology, runner.parallel.last_stage
    is_source = topology.pipeline.rank == source
    leaves, structure = tree_flatten(result if is_source else None)
    meta_leaves = [leaf.to("meta") if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    reports: Sequence[Any] = topology.cpu_model.all_gather_object(
        (runner.refusal, tree_unflatten(meta_leaves, structure))
    )
    refuse(refusal for refusal, _ in reports if refusal)
    meta_leaves, structure = tree_flatten(reports[runner.parallel.reporter][1])
    for index, leaf in enumerate(meta_leaves):
        if isinstance(leaf, Tensor):
            own = leaves[index].to(topology.device) if is_source else torch.empty_like(leaf, device=topology.device)
            meta_leaves[index] = topology.pipeline.broadcast(own.contiguous(), source)
    return tree_unflatten(meta_leaves, structure)


def fresh_copy(inputs: Any) -> Any:
    """A loss may pop labels or mask tokens in place, and the next chunk must start from the same batch."""
    return copy.deepcopy(inputs)
