"""Finds which modules of a layer mix tokens, as a convolution or a recurrence does. It runs in one process.

A light copy of the model runs one row, and then each half of it, with a token-wise function in place of the attention
kernel. A module whose result on a half differs from its result on the whole row mixes tokens. The trial goes on with
the right result, so that the modules after it are judged on their own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.context.access import Access, Kernel
from strategies.context.attention import POSITIONS, SINKS
from strategies.context.masks import DeferredMask
from strategies.context.rows import is_per_token, map_arguments
from strategies.mesh.layout import split_evenly
from strategies.modules.dropouts import Dropouts
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input
from strategies.refusal import Refusal
from strategies.trials.harness import Failure, attempt, calls_foreign_code, is_close
from strategies.trials.layer_calls import refuse_other_layer_calls

TOLERANCE = 2e-3  # TF32 stays below it, and a token that is out of place is far above
_LENGTH = 37  # it and its halves are unlike any other size in a model


@dataclass
class TokenMixers:
    """Modules are named within the model's core."""

    dim: int = 1  # of the tokens, in the hidden state between layers
    attentions: dict[str, tuple[int, int]] = field(default_factory=dict)  # their query and key-value heads
    mixers: set[str] = field(default_factory=set)  # children of layers, or layers
    blocks: set[str] = field(default_factory=set)  # token-wise, from one tensor to one
    tail: list[str] = field(default_factory=list)  # likewise, after the last layer


def sample(num_rows: int, device: torch.device, length: int = _LENGTH) -> dict[str, Any]:
    """The first row is padded on the right, and a second on the left."""
    positions = torch.arange(length, device=device)
    is_real = torch.stack([positions < length - 2, positions > 2])[:num_rows]
    ids = 3 + torch.arange(is_real.numel(), device=device).view_as(is_real) * 5 % 7
    return {"input_ids": ids, "attention_mask": is_real.long(), "use_cache": False}


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, with containers opened."""
    for child in module.children():
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


@dataclass
class _RecordedCall:
    given: Any  # the hidden state
    output: Any
    is_unary: bool  # it got no other argument


class _Done(BaseException):
    """Ends a forward after the last layer. No `except Exception` of the model's stops it."""


