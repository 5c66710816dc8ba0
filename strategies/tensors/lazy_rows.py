"""A hidden state of which this rank has some tokens. It is gathered only if something other than the head reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strategies import compat
from strategies.parameters.placements import placeholder
from strategies.tensors.shared_reads import SharedReads
from strategies.tensors.stand_in import StandIn


@dataclass(frozen=True)
class TokenShard:
    """How a rank's tokens relate to the micro-batch's. `join` and `add_up` are collective."""

    token_shape: tuple[int, ...]  # (rows, length)
    join: Callable[[Tensor], Tensor]  # a rank's tokens, to whole rows
    # For the head, where it runs on a rank's tokens.
    pick: Callable[[Tensor], Tensor] = NotImplemented  # labels on the CPU, to those of a rank's tokens
    add_up: Callable[[Tensor], Tensor] = NotImplemented


class _Shell(torch.autograd.Function):
    """A custom autograd function takes its arguments as they are, so the shell needs a real gradient."""

    @staticmethod
    def forward(ctx: Any, share: TokenShard, own: Tensor) -> Tensor:
        ctx.share = share
        ctx.own = own.detach()
        return placeholder((*share.token_shape, own.shape[-1]), own.dtype, own.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        with torch.enable_grad():
            leaf = ctx.own.detach().requires_grad_()
            return None, torch.autograd.grad(ctx.share.join(leaf), leaf, grad)[0]


class LazyRows(StandIn):
    own: Tensor
    share: TokenShard
    joined: Tensor | None
    announce: Callable[[], None] | None = None

    @classmethod
    def of(cls, own: Tensor, share: TokenShard) -> "LazyRows":
        rows = _Shell.apply(share, own).as_subclass(cls)
        rows.own = own
        rows.share = share
        rows.joined = None
        if SharedReads.current is not None:
            rows.announce = SharedReads.current.offer("reads a hidden state", rows.whole)
        return rows

    def whole(self) -> Tensor:
        if self.joined is None:
            if self.announce is not None:
                self.announce()
            with torch.enable_grad():  # the first reader may be a metric under no_grad, and the next a loss
                self.joined = self.share.join(self.own)
        return self.joined

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], cls) and args[0].joined is None and not kwargs and _keeps_all(name, *args):
            return args[0]
        args, kwargs = compat.tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)


def takes_all(index: tuple[Any, ...]) -> bool:
    return all(isinstance(each, slice) and each in (slice(None), slice(0, None)) for each in index)


def _keeps_all(name: str, rows: Tensor, *args: Any) -> bool:
    """What models do between the last norm and the head, to no effect."""
    match name, args:
        case "__getitem__", [tuple(index)]:
            return takes_all(index)
        case "view" | "reshape", [tuple(shape)]:
            return shape in (rows.shape, (-1, *rows.shape[1:]))
        case "to", [torch.dtype() as dtype]:
            return dtype == rows.dtype
        case "contiguous", []:
            return True
    return False
