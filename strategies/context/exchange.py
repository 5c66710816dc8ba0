"""The all-to-all that trades "my tokens, all features" for "all tokens, my features", and its way back.

Each is the other's adjoint. Ranks may ask for the same features, and the way back then sums them, so a gather is
a special case. They are operators, so that a compiled layer is one graph with them inside.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group, Pending
from strategies.mesh.layout import split_evenly
from strategies.ops.multiply import sum_over_group
from strategies.ops.products import LayerState, Products


class Exchange:
    """Tensors are (rows, tokens, features). `spans` has the features of each rank."""

    def __init__(self, group: Group, state: LayerState) -> None:
        self.group = group
        self.state = state
        self.tokens = state.tokens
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

    @property
    def may_overlap(self) -> bool:
        """A compiler and selective recomputation take an exchange as one operator."""
        return not (torch.compiler.is_compiling() or self._products.state.uses_operators)

    def start(
        self, tensor: Tensor, spans: Sequence[tuple[int, int]], length: int, *, to_rows: bool
    ) -> Callable[[], Tensor]:
        """Begins `to_rows` or `to_tokens`, and returns what waits for it."""
        handle = self._products.handle
        rank = self.group.rank
        starts, stops = map(list, zip(*spans, strict=True))
        there, back = (_start_to_rows, _start_to_tokens) if to_rows else (_start_to_tokens, _start_to_rows)
        flight = list[Pending]()  # holds the transfer between the two halves, in forward and again in backward
        length_here = tensor.shape[1]
        # An empty tensor, which only links the two halves in autograd's graph.
        ticket = _Start.apply(flight, lambda each: there(handle, each, starts, stops, length, rank), tensor)
        return lambda: _Wait.apply(flight, lambda grad: back(handle, grad, starts, stops, length_here, rank), ticket)

    def gather(self, own: Tensor, length: int, dim: int = 1) -> Tensor:
        before = own.shape[:dim]
        after = own.shape[dim + 1 :]
        flat = own.reshape(before.numel(), own.shape[dim], after.numel())
        return self.to_rows(flat, [(0, after.numel())] * self.group.size, length).view(*before, length, *after)

    def sum(self, term: Tensor) -> Tensor:
        return sum_over_group(self._products.handle, term)


def _start_to_rows(handle: Tensor, own: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Pending:
    group = Products.of(handle).group
    rows = _empty_rows(handle, own, starts, stops, length, rank)
    parts = [own[..., start:stop] for start, stop in zip(starts, stops, strict=True)]
    places = [rows[:, run.start : run.stop] for run in split_evenly(length, group.size)]
    # A slice of a single row is contiguous, and can be received in place.
    buffers = {peer: places[peer] if len(rows) == 1 else rows.new_empty(places[peer].shape) for peer in group.peers}
    works = group.exchange({peer: parts[peer].contiguous() for peer in group.peers}, buffers)
    places[rank].copy_(parts[rank])

    def put_in_place() -> None:
        for peer in group.peers if len(rows) > 1 else ():
            places[peer].copy_(buffers[peer])

    return Pending(rows, works, put_in_place)


def _start_to_tokens(
    handle: Tensor, rows: Tensor, starts: list[int], stops: list[int], length: int, rank: int
) -> Pending:
    group = Products.of(handle).group
    parts = [rows[:, run.start : run.stop] for run in split_evenly(rows.shape[1], group.size)]
    terms = {peer: rows.new_empty(len(rows), length, stops[peer] - starts[peer]) for peer in group.peers}
    works = group.exchange({peer: parts[peer].contiguous() for peer in group.peers}, terms)
    own = _zero_tokens(handle, rows, starts, stops, length, rank)
    own[..., starts[rank] : stops[rank]] = parts[rank]

    def add_up() -> None:
        for peer, term in terms.items():
            own[..., starts[peer] : stops[peer]].add_(term)

    return Pending(own, works, add_up)


class _Start(torch.autograd.Function):
    """With `_Wait`, an exchange in two halves. Backward starts the way back at the wait, and waits at the start."""

    @staticmethod
    def forward(ctx: Any, flight: list[Pending], start: Callable[[Tensor], Pending], tensor: Tensor) -> Tensor:
        ctx.flight = flight
        flight.append(start(tensor))
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.flight.pop().wait()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: list[Pending], start_back: Callable[[Tensor], Pending], _: Tensor) -> Tensor:
        ctx.flight = flight
        ctx.start_back = start_back
        return flight.pop().wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        ctx.flight.append(ctx.start_back(grad))
        return None, None, grad.new_empty(0)


@torch.library.custom_op("trainer_ext::to_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _to_rows(handle: Tensor, own: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return _start_to_rows(handle, own, starts, stops, length, rank).wait()


@torch.library.custom_op("trainer_ext::to_tokens", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _to_tokens(handle: Tensor, rows: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return _start_to_tokens(handle, rows, starts, stops, length, rank).wait()


def _empty_rows(handle: Tensor, own: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return own.new_empty(own.shape[0], length, stops[rank] - starts[rank])


def _zero_tokens(handle: Tensor, rows: Tensor, starts: list[int], stops: list[int], length: int, rank: int) -> Tensor:
    return rows.new_zeros(rows.shape[0], length, stops[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    handle, tensor, starts, stops, _, rank = inputs
    ctx.handle = handle
    ctx.arguments = (starts, stops, tensor.shape[1], rank)


def _adjoint(operator: Any) -> Any:
    return lambda ctx, grad: (None, operator(ctx.handle, grad, *ctx.arguments), None, None, None, None)


_to_rows.register_fake(_empty_rows)
_to_tokens.register_fake(_zero_tokens)
_to_rows.register_autograd(_adjoint(_to_tokens), setup_context=_save)
_to_tokens.register_autograd(_adjoint(_to_rows), setup_context=_save)
