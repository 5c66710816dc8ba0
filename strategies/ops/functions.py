"""Autograd functions for embeddings, and for tensors that a group sums or joins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.ops.multiply import sum_over_group
from strategies.ops.products import LayerState, Products


class LookUp(torch.autograd.Function):
    """An embedding whose gradient touches only the rows that were read, where autograd would build a full table."""

    @staticmethod
    def forward(ctx: Any, state: LayerState, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.state = state
        ctx.weight = weight
        ctx.padding_id = padding_id
        ctx.save_for_backward(ids)
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None, None]:
        ids = ctx.saved_tensors[0].flatten()
        rows = grad.reshape(len(ids), grad.shape[-1])
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        return None, None, ctx.state.gradients.add_rows(ctx.weight, ids, rows), None


class SumOverGroup(torch.autograd.Function):
    """Sums the ranks' terms, for work that every rank then repeats."""

    @staticmethod
    def forward(ctx: Any, products: Products, term: Tensor) -> Tensor:
        return _sum(products, term)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class SumGradient(torch.autograd.Function):
    """The other way round: for what all ranks hold, and each uses for its own part of the work."""

    @staticmethod
    def forward(ctx: Any, products: Products, whole: Tensor) -> Tensor:
        ctx.products = products
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, term: Tensor) -> tuple[None, Tensor]:
        return None, _sum(ctx.products, term)


class JoinAlong(torch.autograd.Function):
    """Joins the ranks' uneven parts along `dim`, for work that every rank then repeats."""

    @staticmethod
    def forward(ctx: Any, group: Group, part: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
        ctx.dim = dim
        ctx.own = ranges[group.rank]
        return _join(group, part, dim, ranges)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, grad.narrow(ctx.dim, ctx.own.start, len(ctx.own)).contiguous(), None, None


class TakePart(torch.autograd.Function):
    """The other way round: this rank's part of what all of them hold."""

    @staticmethod
    def forward(ctx: Any, group: Group, whole: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
        ctx.group = group
        ctx.dim = dim
        ctx.ranges = ranges
        own = ranges[group.rank]
        return whole.narrow(dim, own.start, len(own)).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _join(ctx.group, grad, ctx.dim, ctx.ranges), None, None


def _sum(products: Products, term: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or products.state.uses_operators:
        return sum_over_group(products.handle, term)
    return products.group.all_reduce(term.clone(memory_format=torch.contiguous_format)).wait()


def _join(group: Group, part: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    longest = max(map(len, ranges))
    padded = part.new_zeros(1, *part.shape[:dim], longest, *part.shape[dim + 1 :])
    padded[0].narrow(dim, 0, part.shape[dim]).copy_(part)
    gathered = group.all_gather(padded).wait()
    return torch.cat([block.narrow(dim, 0, len(kept)) for block, kept in zip(gathered, ranges, strict=True)], dim)
