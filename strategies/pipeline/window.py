"""Runs a few of a model's layers through the model's own forward.

The layer list keeps its length. Stand-ins before the window return the activation that the chunk
received, and the window's last layer leaves the forward with its output. Root weights that the chunk
doesn't own give way to placeholders, so the model still builds its masks and rotary tables.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from strategies.placements import Slot, placeholder
from strategies.refusal import PipelineRefusal
from strategies.stack import hidden_input, hidden_output


class _Leave(BaseException):
    """Not an `Exception`, so that a handler in the user's loss lets it pass."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _StandIn:
    """Answers for a layer's attributes, and runs `call` in its place."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        self._layer, self._call = layer, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class _ViewedStack(nn.ModuleList):
    """Shows stand-ins to the model's forward, and its real children to everything else."""

    view: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.view)

    def __getitem__(self, index: Any) -> Any:
        return self.view[index]


@dataclass(frozen=True)
class Window:
    stack: nn.ModuleList
    layers: range
    is_last: bool
    foreign: Sequence[Slot]  # root weights that other chunks own
    output_length: int | None  # of the tuple that a layer returns; None for a bare tensor
    device: torch.device

    def run(
        self,
        forward: Callable[[], Any],
        received: Tensor | None,
        on_entry: Callable[[Tensor], object] | None = None,
    ) -> Any:
        """The window's last hidden state or, on the last chunk, what `forward` returns.

        `on_entry` sees the full-length hidden state with which the model reaches its first layer.
        """
        original = type(self.stack)
        self.stack.__dict__["view"] = self._view(received, on_entry)
        self.stack.__class__ = _ViewedStack
        try:
            with _placeholders_in(self.foreign, self.device):
                result = forward()
        except _Leave as leaving:
            return leaving.hidden
        finally:
            self.stack.__class__ = original
            del self.stack.__dict__["view"]
        if not self.is_last:
            raise PipelineRefusal("With a pipeline, compute_loss must call the model once for every micro-batch.")
        return result

    def _view(self, received: Tensor | None, on_entry: Callable[[Tensor], object] | None) -> list[Any]:
        layers = [self.stack[index] for index in range(len(self.stack))]
        has_entered = False

        def skip(*_: Any, **__: Any) -> Any:
            return received if self.output_length is None else (received, *[None] * (self.output_length - 1))

        def enter(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal has_entered
            if has_entered:
                raise PipelineRefusal(
                    "The model was called twice for one micro-batch, and a pipeline carries one call. Join "
                    "the inputs into one batch if you can."
                )
            has_entered = True
            if on_entry is not None:
                on_entry(hidden_input(args, kwargs))
            return call(*args, **kwargs)

        def leave(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            raise _Leave(hidden_output(call(*args, **kwargs)))

        calls: list[Callable[..., Any]] = [layer if i in self.layers else skip for i, layer in enumerate(layers)]
        if not self.is_last:
            calls[self.layers[-1]] = functools.partial(leave, calls[self.layers[-1]])
        calls[0] = functools.partial(enter, calls[0])
        return [layer if call is layer else _StandIn(layer, call) for layer, call in zip(layers, calls, strict=True)]


@contextlib.contextmanager
def _placeholders_in(slots: Sequence[Slot], device: torch.device) -> Iterator[None]:
    originals = [slot.get() for slot in slots]
    for slot, tensor in zip(slots, originals, strict=True):
        slot.set(placeholder(tensor.shape, tensor.dtype, device))
    try:
        yield
    finally:
        for slot, tensor in zip(slots, originals, strict=True):
            slot.set(tensor)
