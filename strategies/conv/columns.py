"""Moves columns between the ranks that split a width, in forward and in backward.

              forward                          backward
    gather    all ranks swap their strips      each keeps its own columns
    take      each keeps its own columns       all ranks swap their strips
    fetch     owners send what others want     readers hand those gradients back
    share     nothing                          the ranks' terms are summed

So a full tensor has its full gradient on every rank. Weights are the exception: see `share`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.conv.geometry import Run, runs
from strategies.mesh.collectives import Group, Pending
from strategies.mesh.layout import split_evenly
from strategies.refusal import Refusal


@dataclass(eq=False)
class WidthGroup:
    """What the split operations of one model share."""

    group: Group
    averaged_weights: Callable[[], Iterable[Tensor]] = tuple  # whose gradients the step averages over `group`
    overlaps: bool = True
    min_columns: int = 4  # on each rank; below that, a map is not worth its exchanges
    gathered_by: set[str] = field(default_factory=set)  # the operations that needed all of a wide map
    _averaged: set[Tensor] = field(default_factory=set)
    _is_in_step: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "WidthGroup":
        return self  # a copied model's weights are not among the averaged ones

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Outside, no step will complete a weight's gradient, so backward does that at once."""
        before = self._is_in_step
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = before

    def can_split(self, width: int) -> bool:
        return width >= self.min_columns * self.group.size

    def columns(self, width: int) -> list[range]:
        return split_evenly(width, self.group.size)

    def own(self, width: int) -> range:
        return self.columns(width)[self.group.rank]

    def gather(self, local: Tensor, dim: int, width: int) -> Tensor:
        return _Gather.apply(local, self, dim, width)

    def take(self, full: Tensor, dim: int) -> Tensor:
        return _Take.apply(full, self, dim)

    def fetch(
        self, local: Tensor, width: int, wanted: Sequence[range], mode: str = "constant", fill: float = 0.0
    ) -> Tensor:
        """The columns `wanted[rank]` of the last dim, padded as by `F.pad` where they lie outside the map."""
        routes = [runs(columns, width, self.group.size, mode) for columns in wanted]
        return _Fetch.apply(local, self.group, routes, fill)

    def share(self, full: Any) -> Any:
        """Let every strip use a full tensor. Each then yields one term of that tensor's gradient.

        A weight's terms wait for the end of the step, which takes the mean over the group: a term counts
        `size` times here, and a use on a full map once. So a weight may see both kinds of map in one step.
        """
        if not (isinstance(full, Tensor) and full.requires_grad and torch.is_grad_enabled()):
            return full
        if isinstance(full, nn.Parameter) and full not in self._averaged:
            self._averaged = set(self.averaged_weights())  # sharding swaps the tensors as the model runs
        return _SumGradient.apply(full, self.group, self._is_in_step and full in self._averaged)

    def exchange(self, sends: dict[int, Tensor], recvs: dict[int, Tensor]) -> Callable[[], object]:
        """Start the transfers as one batch, and return the call that waits for them."""
        pending = Pending(torch.empty(0), self.group.exchange(sends, recvs), finish=sends.clear)
        if not self.overlaps:
            pending.wait_for_transfers()
        return pending.wait


def refuse_second_derivative() -> None:
    """For the start of a backward that sends something."""
    if torch.is_grad_enabled():
        raise Refusal(
            "create_graph=True needs second derivatives, and width-split layers have only first ones. "
            "Use sharding or data parallelism in place of tensor_parallel_degree."
        )


def resized(tensor: Tensor, length: int, dim: int = -1) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = length
    return shape


def _join(local: Tensor, ranks: WidthGroup, dim: int, width: int) -> Tensor:
    group = ranks.group
    parts = [
        local.contiguous() if rank == group.rank else local.new_empty(resized(local, len(columns), dim))
        for rank, columns in enumerate(ranks.columns(width))
    ]
    ranks.exchange(dict.fromkeys(group.peers, parts[group.rank]), {peer: parts[peer] for peer in group.peers})()
    with torch.inference_mode(False):  # so that it counts its versions
        full = torch.empty(resized(local, width, dim), dtype=local.dtype, device=local.device)
    with torch.autocast(local.device.type, enabled=False):
        return torch.cat(parts, dim, out=full)


def _own_part(full: Tensor, ranks: WidthGroup, dim: int) -> Tensor:
    own = ranks.own(full.shape[dim])
    return full.narrow(dim, own.start, len(own)).clone()  # a view would keep the whole alive


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, ranks: WidthGroup, dim: int, width: int) -> Tensor:
        ctx.place = ranks, dim
        return _join(local, ranks, dim, width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return _own_part(gradient, *ctx.place), None, None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, ranks: WidthGroup, dim: int) -> Tensor:
        ctx.place = ranks, dim, full.shape[dim]
        return _own_part(full, ranks, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return _join(gradient, *ctx.place), None, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: Tensor, group: Group, is_averaged: bool) -> Tensor:
        ctx.group = group
        ctx.is_averaged = is_averaged
        return full.view_as(full)

    @staticmethod
    def backward(ctx: Any, term: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        is_for_the_step = compat.is_full_backward()  # not for `autograd.grad`, which wants all of it now
        if ctx.is_averaged and is_for_the_step:
            return term * ctx.group.size, None, None
        return ctx.group.all_reduce(term.clone(memory_format=torch.contiguous_format)).wait(), None, None


class _Fetch(torch.autograd.Function):
    """`routes[rank]` lists the runs that make up that rank's result. A pair's runs travel as one message."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group, routes: list[tuple[Run, ...]], fill: float) -> Tensor:
        ctx.group = group
        ctx.routes = routes
        ctx.shape = local.shape
        route = routes[group.rank]
        lent = [[local.narrow(-1, *run[1:]) for run in each if run.owner == group.rank] for each in routes]
        lengths = [[run.length for run in route if run.owner == owner] for owner in range(group.size)]
        pieces = [iter(each) for each in _swap(group, lent, lengths, local)]
        return torch.cat(
            [
                local.new_full(resized(local, run.length), fill) if run.owner is None else next(pieces[run.owner])
                for run in route
            ],
            dim=-1,
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        group = ctx.group
        route = ctx.routes[ctx.group.rank]
        pieces = list(zip(route, gradient.split([run.length for run in route], dim=-1), strict=True))
        owed = [[piece for run, piece in pieces if run.owner == owner] for owner in range(group.size)]
        lent = [[run for run in each if run.owner == group.rank] for each in ctx.routes]
        returned = _swap(group, owed, [[run.length for run in each] for each in lent], gradient)
        total = gradient.new_zeros(ctx.shape)
        for lent_runs, terms in zip(lent, returned, strict=True):
            for run, term in zip(lent_runs, terms, strict=True):
                total.narrow(-1, run.start, run.length).add_(term)
        return total, None, None, None


def _swap(group: Group, outgoing: list[list[Tensor]], lengths: list[list[int]], like: Tensor) -> list[Any]:
    """Give each rank its `outgoing` pieces, and get from each the pieces of its `lengths`."""
    sends = {peer: torch.cat(outgoing[peer], dim=-1).contiguous() for peer in group.peers if outgoing[peer]}
    recvs = {peer: like.new_empty(resized(like, sum(lengths[peer]))) for peer in group.peers if lengths[peer]}
    for work in group.exchange(sends, recvs):
        work.wait()
    incoming = {peer: message.split(lengths[peer], dim=-1) for peer, message in recvs.items()}
    return [outgoing[rank] if rank == group.rank else incoming.get(rank, ()) for rank in range(group.size)]
