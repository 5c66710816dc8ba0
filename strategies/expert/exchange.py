"""What the ranks of an expert group send each other.

The collectives are operators, so that selective recomputation keeps their results and sends nothing twice.
"""

from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.mesh.layout import split_evenly
from strategies.ops.functions import JoinAlong
from strategies.ops.products import Products


@torch.library.custom_op("trainer_ext::share_counts", mutates_args=())
def share_counts(handle: Tensor, counts: Tensor) -> Tensor:
    """All ranks' counts, on the host. This is a layer's one wait for the device."""
    return Products.of(handle).group.all_gather(counts[None]).wait().cpu()


@torch.library.custom_op("trainer_ext::all_to_all", mutates_args=())
def all_to_all(handle: Tensor, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """`sent` and `received` count the rows for and from each rank. Its adjoint is itself, with the two swapped."""
    return Products.of(handle).group.all_to_all(rows, sent, received).wait()


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle, _, ctx.sent, ctx.received = inputs


def _send_back(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
    return None, all_to_all(ctx.handle, grad, ctx.received, ctx.sent), None, None


all_to_all.register_autograd(_send_back, setup_context=_save_sizes)


class Permute(torch.autograd.Function):
    """Repeats each row `copies` times and puts them in `order`.

    Backward gathers by the `inverse` order. Autograd would scatter, which is slower and on a GPU not deterministic.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.inverse = inverse
        ctx.copies = copies
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.inverse)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None


class OwnTokens(torch.autograd.Function):
    """This rank's run of the tokens that all ranks of `group` hold. Each gets the gradient of them all."""

    @staticmethod
    def forward(ctx: Any, group: Group, tokens: Tensor) -> Tensor:
        ctx.group = group
        ctx.runs = split_evenly(len(tokens), group.size)
        own = ctx.runs[group.rank]
        return tokens[own.start : own.stop]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, JoinAlong.apply(ctx.group, grad, 0, ctx.runs)
