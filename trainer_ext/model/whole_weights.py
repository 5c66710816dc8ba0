"""Gathers a model's tensors whole on every rank, a bucket at a time and on the device, from any layout.

Each rank packs the pieces that it alone answers for into one buffer of bytes. Where all ranks have about as much, as
under sharding, one all-gather moves a bucket. Otherwise, as under a pipeline, those that have something broadcast it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Piece, Placement, local_part
from trainer_ext.model.parallel_model import ParallelModel

BUCKET_BYTES = 2**29
_ALIGNMENT = 16  # bytes can be viewed as another dtype only from a multiple of its size


def whole_tensors(
    parallel: ParallelModel, groups: Sequence[Sequence[Placement]], dtype: torch.dtype | None = None
) -> Iterator[dict[Placement, Tensor]]:
    """For each of `groups`, its tensors. Collective. Where the model is not split, they are the model's own memory.

    Floating-point ones are cast to `dtype` before they travel.
    """
    topology = parallel.topology
    if not topology.layout.splits_model:
        yield from ({each: each.tensor.detach().to(_dtype_of(each, dtype)) for each in group} for group in groups)
        return
    wanted = list(dict.fromkeys(each for group in groups for each in group))
    own = [parallel.placements.primary_pieces(each) for each in wanted]
    pieces = dict(zip(wanted, zip(*topology.cpu_world.all_gather_object(own), strict=True), strict=True))
    for bucket in _buckets(groups):
        parallel.release()  # so that each tensor is this rank's part
        in_bucket = {each: pieces[each] for group in bucket for each in group}
        whole = _gather(in_bucket, dtype, topology.world, topology.device)
        yield from ({each: whole[each] for each in group} for group in bucket)
        del whole  # before the next is gathered


def _buckets(groups: Iterable[Sequence[Placement]]) -> Iterator[list[Sequence[Placement]]]:
    bucket: list[Sequence[Placement]] = []
    room = BUCKET_BYTES
    for group in groups:
        size = sum(each.shape.numel() * each.tensor.element_size() for each in group)
        if bucket and size > room:
            yield bucket
            bucket, room = [], BUCKET_BYTES
        bucket.append(group)
        room -= size
    if bucket:
        yield bucket


def _gather(
    pieces: Mapping[Placement, Sequence[list[Piece]]], dtype: torch.dtype | None, group: Group, device: torch.device
) -> dict[Placement, Tensor]:
    """`pieces` has each tensor's, by rank."""
    by_rank = [[(each, piece) for each in pieces for piece in pieces[each][rank]] for rank in range(group.size)]
    sizes = [sum(_num_bytes(*entry, dtype, _ALIGNMENT) for entry in entries) for entries in by_rank]
    is_even = max(sizes) * group.size <= 1.25 * sum(sizes)
    sizes = [max(sizes)] * group.size if is_even else sizes
    everyones = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    buffers = everyones.split(sizes)
    for placement, piece, room in _rooms(buffers[group.rank], by_rank[group.rank], dtype):
        room.copy_(local_part(placement.tensor)[piece.local])
    if is_even and len(everyones):
        group.all_gather(buffers[group.rank], out=everyones).wait()
    elif not is_even:
        for rank in (rank for rank, size in enumerate(sizes) if size):
            group.broadcast(buffers[rank], rank)
    whole = {each: torch.empty(each.shape, dtype=_dtype_of(each, dtype), device=device) for each in pieces}
    for buffer, entries in zip(buffers, by_rank, strict=True):
        for placement, piece, room in _rooms(buffer, entries, dtype):
            whole[placement][piece.full] = room
    return whole


def _rooms(
    buffer: Tensor, entries: list[tuple[Placement, Piece]], dtype: torch.dtype | None
) -> Iterator[tuple[Placement, Piece, Tensor]]:
    """Where each piece lies in a rank's buffer."""
    start = 0
    for placement, piece in entries:
        room = buffer[start : start + _num_bytes(placement, piece, dtype)]
        yield placement, piece, room.view(_dtype_of(placement, dtype)).view(_shape_of(piece))
        start += _num_bytes(placement, piece, dtype, _ALIGNMENT)


def _shape_of(piece: Piece) -> list[int]:
    return [side.stop - side.start for side in piece.full]


def _dtype_of(placement: Placement, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and placement.tensor.is_floating_point() else placement.tensor.dtype


def _num_bytes(placement: Placement, piece: Piece, dtype: torch.dtype | None, alignment: int = 1) -> int:
    size = math.prod(_shape_of(piece)) * _dtype_of(placement, dtype).itemsize
    return size + -size % alignment
