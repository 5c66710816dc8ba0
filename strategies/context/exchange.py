"""The all-to-all that trades "my tokens, all features" for "all tokens, my features", and its way back.

Each is the other's adjoint. Ranks may ask for the same features, and the way back then sums them, so a gather is
a special case. They are operators, so that a compiled layer is one graph with them inside.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.collectives import Group
from strategies.layout import split_evenly
from strategies.ops.multiply import sum_over_group
from strategies.ops.products import LayerState, Products


class Exchange:
    """Tensors are (rows, tokens, features). `spans` has the features of each rank."""

    def __init__(self, group: Group, state: LayerState) -> None:
        self.group, self.tokens = group, state.tokens
        self._products = Products(state, [], group)  # for its handle, by which an operator finds the group

    def own(self, length: int) -> range:
        return split_evenly(length, self.group.size)[self.group.rank]

    def cut(self, whole: Tensor, dim: int = 1) -> Tensor:
        own = self.own(whole.shape[dim])
        return whole.narrow(dim, own.start, len(own))

    def to_rows(self, own: Tensor, spans: Sequence[tuple[int, int]], length: int) -> Tensor:
        starts, stops = zip(*spans, strict=True)
        return _to_rows(self._products.handle, own, list(starts), list(stops), length, self.group.rank)

    def to_tokens(self, rows: Tensor, spans: Sequence[tuple[int, int]], own_length: int) -> Tensor:
        starts, stops = zip(*spans, strict=True)
        return _to_tokens(self._products.handle, rows, list(starts), list(stops), own_length, self.group.rank)

    def gather(self, own: Tensor, length: int, dim: int = 1) -> Tensor:
        before, after = own.shape[:dim], own.shape[dim + 1 :]
        flat = own.reshape(before.numel(), own.shape[dim], after.numel())
        return self.to_rows(flat, [(0, after.numel())] * self.group.size, length).view(*before, length, *after)

    def sum(self, term: Tensor) -> Tensor:
        return sum_over_group(self._products.handle, term)


@torch.library.custom_op("trainer_ext::to_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _to_rows(handle: Tensor, own: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    group, rows = Products.of(handle).group, _empty_rows(handle, own, starts, stops, length, rank)
    parts = [own[..., start:stop] for start, stop in zip(starts, stops, strict=True)]
    places = [rows[:, run.start : run.stop] for run in split_evenly(length, group.size)]
    buffers = {peer: places[peer] if len(rows) == 1 else rows.new_empty(places[peer].shape) for peer in group.peers}
    works = group.exchange({peer: parts[peer].contiguous() for peer in group.peers}, buffers)
    places[rank].copy_(parts[rank])
    for work in works:
        work.wait()
    for peer in group.peers if len(rows) > 1 else ():
        places[peer].copy_(buffers[peer])
    return rows


@torch.library.custom_op("trainer_ext::to_tokens", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _to_tokens(handle: Tensor, rows: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    group = Products.of(handle).group
    parts = [rows[:, run.start : run.stop] for run in split_evenly(rows.shape[1], group.size)]
    terms = {peer: rows.new_empty(len(rows), length, stops[peer] - starts[peer]) for peer in group.peers}
    works = group.exchange({peer: parts[peer].contiguous() for peer in group.peers}, terms)
    own = _zero_tokens(handle, rows, starts, stops, length, rank)
    own[..., starts[rank] : stops[rank]] = parts[rank]
    for work in works:
        work.wait()
    for peer, term in terms.items():
        own[..., starts[peer] : stops[peer]].add_(term)
    return own


def _empty_rows(handle: Tensor, own: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return own.new_empty(own.shape[0], length, stops[rank] - starts[rank])


def _zero_tokens(handle: Tensor, rows: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return rows.new_zeros(rows.shape[0], length, stops[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    handle, tensor, starts, stops, _, rank = inputs
    ctx.handle, ctx.arguments = handle, (starts, stops, tensor.shape[1], rank)


def _adjoint(operator: Any) -> Any:
    return lambda ctx, grad: (None, operator(ctx.handle, grad, *ctx.arguments), None, None, None, None)


_to_rows.register_fake(_empty_rows)
_to_tokens.register_fake(_zero_tokens)
_to_rows.register_autograd(_adjoint(_to_tokens), setup_context=_save)
_to_tokens.register_autograd(_adjoint(_to_rows), setup_context=_save)
