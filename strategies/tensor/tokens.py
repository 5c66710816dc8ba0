"""Splits a hidden state's tokens among the ranks, and joins them. Backward of each is the other.

`dim` is the batch's, and the length's follows it. The last rank's share is padded with zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.ops.products import LayerState, Products


class TokenSplitter:
    def __init__(self, state: LayerState) -> None:
        self.products = Products(state, [], state.group)  # for its handle, by which an operator finds the group

    def split(self, full: Tensor, dim: int = 0) -> Tensor:
        return _Split.apply(self.products, full, dim)

    def join(self, local: Tensor, token_shape: Sequence[int], dim: int = 0) -> Tensor:
        return _Join.apply(self.products, local, dim, *token_shape)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, full: Tensor, dim: int) -> Tensor:
        ctx.products = products
        ctx.dim = dim
        ctx.token_shape = full.shape[dim : dim + 2]
        return _split(products, full, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _join(ctx.products, grad, ctx.dim, *ctx.token_shape), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, local: Tensor, dim: int, num_rows: int, length: int) -> Tensor:
        ctx.products = products
        ctx.dim = dim
        return _join(products, local, dim, num_rows, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _split(ctx.products, grad, ctx.dim), None, None, None


def _split(products: Products, full: Tensor, dim: int) -> Tensor:
    run = _split_operator if torch.compiler.is_compiling() else _own_tokens
    return run(full, dim, products.group.rank, products.group.size)


def _join(products: Products, local: Tensor, dim: int, num_rows: int, length: int) -> Tensor:
    if torch.compiler.is_compiling():
        return _join_operator(products.handle, local, dim, num_rows, length)
    return _all_tokens(products, local, dim, num_rows, length)


def _own_tokens(full: Tensor, dim: int, rank: int, degree: int) -> Tensor:
    local = _zero_share(full, dim, rank, degree)
    size = local.shape[dim + 1]
    own = full.flatten(dim, dim + 1).movedim(dim, 0)[rank * size : (rank + 1) * size]
    local.squeeze(dim).movedim(dim, 0)[: len(own)] = own
    return local


def _zero_share(full: Tensor, dim: int, rank: int, degree: int) -> Tensor:
    size = (full.shape[dim] * full.shape[dim + 1] + degree - 1) // degree
    return full.new_zeros(*full.shape[:dim], 1, size, *full.shape[dim + 2 :])


def _all_tokens(products: Products, local: Tensor, dim: int, num_rows: int, length: int) -> Tensor:
    rows = products.group.all_gather(local.squeeze(dim).movedim(dim, 0)).wait()[: num_rows * length]
    full = rows.movedim(0, dim).unflatten(dim, (num_rows, length))
    return full.clone(memory_format=torch.contiguous_format)  # a view could not be changed in place


_split_operator = torch.library.custom_op("trainer_ext::split_tokens", _own_tokens, mutates_args=())
_split_operator.register_fake(_zero_share)


@torch.library.custom_op("trainer_ext::join_tokens", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _join_operator(handle: Tensor, local: Tensor, dim: int, num_rows: int, length: int) -> Tensor:
    return _all_tokens(Products.of(handle), local, dim, num_rows, length)


@_join_operator.register_fake
def _(handle: Tensor, local: Tensor, dim: int, num_rows: int, length: int) -> Tensor:
    return local.new_empty(*local.shape[:dim], num_rows, length, *local.shape[dim + 2 :])
