"""One chunk's share of one micro-batch, through the user's own loss and the model's own forward.

Within each call of a model, a unit that an earlier chunk ran is *replayed* from the record, with a stand-in for each
tensor that was not sent. The chunk's own units run, and are added to the record. After its last layer the chunk leaves
the loss, unless another call is to come. It then goes on *blind*: later layers return zeros, and nothing is recorded.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn

from strategies import compat
from strategies.modules.stack import hidden_input, hidden_output
from strategies.pipeline.chunk_modules import ChunkModules
from strategies.pipeline.effects import Collected, Shared, entries, shared_containers, write, writes_since
from strategies.pipeline.record import Effects, LossPattern, MicroBatchRecord, ModelCall, Origin, TensorInfo
from strategies.pipeline.remote_tensor import RemoteReads, RemoteTensor, ResultUse, remote_tensors_in
from strategies.refusal import PipelineRefusal

Key = tuple[int, Origin]  # of a tensor: the number of its call, and its origin there
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StopChunk(BaseException):
    """Not an `Exception`, so that a handler in the user's loss lets it pass."""


class _StopLayer(BaseException):
    """The chunk ends in the middle of a layer, and goes on blind."""


class CallListener(Protocol):
    def begin_call(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        """The arguments to use, and their fingerprint."""

    def enter_stack(self, number: int, call: ModelCall, hidden: Tensor) -> None: ...

    def end_call(self, number: int, call: ModelCall) -> None: ...


class ChunkPass(RemoteReads):
    """`chunk_modules` has this chunk's modules in each model. `sends_eagerly` sends more, so that less is missed."""

    def __init__(
        self,
        chunk_modules: Sequence[ChunkModules],
        loss_pattern: LossPattern,
        record: MicroBatchRecord,
        received: dict[Key, Tensor],
        listener: CallListener,
        sends_eagerly: bool = False,
    ) -> None:
        super().__init__()
        self.chunk_modules = chunk_modules
        self.loss_pattern = loss_pattern
        self.record = record
        self.listener = listener
        self.chunk = chunk_modules[0].chunk
        self.last_chunk = chunk_modules[0].last_chunk
        self.sends_eagerly = sends_eagerly
        self.outgoing: dict[Key, tuple[Tensor, int]] = {}  # each with the chunk that is to get it next
        self.layer_outputs: list[Tensor] = []  # the last of each call that has a gradient
        self.num_calls = 0
        self._received = received
        self._call: ModelCall | None = None  # the one that is running
        self._invocations: Counter[str] = Counter()
        self._returned: set[Hashable] = set()  # the origins of stand-ins that the user's code was given
        self._stack_input: Tensor | None = None
        self._is_in_cut_layer = False

    def run(self, function: Callable[[], Any]) -> Any:
        """What `function` returns, on the last chunk."""
        self._relay()
        outer = RemoteReads.current
        RemoteReads.current = self
        result = None
        try:
            with contextlib.ExitStack() as contexts:
                for model, modules in enumerate(self.chunk_modules):
                    pipeline_modules = modules.pipeline_modules
                    contexts.enter_context(
                        compat.calls_through(pipeline_modules.parents, functools.partial(self._call_parent, model))
                    )
                    contexts.enter_context(
                        compat.calls_through(pipeline_modules.units, functools.partial(self._call_unit, model))
                    )
                result = function()
            if not self.num_calls:
                raise PipelineRefusal("With a pipeline, compute_loss must call the model for every micro-batch.")
            result = self.require(result) if self.chunk == self.last_chunk else None
        except StopChunk:
            pass
        except Exception:
            if not (self.missed or self.record.needs_rerun):  # or else zeros may have caused it
                raise
            self.record.is_abandoned = True
        finally:
            RemoteReads.current = outer
        for origin in self.missed:
            self.record.needs_rerun = True
            if isinstance(origin, Origin):
                self.record.discovered.add_reader(origin, self.chunk)
        return result

    @property
    def missed_weights(self) -> list[str]:
        return sorted(origin for origin in self.missed if isinstance(origin, str))

    def abandon(self, discovered: LossPattern) -> NoReturn:
        """Before the user's code could see a wrong value."""
        self.record.discovered |= discovered
        self.record.needs_rerun = self.record.is_abandoned = True
        raise StopChunk

    def touch(self, origins: frozenset[Hashable]) -> None:
        if (
            self._call is None
            and self.use is not ResultUse.DISCARDED
            and any(isinstance(each, Origin) for each in origins)
        ):
            self.missed |= origins | self._returned  # it may go on to read the others
            self.abandon(LossPattern())

    def _call_parent(self, model: int, _: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:
            if self._call.model != model:
                raise PipelineRefusal("One model is called from inside another, and a pipeline cuts each by itself.")
            return run(*args, **kwargs)
        number = self.num_calls
        self.num_calls = self.num_calls + 1
        calls = self.record.calls
        (args, kwargs), fingerprint = self.listener.begin_call(number, args, kwargs)
        if self.chunk == 0:
            calls.append(ModelCall(model, fingerprint))
        elif number >= self.loss_pattern.num_calls:
            self.abandon(LossPattern(num_calls=number + 1))
        elif number == len(calls) or calls[number].model != model or calls[number].arguments[0] != fingerprint[0]:
            self.abandon(LossPattern(is_chained=True))
        elif calls[number].arguments != fingerprint:  # in values alone, which other replicas may not find
            self.record.discovered.is_chained = self.record.needs_rerun = True
        self._call = calls[number]
        self.use = ResultUse.PASSED_ON
        self._stack_input = None
        self._invocations.clear()
        try:
            output = run(*args, **kwargs)
            if self.chunk != self.last_chunk:
                self._finish_chunk()
        finally:
            self._call = None
        self._returned.update(origin for each in remote_tensors_in(output) for origin in each.origins)
        self.listener.end_call(number, calls[number])
        return output

    def _call_unit(self, model: int, unit: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._call is None or self.use is ResultUse.NEEDED:
            return run(*args, **kwargs)
        modules = self.chunk_modules[model]
        name = modules.pipeline_modules.units[unit]
        stacks = modules.pipeline_modules.stacks
        step = (name, self._invocations[name])
        self._invocations[name] = self._invocations[name] + 1
        if any(unit is stack[0] for stack in stacks):
            self._stack_input = hidden_input(args, kwargs)
            self.listener.enter_stack(self.num_calls - 1, self._call, self._stack_input)
        shared = shared_containers(args, kwargs, modules.pipeline_modules.collected())
        if self.use is not ResultUse.DISCARDED and unit in modules.pipeline_modules.cut_layers:
            with contextlib.suppress(_StopLayer), self._within_cut_layer(unit):
                return run(*args, **kwargs)
        elif self.use is not ResultUse.DISCARDED:
            if step in self._call.effects:
                return self._replay(modules, self._call.effects[step], shared)
            if unit in modules.own:
                return self._run_own(modules, step, unit, run, (args, kwargs), shared)
            if modules.is_last:
                raise PipelineRefusal(f"This batch calls {name} at a point where the stage that holds it is past.")
            self._finish_chunk()
        if unit not in modules.pipeline_modules.output_lengths:
            return run(*args, **kwargs)
        return self._skip_layer(modules.pipeline_modules.output_lengths[unit], hidden_input(args, kwargs), shared)

    def _run_own(
        self,
        modules: ChunkModules,
        step: tuple[str, int],
        unit: nn.Module,
        run: Callable[..., Any],
        arguments: Arguments,
        shared: Shared,
    ) -> Any:
        assert self._call is not None
        before = entries(shared)
        args, kwargs = self.require(arguments)
        self.use = ResultUse.NEEDED
        try:
            output = self.require(run(*args, **kwargs))
        finally:
            self.use = ResultUse.PASSED_ON
        is_final = bool(modules.layers) and unit is modules.layers[-1]
        if is_final and hidden_output(output).requires_grad:
            self.layer_outputs.append(hidden_output(output))
        if modules.is_last:
            return output
        effects = Effects(output, writes_since(before, shared))
        self._call.effects[step] = self._record_effects(
            modules, step, effects, is_final, unit in modules.pipeline_modules.output_lengths
        )
        if not is_final:
            return output
        self._finish_chunk()
        return self._skip_layer(modules.pipeline_modules.output_lengths[unit], hidden_input(args, kwargs), {})

    def _record_effects(
        self, modules: ChunkModules, step: tuple[str, int], effects: Effects, is_final: bool, is_layer: bool
    ) -> Effects:
        """Sets aside the tensors that later chunks read."""
        assert self._call is not None
        model = self._call.model
        later = range(self.chunk + 1, self.last_chunk + 1)
        values: dict[int, TensorInfo] = {}
        collected = [each for place, each in effects.writes.items() if isinstance(place, Collected)]
        for_caller = set(map(id, compat.tree_leaves(collected)))
        for_next = {id(hidden_output(effects.output))} if is_final else set()

        def note(tensor: Tensor) -> Any:
            if tensor.device.type != modules.device.type:
                return tensor
            if id(tensor) not in values:
                origin = Origin(model, *step, len(values))
                readers = {
                    *modules.readers.get(origin._replace(model=0), ()),
                    *self.loss_pattern.readers.get(origin, ()),
                }
                readers |= {self.last_chunk} if id(tensor) in for_caller else set()
                readers |= {self.chunk + 1} if id(tensor) in for_next else set()
                if not tensor.is_floating_point() or (self.sends_eagerly and (effects.writes or not is_layer)):
                    readers = set(later)
                value = TensorInfo(origin, tuple(tensor.shape), tensor.dtype, frozenset(readers).intersection(later))
                # The model's code may go on to change it in place, and the next chunk will do so again.
                is_safe = is_final and compat.is_plain_tensor(tensor)
                self._pass_on(self.num_calls - 1, value, tensor, copies=not is_safe)
                values[id(tensor)] = value
            return values[id(tensor)]

        return Effects(*compat.tree_map_only(Tensor, note, (effects.output, effects.writes)))

    def _relay(self) -> None:
        """What was received, and is wanted further on, goes on."""
        for (number, origin), tensor in self._received.items():
            effects = self.record.calls[number].effects[origin.module, origin.invocation]
            leaves = compat.tree_leaves((effects.output, effects.writes))
            value = next(leaf for leaf in leaves if isinstance(leaf, TensorInfo) and leaf.origin == origin)
            self._pass_on(number, value, tensor, copies=self.chunk in value.readers)

    def _pass_on(self, number: int, value: TensorInfo, tensor: Tensor, copies: bool) -> None:
        """To its next reader. Until the schedule has a shortcut there, the chunks between relay it."""
        target = min((reader for reader in value.readers if reader > self.chunk), default=None)
        if target is None:
            return
        if target > self.chunk + 1 and (self.chunk, target) not in self.loss_pattern.skips:
            self.record.discovered.skips |= {(self.chunk, target)}
            target = self.chunk + 1
        self.outgoing[number, value.origin] = tensor.clone() if copies else tensor, target

    def _replay(self, modules: ChunkModules, effects: Effects, shared: Shared) -> Any:
        @functools.cache
        def restore(value: TensorInfo) -> Tensor:
            if self.chunk in value.readers:
                return self._received[self.num_calls - 1, value.origin]
            return RemoteTensor.of(value.origin, value.shape, value.dtype, modules.device)

        output, writes = compat.tree_map_only(TensorInfo, restore, (effects.output, effects.writes))
        write(shared, writes)
        return output

    def _finish_chunk(self) -> None:
        if self.num_calls >= self.loss_pattern.num_calls:
            raise StopChunk
        self.use = ResultUse.DISCARDED
        if self._is_in_cut_layer:
            raise _StopLayer

    @contextlib.contextmanager
    def _within_cut_layer(self, layer: nn.Module) -> Iterator[None]:
        """It keeps its activations, since a recomputation would run all of it."""
        self._is_in_cut_layer = True
        own = vars(layer)
        recomputes = own.pop("gradient_checkpointing", None)
        try:
            yield
        finally:
            self._is_in_cut_layer = False
            own.update({} if recomputes is None else {"gradient_checkpointing": recomputes})

    def _skip_layer(self, output_length: int | None, hidden: Tensor, shared: Shared) -> Any:
        """Whole rows of zeros, whichever of their tokens the layers were holding."""
        like = hidden if self._stack_input is None else self._stack_input
        zeros = like.new_zeros(like.shape)
        for place, outputs in shared.items():
            if isinstance(place, Collected) and outputs:
                outputs.append(outputs[-1])
        return zeros if output_length is None else (zeros, *[None] * (output_length - 1))
