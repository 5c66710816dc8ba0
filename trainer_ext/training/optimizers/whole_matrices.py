"""For optimizers that need whole matrices: each cut parameter has one owner among the ranks that share it.

The owner keeps all of its state. For an update it is sent the parts of the weight and the gradient, and sends the
new parts back. So Muon, Adafactor and the blocks of an 8-bit optimizer see what they would in one process.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, optim

from strategies.mesh.topology import CPU
from strategies.parameters.placements import Piece, Placement, Placements, local_part

Parts = Mapping[Placement, Sequence[Tensor]]  # of each, the weight and perhaps its gradient


class _ParameterShard(NamedTuple):
    """What one rank holds of a parameter."""

    shape: torch.Size
    pieces: list[Piece]
    is_sent: bool  # of ranks with the same part, one sends it


class WholeMatrices:
    """Building one is collective."""

    def __init__(self, placements: Placements, optimizer: optim.Optimizer) -> None:
        self.placements = placements
        topology = placements.topology
        used = {axis for placement in placements for axis in placements.cut_axes(placement)}
        if topology.layout.expert > 1:  # the experts' axes cut across those of a stage
            used = set(topology.layout.stage_axes)
        self._axes = [axis for axis in topology.layout.axes if axis in used]
        self.group = topology.along(self._axes)
        cut = [p for p in placements.parameters if placements.is_held(p) and placements.cut_axes(p)]
        trained = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        self._rank_of: dict[Placement, int] = {}
        # Greedily: the largest trained matrix goes to the rank with the least so far.
        loads = [0] * self.group.size
        for placement in sorted(cut, key=lambda p: (p.tensor not in trained, -p.shape.numel())):
            self._rank_of[placement] = rank = loads.index(min(loads))
            loads[rank] += placement.shape.numel()
        self._own = {placement: self._shard_of(placement) for placement in cut}
        everyones = topology.along(self._axes, CPU).all_gather_object(list(self._own.values()))
        self._shards = {p: shards for p, *shards in zip(cut, *everyones, strict=True) if self.keeps(p)}

    def __contains__(self, placement: object) -> bool:
        return placement in self._rank_of

    def rank_of(self, placement: Placement) -> int:
        return self._rank_of[placement]

    def keeps(self, placement: Placement | None) -> bool:
        """Whether this rank has its state. Every holder updates a parameter that is not cut."""
        return placement is None or self._rank_of.get(placement, self.group.rank) == self.group.rank

    def writes(self, placement: Placement) -> bool:
        """Whether this rank saves its state. Each replica has an owner, and the first of them does."""
        groups = self.placements.topology.axis
        firsts = {axis: placement.holders.get(axis, (0,))[0] for axis in groups if axis not in self._axes}
        return self.keeps(placement) and all(groups[axis].rank == first for axis, first in firsts.items())

    def gather(self, parts: Parts) -> dict[Placement, list[Tensor]]:
        """Sends all parts to their owners, and returns the whole tensors that this rank owns."""
        wholes = {p: [part.new_empty(p.shape) for part in parts[p]] for p in parts if self.keeps(p)}
        sends: dict[int, list[Tensor]] = defaultdict(list)
        arriving = []
        for placement in _aligned(parts):
            if self._own[placement].is_sent:
                sends[self._rank_of[placement]] += parts[placement]
            for rank, shard in enumerate(self._shards.get(placement, ())):
                arriving += [(rank, shard, whole) for whole in wholes[placement] if shard.is_sent]
        received = self._exchange(sends, [(rank, shard.shape, whole.dtype) for rank, shard, whole in arriving])
        for part, (_, shard, whole) in zip(received, arriving, strict=True):
            for piece in shard.pieces:
                whole[piece.full] = part[piece.local]
        return wholes

    def scatter(self, wholes: Mapping[Placement, Tensor], parts: Parts) -> None:
        """Write each owner's weights into the first of every rank's `parts`."""
        sends = defaultdict(list)
        order = _aligned(parts)
        for placement in order:
            for rank, shard in enumerate(self._shards.get(placement, ())):
                sends[rank].append(part := wholes[placement].new_empty(shard.shape))
                for piece in shard.pieces:
                    part[piece.local] = wholes[placement][piece.full]
        expected = [(self._rank_of[p], parts[p][0].shape, parts[p][0].dtype) for p in order]
        for placement, part in zip(order, self._exchange(sends, expected), strict=True):
            parts[placement][0].copy_(part)

    def _shard_of(self, placement: Placement) -> _ParameterShard:
        placements = self.placements
        copied_over = set(self._axes) - set(placements.cut_axes(placement))
        is_sent = all(placements.topology_of(placement).axis[axis].rank == 0 for axis in copied_over)
        return _ParameterShard(local_part(placement.tensor).shape, placements.pieces(placement), is_sent)

    def _exchange(
        self, sends: Mapping[int, list[Tensor]], expected: list[tuple[int, torch.Size, torch.dtype]]
    ) -> Iterator[Tensor]:
        """One message of bytes for each pair of ranks. Gives the tensors that `expected` lists with their senders."""
        group = self.group
        device = self.placements.topology.device
        sizes = defaultdict(list)
        for rank, shape, dtype in expected:
            sizes[rank].append(shape.numel() * dtype.itemsize)
        outgoing = {rank: torch.cat([t.contiguous().view(-1).view(torch.uint8) for t in sends[rank]]) for rank in sends}
        incoming = {
            rank: outgoing[rank] if rank == group.rank else torch.empty(sum(each), dtype=torch.uint8, device=device)
            for rank, each in sizes.items()
        }
        between = (
            {rank: t for rank, t in side.items() if rank != group.rank and len(t)} for side in (outgoing, incoming)
        )
        for work in group.exchange(*between):
            work.wait()
        chunks = {rank: iter(incoming[rank].split(each)) for rank, each in sizes.items()}
        return (next(chunks[rank]).view(dtype).view(shape) for rank, shape, dtype in expected)


def _aligned(parts: Parts) -> list[Placement]:
    """Widest dtype first, so that each tensor in a message starts at a multiple of its own."""
    return sorted(parts, key=lambda placement: -parts[placement][0].dtype.itemsize)
