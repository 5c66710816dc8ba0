"""The forward of one pipeline chunk on one micro-batch.

Every chunk runs the user's loss and the model's own `forward` from the start. A module that an earlier chunk ran is
skipped: its output is rebuilt from the record, with a placeholder for each tensor that was not sent. The chunk's own
modules run, and are added to the record. After its last layer the chunk stops, unless the loss will call the model
again. In that case later layers return zeros, and all results are discarded until that call.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn

from strategies import compat
from strategies.modules.patches import Patches
from strategies.modules.stack import hidden_input, hidden_output
from strategies.pipeline.chunk_modules import ChunkModules
from strategies.pipeline.effects import Collected, Shared, apply_writes, shared_containers, snapshot, writes_since
from strategies.pipeline.interception import intercept_calls
from strategies.pipeline.record import Effects, LossPattern, MicroBatchRecord, ModelCall, Origin, TensorInfo
from strategies.pipeline.remote_tensor import RemoteReads, RemoteTensor, ResultUse, remote_tensors_in
from strategies.pipeline.user_state import UserState, repeat_write
from strategies.refusal import PipelineRefusal

Key = tuple[int, Origin]  # of a tensor: the number of its call, and its origin there
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StopChunk(BaseException):
    """Ends a chunk's forward. It is not an `Exception`, so that a handler in the user's loss lets it pass."""


class _StopLayer(BaseException):
    """The chunk ends in the middle of a layer, and goes on to the model's next call."""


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
        self.layer_outputs: list[Tensor] = []  # of its last layer, in each call that needs a gradient
        self.num_calls = 0
        self._received = received
        self._call: ModelCall | None = None  # the one that is running
        self._invocations: dict[str, int] = {}  # how often each unit has run in that call
        self._returned: set[Hashable] = set()  # the origins of placeholders that the user's code was given
        self._stack_input: Tensor | None = None
        self._is_in_cut_layer = False
        self._at_start: list[UserState] = []  # as the first call of a model began

    def run(self, function: Callable[[], Any]) -> Any:
        """What `function` returns, on the last chunk. The other chunks return None."""
        self._relay()
        outer = RemoteReads.current
        RemoteReads.current = self
        result = None
        try:
            with Patches() as patches:
                why = "a pipeline chunk runs its own modules alone"
                for model, modules in enumerate(self.chunk_modules):
                    whole = modules.pipeline_modules
                    intercept_calls(patches, whole.parents, functools.partial(self._call_parent, model), why)
                    intercept_calls(patches, whole.units, functools.partial(self._call_unit, model), why)
                result = function()
            if not self.num_calls:
                raise PipelineRefusal("With a pipeline, compute_loss must call the model for every micro-batch.")
            result = self.require(result) if self.chunk == self.last_chunk else None
        except StopChunk:
            pass
        except Exception as error:
            # Zeros in place of a missed tensor can make any code raise. The rerun has the true values, so an error
            # with another cause is raised then.
            had_wrong_values = self.missed or self.record.needs_rerun
            if not had_wrong_values or _is_our_bug(error):
                raise
            self.record.is_abandoned = True
        finally:
            RemoteReads.current = outer
            # The loss has not run to its end, where it may clear what the user's hooks have kept.
            for state in self._at_start if result is None else ():
                is_last = self.chunk == self.last_chunk
                state.take_back(appends=is_last or self.chunk_modules[0].has_later_chunk_here)
        for origin in self.missed:
            self.record.needs_rerun = True
            if isinstance(origin, Origin):
                self.record.discovered.add_reader(origin, self.chunk)
        return result

    @property
    def missed_weights(self) -> list[str]:
        return sorted(origin for origin in self.missed if isinstance(origin, str))

    def abandon(self, discovered: LossPattern) -> NoReturn:
        """Stops this micro-batch before the user's code could see a wrong value. The step will run again."""
        self.record.discovered |= discovered
        self.record.needs_rerun = self.record.is_abandoned = True
        raise StopChunk

    def before_read(self, origins: frozenset[Hashable]) -> None:
        """The user's loss must never compute with the zeros of an activation that was not sent."""
        is_in_loss = self._call is None and self.use is not ResultUse.DISCARDED
        if is_in_loss and any(isinstance(each, Origin) for each in origins):
            self.missed |= origins | self._returned  # it may go on to read the model's other outputs
            self.abandon(LossPattern())

    def _call_parent(self, model: int, _: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The outermost parent begins a call of the model, which must be the one that the first chunk recorded."""
        if self._call is not None:
            if self._call.model != model:
                raise PipelineRefusal("One model is called from inside another, and a pipeline cuts each by itself.")
            return run(*args, **kwargs)
        number = self.num_calls
        self.num_calls += 1
        calls = self.record.calls
        if number == 0:
            self._at_start = [UserState(each.watched, each.names) for each in self.chunk_modules if each.watched]
        (args, kwargs), fingerprint = self.listener.begin_call(number, args, kwargs)
        if self.chunk == 0:
            calls.append(ModelCall(model, fingerprint))
        elif number >= self.loss_pattern.num_calls:
            self.abandon(LossPattern(num_calls=number + 1))
        elif number == len(calls) or calls[number].model != model or calls[number].fingerprint[0] != fingerprint[0]:
            self.abandon(LossPattern(is_chained=True))
        elif calls[number].fingerprint != fingerprint:
            # Only values differ. Other replicas may not see that, so this one goes on to join their collectives.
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
        """Replays a unit of an earlier chunk, runs one of this chunk, and skips one of a later chunk."""
        if self._call is None or self.use is ResultUse.NEEDED:  # outside the model, or inside another unit
            return run(*args, **kwargs)
        modules = self.chunk_modules[model]
        whole = modules.pipeline_modules
        name = whole.units[unit]
        invocation = self._invocations.get(name, 0)
        self._invocations[name] = invocation + 1
        step = (name, invocation)
        if unit in modules.first_layers:
            self._stack_input = hidden_input(args, kwargs)
            self.listener.enter_stack(self.num_calls - 1, self._call, self._stack_input)
        shared = shared_containers(args, kwargs, whole.collected())

        if self.use is not ResultUse.DISCARDED:
            if unit in whole.cut_layers:
                with contextlib.suppress(_StopLayer), self._within_cut_layer(unit):
                    return run(*args, **kwargs)
            elif step in self._call.effects:
                return self._replay(modules, self._call.effects[step], shared)
            elif unit in modules.own:
                return self._run_own(modules, step, unit, run, (args, kwargs), shared)
            elif modules.is_last:
                raise PipelineRefusal(f"This batch calls {name} at a point where the stage that holds it is past.")
            else:
                self._finish_chunk()

        # From here on results are discarded. Units other than layers run on placeholders, for their shapes.
        if unit not in whole.output_lengths:
            return run(*args, **kwargs)
        return self._skip_layer(whole.output_lengths[unit], hidden_input(args, kwargs), shared)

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
        before = snapshot(shared)
        watched = [each for each in unit.modules() if each in modules.watched] if modules.watched else []
        user_state = UserState(watched, modules.names) if watched and not modules.is_last else None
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
        output_lengths = modules.pipeline_modules.output_lengths
        effects = Effects(output, writes_since(before, shared), user_state.writes() if user_state else {})
        self._call.effects[step] = self._record_effects(modules, step, effects, is_final, unit in output_lengths)
        if not is_final:
            return output
        self._finish_chunk()
        return self._skip_layer(output_lengths[unit], hidden_input(args, kwargs), {})

    def _record_effects(
        self, modules: ChunkModules, step: tuple[str, int], effects: Effects, is_final: bool, is_layer: bool
    ) -> Effects:
        """`effects` with a `TensorInfo` for each tensor. Those that later chunks read are added to `outgoing`."""
        assert self._call is not None
        model = self._call.model
        later_chunks = range(self.chunk + 1, self.last_chunk + 1)
        infos: dict[int, TensorInfo] = {}  # by the tensor's id
        collected = [each for place, each in effects.writes.items() if isinstance(place, Collected)]
        for_caller = set(map(id, compat.tree_leaves(collected)))
        for_user = set(map(id, compat.tree_leaves(effects.kept)))
        for_next_chunk = hidden_output(effects.output) if is_final else None
        sends_all = self.sends_eagerly and (effects.writes or not is_layer)

        def describe(tensor: Tensor) -> Any:
            if tensor.device.type != modules.device.type:  # a tensor on the host travels in the record itself
                return tensor
            if id(tensor) in infos:
                return infos[id(tensor)]
            origin = Origin(model, *step, len(infos))
            readers = set(modules.readers.get(origin._replace(model=0), ()))  # the probe ran each model alone
            readers.update(self.loss_pattern.readers.get(origin, ()))
            if id(tensor) in for_caller:
                readers.add(self.last_chunk)
            if tensor is for_next_chunk:
                readers.add(self.chunk + 1)
            # Indices and masks cannot be placeholders.
            if sends_all or id(tensor) in for_user or not tensor.is_floating_point():
                readers.update(later_chunks)
            info = TensorInfo(origin, tuple(tensor.shape), tensor.dtype, frozenset(readers).intersection(later_chunks))
            # A copy is sent, since the model's code may go on to change it in place, and the reader will do so again.
            is_left_alone = is_final and compat.is_plain_tensor(tensor)
            self._pass_on(self.num_calls - 1, info, tensor, copies=not is_left_alone)
            infos[id(tensor)] = info
            return info

        return Effects(*compat.tree_map_only(Tensor, describe, effects.parts))

    def _relay(self) -> None:
        """Passes on the received tensors that later chunks read too."""
        for (number, origin), tensor in self._received.items():
            effects = self.record.calls[number].effects[origin.module, origin.invocation]
            leaves = compat.tree_leaves(effects.parts)
            info = next(leaf for leaf in leaves if isinstance(leaf, TensorInfo) and leaf.origin == origin)
            self._pass_on(number, info, tensor, copies=self.chunk in info.readers)

    def _pass_on(self, number: int, info: TensorInfo, tensor: Tensor, copies: bool) -> None:
        """Addresses it to its next reader. Until the schedule has a skip connection there, chunks between relay it."""
        target = min((reader for reader in info.readers if reader > self.chunk), default=None)
        if target is None:
            return
        if target > self.chunk + 1 and (self.chunk, target) not in self.loss_pattern.skips:
            self.record.discovered.skips |= {(self.chunk, target)}
            target = self.chunk + 1
        self.outgoing[number, info.origin] = tensor.clone() if copies else tensor, target

    def _replay(self, modules: ChunkModules, effects: Effects, shared: Shared) -> Any:
        @functools.cache  # a tensor that appears twice is one object again
        def restore(info: TensorInfo) -> Tensor:
            if self.chunk in info.readers:
                return self._received[self.num_calls - 1, info.origin]
            return RemoteTensor.of(info.origin, info.shape, info.dtype, modules.device)

        output, writes, kept = compat.tree_map_only(TensorInfo, restore, effects.parts)
        apply_writes(shared, writes)
        for place, entries in kept.items():
            repeat_write(place, entries, modules.names)
        return output

    def _finish_chunk(self) -> None:
        """This chunk has done its part of the running call."""
        if self.num_calls >= self.loss_pattern.num_calls:
            raise StopChunk
        self.use = ResultUse.DISCARDED
        if self._is_in_cut_layer:
            raise _StopLayer

    @contextlib.contextmanager
    def _within_cut_layer(self, layer: nn.Module) -> Iterator[None]:
        self._is_in_cut_layer = True
        try:
            with Patches() as patches:
                if "gradient_checkpointing" in vars(layer):
                    patches.set(layer, "gradient_checkpointing", False, "a recomputation would run both of its halves")
                yield
        finally:
            self._is_in_cut_layer = False

    def _skip_layer(self, output_length: int | None, hidden: Tensor, shared: Shared) -> Any:
        """Zeros in the shape of the stack's input, since `hidden` may hold only some of the tokens."""
        like = hidden if self._stack_input is None else self._stack_input
        zeros = like.new_zeros(like.shape)
        for place, outputs in shared.items():
            if isinstance(place, Collected) and outputs:
                outputs.append(outputs[-1])
        return zeros if output_length is None else (zeros, *[None] * (output_length - 1))


def _is_our_bug(error: Exception) -> bool:
    """Whether our own code raised an error of a kind that no tensor's values can cause."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith(("strategies.", "trainer_ext."))
    return is_ours and isinstance(error, NameError | AttributeError | TypeError)
