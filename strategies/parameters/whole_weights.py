"""Puts gathered weights in place of this rank's parts, so that a module can run the code written for one process."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Piece, Placement, cut_pieces


@contextlib.contextmanager
def whole_weights(
    placements: Iterable[Placement], axis: str, group: Group, *, sums_gradients: bool = False, num_repeats: int = 1
) -> Iterator[None]:
    """Collective. With `sums_gradients` the ranks use them on different tokens, but for `num_repeats` ranks each."""
    swapped = []
    for placement in placements:
        local = placement.tensor
        gather = _Gather(placement, axis, group, sums_gradients, num_repeats)
        # A recomputation enters this without gradients, and then needs them.
        with torch.enable_grad():
            whole = _GatherFunction.apply(gather, local)
        swapped.append((placement, local, whole, gather.pieces))
    for placement, _, whole, _ in swapped:
        for slot in placement.slots:
            slot.set(whole)
    try:
        yield
    finally:
        for placement, local, whole, pieces in swapped:
            # The user's code may have changed it in place. After a backward, sharding may have freed this rank's part.
            for piece in pieces if local.untyped_storage().size() else ():
                local.data[piece.local] = whole.data[piece.full]
            for slot in placement.slots:
                if slot.get() is whole:  # or sharding has put its shard back already
                    slot.set(local)


class _Gather:
    """Along one axis, over which the weight is split or copied."""

    def __init__(self, placement: Placement, axis: str, group: Group, sums_gradients: bool, num_repeats: int) -> None:
        self.shape = placement.shape
        self.split = placement.splits.get(axis)
        self.group = group
        self.sums_gradients = sums_gradients
        self.num_repeats = num_repeats
        self.has_terms = axis in placement.partial_over
        everything = Piece((), (), is_primary=group.rank == 0)
        self.pieces = cut_pieces(self.shape, [self.split], 0, 1) if self.split else [everything]

    def forward(self, local: Tensor) -> Tensor:
        if self.split is None:
            return local.clone()
        # A sum with zeros is exact, and suits uneven, interleaved and repeated spans alike.
        whole = local.new_zeros(self.shape)
        for piece in self.pieces:
            if piece.is_primary:
                whole[piece.full] = local[piece.local]
        return self.group.all_reduce(whole).wait()

    def backward(self, gradient: Tensor, local_shape: torch.Size) -> Tensor:
        if self.sums_gradients:
            gradient = self.group.all_reduce((gradient / self.num_repeats).contiguous()).wait()
        own = gradient.new_zeros(local_shape)
        for piece in self.pieces:
            # Where the step's end adds up the ranks' terms, one rank has to bring the whole gradient.
            if piece.is_primary or not self.has_terms:
                own[piece.local] = gradient[piece.full]
        return own


class _GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gather: _Gather, local: Tensor) -> Tensor:
        ctx.gather = gather
        ctx.local_shape = local.shape
        return gather.forward(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.gather.backward(gradient, ctx.local_shape)
