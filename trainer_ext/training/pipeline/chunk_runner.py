"""Runs a function that calls the model, such as the trainer's step, for one chunk and with the right RNG state."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from strategies.compat import tree_flatten, tree_leaves, tree_unflatten
from strategies.pipeline.chunk_pass import Arguments, ChunkPass, Key
from strategies.pipeline.record import LossPattern, MicroBatchRecord, ModelCall
from strategies.pipeline.remote_tensor import RemoteReads, remote_tensors_in
from strategies.refusal import PipelineRefusal, Refusal
from strategies.tensors.checksum import tensor_checksum
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.runtime.callers import users_line
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.training.data.batch_copy import fresh_copy
from trainer_ext.training.loss_state import LossState

_NO_CONTEXT = contextlib.nullcontext()
_PLAIN_TYPES = (Tensor, bool, int, float, str, type(None))


@dataclass
class Rehearsal:
    """For a loss that feeds one call's result into the next, which only the last chunk could do.

    All stages first run it together without gradients. The chunks then take these true arguments.
    """

    rng_state: RngState | None = None  # at its start
    arguments: list[Arguments] = field(default_factory=list)  # of each call
    generations: list[tuple[Any, RngState]] = field(default_factory=list)  # each result, and the state after it


class ChunkRunner:
    """A `Refusal` is noted in the record and not raised, so that the other stages hear of it and don't wait."""

    def __init__(
        self, models: Sequence[ModelCalls], loss_pattern: LossPattern, is_guarded: bool, sends_eagerly: bool = False
    ) -> None:
        """The first of `models` is the trained one. `is_guarded` turns on the weight guard for it."""
        self.models = models
        self.loss_pattern = loss_pattern
        self.is_guarded = is_guarded
        self.sends_eagerly = sends_eagerly
        self.loss_state: LossState | None = None
        self.compares_first_call = False  # its arguments may depend on state that differs between the chunks
        self.parallel = models[0].parallel
        self.device = models[0].parallel.topology.device

    def run(
        self,
        chunk: int,
        function: Callable[[], Any],
        record: MicroBatchRecord,
        received: dict[Key, Tensor],
        seeds: Callable[[int], object],
        rehearsal: Rehearsal | None = None,
    ) -> tuple[ChunkPass, Any]:
        """`seeds(n)` seeds the layers' RNG in the n-th call of a model."""
        chunk_modules = [calls.parallel.pipeline.chunk_modules[chunk] for calls in self.models]
        listener = _Listener(self, chunk, seeds, rehearsal, record)
        chunk_pass = ChunkPass(chunk_modules, self.loss_pattern, record, received, listener, self.sends_eagerly)
        if record.is_abandoned:
            return chunk_pass, None
        for calls in self.models:
            is_guarded = self.is_guarded and (calls is self.models[0] or calls.layout.tensor > 1)
            function = functools.partial(calls.run, calls.parallel.chunks[chunk], function, is_guarded=is_guarded)
        lockstep = self.models[0].lockstep
        rng = RngScope(self.device)
        rng.state = record.rng_state  # so that the user's code draws on every chunk what it drew on the first
        result = None
        try:
            with rng.active(), self.loss_state.of_chunk(chunk) if self.loss_state else _NO_CONTEXT:
                result = chunk_pass.run(function)
            if lockstep.is_voting:
                lockstep.leave("ends its part of the loss")
            if chunk_pass.missed_weights:
                raise PipelineRefusal(
                    f"This batch or this loss needs {chunk_pass.missed_weights[0]} on a pipeline stage that doesn't "
                    "hold it."
                )
        except Refusal as refusal:
            advice = f" Or use {self.parallel.plan.instead()}." if isinstance(refusal, PipelineRefusal) else ""
            record.refusal = record.refusal or f"{refusal}{advice}"
            record.is_abandoned = True
        if record.is_abandoned:
            chunk_pass.outgoing.clear()
        return chunk_pass, result


