"""The last defence: ranks that must hold equal copies of a weight check that they do."""

import math
from collections.abc import Hashable

import torch

from strategies import compat
from strategies.parameters.placements import Placements, local_part
from strategies.refusal import Refusal
from strategies.tensors.checksum import device_checksum

STEPS_BETWEEN_CHECKS = 100
# Tensor ranks each compute the gradient of a weight that they all hold, and some GPU kernels add in no fixed order.
_DRIFT_ON_GPUS = 1e-3


def check_equal_copies(placements: Placements) -> None:
    """Between steps. Collective. It reads each weight on its device, and waits for that once."""
    topology = placements.topology
    layout = topology.layout
    if topology.world.size == 1:
        return
    first_seen: dict[Hashable, tuple[int, float, float]] = {}
    for rank, pieces in enumerate(topology.cpu_world.all_gather_object(_describe_pieces(placements))):
        for (index, box), (checksum, norm) in pieces.items():
            first, first_checksum, first_norm = first_seen.setdefault((index, box), (rank, checksum, norm))
            if checksum == first_checksum or math.isnan(norm + first_norm):  # a run that diverges has its own message
                continue
            is_repeated = layout.coordinates(rank)["tensor"] != layout.coordinates(first)["tensor"]
            if is_repeated and topology.device.type != "cpu" and math.isclose(norm, first_norm, rel_tol=_DRIFT_ON_GPUS):
                continue
            raise Refusal(
                f"Ranks {first} and {rank} must hold equal copies of {placements.parameters[index].name}, and they "
                "differ, so nothing more is saved. Some code has changed it on one rank alone, or has given the ranks "
                "different values, as an unseeded generator does. Make that code act alike on all ranks, and resume "
                "from the last checkpoint."
            )


def _describe_pieces(placements: Placements) -> dict[tuple[int, Hashable], list[float]]:
    """A checksum and the norm of each box that this rank holds, by the parameter's index and the box's place."""
    found = {}
    for index, placement in enumerate(placements.parameters):
        local = local_part(placement.tensor)
        if local.is_meta or not compat.is_plain_tensor(local) or not local.is_floating_point():
            continue  # another stage's, or quantized
        for piece in placements.pieces(placement):
            values = local[piece.local]
            norm = torch.linalg.vector_norm(values) if values.itemsize > 1 else torch.zeros((), device=values.device)
            numbers = torch.stack([device_checksum(values).double(), norm.double()])
            found[index, tuple((side.start, side.stop) for side in piece.full)] = numbers.to(placements.topology.device)
    return dict(zip(found, torch.stack(list(found.values())).tolist() if found else [], strict=True))