class MixerFinder:
    """`structure` is a light copy's, which is changed for good."""

    def __init__(self, structure: ModelStructure, access: Access, device: torch.device) -> None:
        self.structure = structure
        self.access = access
        self.inputs = sample(1, device)
        self.mixers: set[nn.Module] = set()
        self._heads: dict[nn.Module, tuple[int, int]] = {}
        self._calls: dict[nn.Module, list[_RecordedCall]] = {}
        self._running: list[nn.Module] = []  # a layer, and one of its parts
        self._attending: set[nn.Module] = set()  # parts that call the attention kernel
        self._half: range | None = None  # None while the whole row is recorded
        self._calls_to_replay: dict[nn.Module, Iterator[_RecordedCall]] = {}
        self._masks: list[Any] = []  # among the running layer's arguments

    def run(self) -> TokenMixers:
        structure = self.structure
        (stack,) = structure.stacks
        refuse_other_layer_calls(structure.layers)
        layers = [layer for layer in stack if "forward" not in vars(layer)]  # the others repeat their kinds
        outside = [child for child in parts_of(structure.owner_of(stack)) if child not in set(stack)]
        for module in (*layers, *(part for layer in layers for part in parts_of(layer))):
            module.forward = functools.partial(self._forward, module, module.forward)
        for module in (module for layer in layers for module in layer.modules()):
            self.access.route_attention(module, self, Patches())
        with self._recording_after(stack[-1], outside) as last_calls:
            structure.base(**self.inputs)
        dim = self._token_dim(layers[0])
        for half in split_evenly(_LENGTH, 2):
            self._run_half(layers, half)
        for layer in layers:
            self._judge(layer)
        names = {module: name for name, module in structure.core.named_modules()}
        gathered = {inner for module in self.mixers for inner in module.modules()}
        blocks = (part for layer in layers for part in parts_of(layer) if self._is_block(part))
        return TokenMixers(
            dim,
            {names[module]: heads for module, heads in self._heads.items() if module not in gathered},
            {names[module] for module in self.mixers},
            {names[part] for part in blocks if part not in gathered},
            [names[module] for module, call in last_calls.items() if _is_token_wise(module, call)],
        )

    @property
    def is_on(self) -> bool:
        return self.mixers.isdisjoint(self._running)

    def __call__(
        self, kernel: Kernel, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> tuple[Tensor, None]:
        """Stands for the attention kernel. Each token's result depends on its own query, key and value alone."""
        tensors = {name for name, each in settings.items() if isinstance(each, Tensor)}
        if not any(mask is each for each in (None, *self._masks)) or tensors - {SINKS, POSITIONS}:
            raise Refusal("it makes a mask or a bias of its own")
        if query.ndim != 4 or key.ndim != 4:
            raise Refusal("its queries and keys are not (rows, heads, tokens, width)")
        self._heads[module] = query.shape[1], key.shape[1]
        self._attending.add(self._running[-1])
        if query.shape[2:] != key.shape[2:] or key.shape[:3] != value.shape[:3] or query.shape[1] % key.shape[1]:
            raise Refusal("its keys and values don't line up with its queries")
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        return (value * (1 + (query * key).mean(-1, keepdim=True).tanh())).transpose(1, 2).contiguous(), None

    def _forward(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(self._running) == 2:  # a part that another part holds too
            return forward(*args, **kwargs)
        if not self._running:
            self._masks = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor | DeferredMask)]
        self._running.append(module)
        try:
            run = self._record if self._half is None else self._compare
            return run(module, forward, args, kwargs)
        finally:
            self._running.pop()

    def _record(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = _copy(args[0] if args else kwargs.get("hidden_states"))
        output = attempt(lambda: _run(forward, args, kwargs))
        if isinstance(output, Failure):
            self.mixers.add(module)  # which gives it its own attention kernel back
            output = _run(forward, args, kwargs)
        self._calls.setdefault(module, []).append(_RecordedCall(given, _copy(output), len(args) == 1 and not kwargs))
        return output

    def _compare(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._half is not None
        call = next(self._calls_to_replay.get(module, iter(())), None)
        if call is None:
            raise Refusal("it runs other modules on a shorter row")
        half = self._half
        given = _cut(call.given, half)
        want = _cut(call.output, half)
        if not _is_alike(args[0] if args else kwargs.get("hidden_states"), given):
            # Raised for a part, this ends its layer's attempt below, and the whole layer counts as a mixer.
            raise Refusal("it mixes tokens between its layers")
        if module not in self.mixers:
            with _NoPositions(len(half)) if module in self._attending else contextlib.nullcontext():
                output = attempt(lambda: _run(forward, args, kwargs))
            if not isinstance(output, Failure) and _is_alike(output, want):
                return output
        self.mixers.add(module)
        return want

    def _token_dim(self, layer: nn.Module) -> int:
        if layer not in self._calls:
            raise Refusal("its first layer doesn't run on text")
        shape = self._calls[layer][0].given.shape
        if _LENGTH not in shape or shape[shape.index(_LENGTH) - 1] != 1:
            raise Refusal("its layers don't take rows of tokens")
        return shape.index(_LENGTH)

    def _run_half(self, layers: list[nn.Module], half: range) -> None:
        self._calls_to_replay = {module: iter(calls) for module, calls in self._calls.items()}
        self._half = half

        def cut(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            deferring.close()  # the masks are made by now
            hidden = hidden_input(args, kwargs)
            others = map_arguments(
                lambda each: _cut(each, half) if is_per_token(each, 1, _LENGTH) else each, args, kwargs
            )
            return with_hidden_input(*others, _cut(hidden, half))

        def stop(*_: Any) -> None:
            raise _Done

        with contextlib.ExitStack() as hooks, contextlib.ExitStack() as deferring, contextlib.suppress(_Done):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(cut, with_kwargs=True))
            hooks.enter_context(self.structure.layers[-1].register_forward_hook(stop))
            if self._heads:
                deferring.enter_context(self.access.deferring_masks(1))
            self.structure.base(**self.inputs)

    def _judge(self, layer: nn.Module) -> None:
        """What the trial never reached, such as cross-attention, may mix tokens too."""
        parts = list(parts_of(layer))
        self.mixers |= {part for part in parts if part not in self._calls and list(part.parameters())}
        calls = (call for part in self.mixers.intersection(parts) for call in self._calls.get(part, ()))
        if layer not in self._calls or not all(map(_takes_and_gives_rows, calls)):
            self.mixers.add(layer)
        if layer in self.mixers:
            self.mixers -= set(parts)

    def _is_block(self, part: nn.Module) -> bool:
        calls = self._calls.get(part, ())
        is_plain = all(
            call.is_unary and isinstance(call.output, Tensor) and _takes_and_gives_rows(call) for call in calls
        )
        return bool(calls) and is_plain and sum(each.ndim > 1 for each in part.parameters()) > 1

    @contextlib.contextmanager
    def _recording_after(self, layer: nn.Module, modules: list[nn.Module]) -> Iterator[dict[nn.Module, _RecordedCall]]:
        """Of the modules that run after `layer`, and never before."""
        calls: dict[nn.Module, _RecordedCall] = {}
        earlier: set[nn.Module] = set()

        def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            if layer in earlier and module not in earlier and args:
                calls[module] = _RecordedCall(args[0], output, len(args) == 1 and not kwargs)
            earlier.add(module)

        with contextlib.ExitStack() as hooks:
            for module in (layer, *modules):
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            yield calls


@calls_foreign_code
def _run(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _takes_and_gives_rows(call: _RecordedCall) -> bool:
    output = hidden_output(call.output) if isinstance(call.output, Tensor | tuple) else None
    return all(isinstance(each, Tensor) and each.shape[:2] == (1, _LENGTH) for each in (call.given, output))


def _is_token_wise(module: nn.Module, call: _RecordedCall) -> bool:
    if not (call.is_unary and isinstance(call.output, Tensor) and _takes_and_gives_rows(call)):
        return False
    if Dropouts([module]).rates:  # it would draw other masks on each rank
        return False

    def matches_on_halves() -> bool:
        halves = split_evenly(_LENGTH, 2)
        return all(_is_alike(module(_cut(call.given, half)), _cut(call.output, half)) for half in halves)

    return bool(attempt(matches_on_halves))


def _copy(values: Any) -> Any:
    return compat.tree_map_only(Tensor, Tensor.clone, values)


def _cut(values: Any, half: range) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        is_whole = _LENGTH in tensor.shape
        return (tensor.narrow(tensor.shape.index(_LENGTH), half.start, len(half)) if is_whole else tensor).clone()

    return compat.tree_map_only(Tensor, cut, values)


def _is_alike(got: Any, want: Any) -> bool:
    """By their first tensors, which are the hidden states."""
    got = _first_tensor_in(got)
    want = _first_tensor_in(want)
    if got is None or want is None:
        return got is want
    return is_close(got, want, TOLERANCE)


def _first_tensor_in(values: Any) -> Tensor | None:
    return next((each for each in compat.tree_leaves(values) if isinstance(each, Tensor)), None)


class _NoPositions(TorchFunctionMode):
    """Attention that numbers its tokens itself, as Llama 4's does, or that looks for the largest position, as a
    dynamic rotary table does, may differ only at lengths that a trial doesn't reach."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = compat.called_name(func)
        counts = name == "arange" and len(result) == self.length
        if counts or (name in ("max", "amax") and not args[0].is_floating_point()):
            raise Refusal("it takes positions from its own tokens")
        return result