class _Listener:
    """Gives the user's code one stream of random numbers on all chunks, and each chunk's layers one of their own."""

    def __init__(
        self,
        runner: ChunkRunner,
        chunk: int,
        seeds: Callable[[int], object],
        rehearsal: Rehearsal | None,
        record: MicroBatchRecord,
    ) -> None:
        self.runner = runner
        self.record = record
        self.chunk = chunk
        self.seeds = seeds
        self.rehearsal = rehearsal
        self.num_generated = 0
        self._is_in_layers = False

    def begin_call(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        self._is_in_layers = False
        arguments = (args, kwargs)
        if number == 0:  # nothing has differed between the chunks yet, but for the loss's own state
            if self.runner.compares_first_call:
                self._compare_with_first_chunk(arguments)
            return arguments, (None, None)
        if self.rehearsal is not None and number < len(self.rehearsal.arguments):
            arguments = _as_rehearsed(arguments, self.rehearsal.arguments[number])
        form, values = _fingerprint(arguments)
        return arguments, (form, [*values, *(_modes(each.parallel.model) for each in self.runner.models)])

    def _compare_with_first_chunk(self, arguments: Arguments) -> None:
        own = {
            index: tensor_checksum(leaf) if isinstance(leaf, Tensor) else repr(leaf)
            for index, leaf in enumerate(tree_leaves(arguments))
            if type(leaf) in _PLAIN_TYPES and not getattr(leaf, "requires_grad", False)
        }
        first = self.record.notes.setdefault("first call", own)
        if any(own[index] != first[index] for index in own.keys() & first.keys()):
            raise PipelineRefusal(
                f"The model's inputs at {users_line()} differ between the pipeline's stages. The first stage starts a "
                "micro-batch before the loss of the one before is known, so they cannot depend on what compute_loss "
                "notes after its call of the model, nor on an unseeded generator. Update that state in the callback "
                "on_step_end."
            )

    def enter_stack(self, number: int, call: ModelCall, hidden: Tensor) -> None:
        device = self.runner.device
        self.runner.models[call.model].parallel.split.state.tokens.enter(hidden.shape[:-1])
        call.token_shape = tuple(hidden.shape[:-1])
        if not self._is_in_layers:
            self._is_in_layers = True
            call.rng_state = call.rng_state or RngState.capture(device)
            RngState.seeded(device, self.seeds(number), self.chunk).restore(device)

    def end_call(self, number: int, call: ModelCall) -> None:
        loss_pattern = self.runner.loss_pattern
        may_call_again = number + 1 < loss_pattern.num_calls or loss_pattern.is_chained
        if call.rng_state is not None and may_call_again:  # back to the stream that all chunks share
            call.rng_state.restore(self.runner.device)


def is_in_chunk() -> bool:
    return RemoteReads.current is not None


def is_in_last_chunk() -> bool:
    return isinstance(chunk_pass := RemoteReads.current, ChunkPass) and chunk_pass.chunk == chunk_pass.last_chunk


def rehearsed_generation() -> Any:
    """What `generate` returned in the rehearsal. A chunk cannot wait for the others token by token."""
    chunk_pass = RemoteReads.current
    assert isinstance(chunk_pass, ChunkPass) and isinstance(chunk_pass.listener, _Listener)
    listener = chunk_pass.listener
    listener.num_generated += 1
    if listener.rehearsal is None or listener.num_generated > len(listener.rehearsal.generations):
        chunk_pass.abandon(LossPattern(num_generations=listener.num_generated, is_chained=True))
    result, rng_state = listener.rehearsal.generations[listener.num_generated - 1]
    rng_state.restore(listener.runner.device)
    return fresh_copy(result)


def _as_rehearsed(arguments: Arguments, rehearsed: Arguments) -> Arguments:
    """The rehearsal's arguments, but for tensors that need a gradient, which the rehearsed ones lack."""
    own, structure = tree_flatten(arguments)
    others, other_structure = tree_flatten(rehearsed)
    if structure != other_structure:
        return arguments
    pairs = zip(own, others, strict=True)
    return tree_unflatten([a if getattr(a, "requires_grad", False) else b for a, b in pairs], structure)


def _modes(model: nn.Module) -> tuple[bool, set[str]]:
    """What a loss may set between calls, as it may choose an adapter by an earlier result."""
    adapted = (each for each in model.modules() if "base_layer" in each._modules)
    return model.training, {repr((each.disable_adapters, each.active_adapters)) for each in adapted}


def _fingerprint(arguments: Arguments) -> tuple[Any, Any]:
    """One for the arguments' shapes and names, and one for their values.

    On all chunks but the last, earlier calls have returned zeros. So an argument that depends on an earlier call has
    different fingerprints on different chunks.
    """
    leaves = tree_leaves(arguments)
    if remote_tensors_in(leaves) or not all(isinstance(leaf, _PLAIN_TYPES) for leaf in leaves):
        raise PipelineRefusal(
            "A call of the model after the first takes a cache, or embeddings that the loss made itself, and a stage "
            "has only its own part of those. Pass token ids."
        )
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    form = [(tuple(each.shape), each.dtype, each.requires_grad) for each in tensors], torch.is_grad_enabled()
    sums = (tensor_checksum(each) for each in tensors)
    return (form, list(arguments[1])), [*sums, *(repr(leaf) for leaf in leaves if not isinstance(leaf, Tensor))]
