"""Finds by trial which modules of a layer mix tokens, in one process.

Attention's kernel gives way to a token-wise stand-in. A light copy of the model runs a row, and then each half of
it. A module that gives another result on a half mixes tokens. It is given its right result, so that those after it
are judged on their own.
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
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input
from strategies.refusal import Refusal
from strategies.trials.harness import is_close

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
    for child in module.children():
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


@dataclass
class _Call:
    given: Any  # the hidden state
    output: Any
    is_unary: bool


class _Done(BaseException):
    pass


class MixerFinder:
    """`structure` is a light copy's, which is changed for good."""

    def __init__(self, structure: ModelStructure, access: Access, device: torch.device) -> None:
        self.structure = structure
        self.access = access
        self.inputs = sample(1, device)
        self.mixers: set[nn.Module] = set()
        self._heads: dict[nn.Module, tuple[int, int]] = {}
        self._calls: dict[nn.Module, list[_Call]] = {}
        self._running: list[nn.Module] = []  # a layer, and one of its parts
        self._attending: set[nn.Module] = set()  # parts
        self._half: range | None = None
        self._replies: dict[nn.Module, Iterator[_Call]] = {}
        self._masks: list[Any] = []  # among the running layer's arguments

    @torch.no_grad()
    def run(self) -> TokenMixers:
        structure = self.structure
        (stack,) = self.structure.stacks
        layers = [layer for layer in stack if "forward" not in vars(layer)]  # the others repeat their kinds
        outside = [child for child in parts_of(structure.owner_of(stack)) if child not in set(stack)]
        for module in (*layers, *(part for layer in layers for part in parts_of(layer))):
            module.forward = functools.partial(self._forward, module, module.forward)
        for module in (module for layer in layers for module in layer.modules()):
            self.access.route_attention(module, self)
        with self._recording_after(stack[-1], outside) as last_calls:
            structure.base(**self.inputs)
        given = self._calls[layers[0]][0].given
        dim = given.shape.index(_LENGTH)
        if given.shape[dim - 1] != 1:
            raise Refusal("its layers don't take rows of tokens")
        for self._half in split_evenly(_LENGTH, 2):
            self._run_half(layers, dim)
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
        """The stand-in for attention."""
        tensors = {name for name, each in settings.items() if isinstance(each, Tensor)}
        if not any(mask is each for each in (None, *self._masks)) or tensors - {SINKS, POSITIONS}:
            raise Refusal("it makes a mask or a bias of its own")
        self._heads[module] = query.shape[1], key.shape[1]
        self._attending.add(self._running[-1])
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        return (value * (1 + (query * key).mean(-1, keepdim=True).tanh())).transpose(1, 2).contiguous(), None

    def _forward(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(self._running) == 2:  # a part that another part holds too
            return forward(*args, **kwargs)
        if not self._running:
            self._masks = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor | DeferredMask)]
        self._running.append(module)
        try:
            return (self._record if self._half is None else self._compare)(module, forward, args, kwargs)
        finally:
            self._running.pop()

    def _record(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = _copy(args[0] if args else kwargs.get("hidden_states"))
        try:
            output = forward(*args, **kwargs)
        except Exception:
            self.mixers.add(module)  # and so it gets its own kernel
            output = forward(*args, **kwargs)
        self._calls.setdefault(module, []).append(_Call(given, _copy(output), len(args) == 1 and not kwargs))
        return output

    def _compare(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._half is not None
        call = next(self._replies[module])
        half = self._half
        given, want = _cut(call.given, half), _cut(call.output, half)
        if not _is_alike(args[0] if args else kwargs.get("hidden_states"), given):
            raise Refusal("it mixes tokens between its layers")  # or between a layer's parts, and then that is caught
        watch = _NoPositions(len(half)) if module in self._attending else contextlib.nullcontext()
        with contextlib.suppress(Exception), watch:
            if module not in self.mixers and _is_alike(output := forward(*args, **kwargs), want):
                return output
        self.mixers.add(module)
        return want

    def _run_half(self, layers: list[nn.Module], dim: int) -> None:
        self._replies = {module: iter(calls) for module, calls in self._calls.items()}
        half = self._half
        assert half is not None

        def cut(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            deferring.close()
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
    def _recording_after(self, layer: nn.Module, modules: list[nn.Module]) -> Iterator[dict[nn.Module, _Call]]:
        """Of the modules that run after `layer`, and never before."""
        calls: dict[nn.Module, _Call] = {}
        earlier: set[nn.Module] = set()

        def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            if layer in earlier and module not in earlier and args:
                calls[module] = _Call(args[0], output, len(args) == 1 and not kwargs)
            earlier.add(module)

        with contextlib.ExitStack() as hooks:
            for module in (layer, *modules):
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            yield calls


def _takes_and_gives_rows(call: _Call) -> bool:
    output = hidden_output(call.output) if isinstance(call.output, Tensor | tuple) else None
    return all(isinstance(each, Tensor) and each.shape[:2] == (1, _LENGTH) for each in (call.given, output))


def _is_token_wise(module: nn.Module, call: _Call) -> bool:
    """Dropout would draw other numbers on each rank."""
    if not (call.is_unary and isinstance(call.output, Tensor) and _takes_and_gives_rows(call)):
        return False
    halves = split_evenly(_LENGTH, 2)
    with contextlib.suppress(Exception):
        is_alike = all(_is_alike(module(_cut(call.given, half)), _cut(call.output, half)) for half in halves)
        return is_alike and not Dropouts([module]).rates
    return False


def _copy(values: Any) -> Any:
    return compat.tree_map_only(Tensor, Tensor.clone, values)


def _cut(values: Any, half: range) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        is_whole = _LENGTH in tensor.shape
        return (tensor.narrow(tensor.shape.index(_LENGTH), half.start, len(half)) if is_whole else tensor).clone()

    return compat.tree_map_only(Tensor, cut, values)


def _is_alike(got: Any, want: Any) -> bool:
    """By their first tensors, which are the hidden states."""
    firsts = [
        next((each for each in compat.tree_leaves(side) if isinstance(each, Tensor)), None) for side in (got, want)
    ]
    return firsts[0] is firsts[1] if firsts[0] is None or firsts[1] is None else is_close(*firsts, TOLERANCE)  # type: ignore[call-arg,arg-type]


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
