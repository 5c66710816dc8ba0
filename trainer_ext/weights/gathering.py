"""Gathers full tensors, a few at a time, on the ranks that write an exported model's files."""

import itertools
import uuid
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.index import Boxes, Index, box_at
from trainer_ext.weights.remote import Location


def gathered(
    tensors: Mapping[str, Boxes], wanted: Mapping[int, Sequence[Sequence[str]]], cpu_group: Group
) -> Iterator[dict[str, Tensor]]:
    """Collective, so every rank must run it to its end. `tensors` are this rank's parts.

    In turn i, each rank in `wanted` gets the tensors that `wanted[rank][i]` names, straight from their holders.
    """
    index = Index.of_all_ranks(tensors, cpu_group.rank, cpu_group)
    rank = cpu_group.rank
    index.check()

    def receive(name: str) -> Tensor:
        boxes = tensors[name]
        if name not in index.meta_state_dict:  # it has no elements, so nobody holds any
            return torch.empty(boxes.shape, device="cpu")
        full = torch.empty_like(index.meta_state_dict[name], device="cpu")
        for box, part in boxes.slices():
            full[box] = part
        for holder, offsets, sizes in index.tiles(name):
            if holder != rank and (room := full[box_at(offsets, sizes)]).numel():
                room.copy_(cpu_group.recv(room if room.is_contiguous() else room.new_empty(sizes), holder).wait())
        return full

    for turn in itertools.zip_longest(*wanted.values(), fillvalue=()):
        names = dict(zip(wanted, turn, strict=True))
        own = names.pop(rank, ())
        sends = [
            cpu_group.send(part.cpu().contiguous(), writer)
            for writer in names
            for name in names[writer]
            for part in tensors[name].parts.values()
            if part.numel()
        ]
        full_tensors = {name: receive(name) for name in own}
        while sends:
            sends.pop().wait()
        yield full_tensors
        full_tensors.clear()


def ranks_that_see(folder: Location, cpu_group: Group) -> list[int]:
    """Those that share rank 0's `folder`. Collective."""
    probe = folder / cpu_group.broadcast_object(f"_probe-{uuid.uuid4().hex}", 0)
    with sharing_errors(cpu_group, saving=folder):
        if cpu_group.rank == 0:
            probe.write_bytes(b"")
    are_sharing = cpu_group.all_gather_object(probe.exists())
    with sharing_errors(cpu_group, saving=folder):
        if cpu_group.rank == 0:
            probe.unlink()
    return [rank for rank, is_sharing in enumerate(are_sharing) if is_sharing]
