"""Notices weights that are no longer finite, so that they never replace a good checkpoint."""

import torch

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placements, local_part


class Divergence:
    """Build it before the first step: an infinity that the model starts with, such as a mask, is on purpose."""

    def __init__(self, placements: Placements) -> None:
        self._infinite = {name for name, total in _extremes(placements).items() if total == torch.inf}

    def find(self, placements: Placements, cpu_group: Group) -> str | None:
        """The name of a trained weight that isn't finite. Collective, and it waits for the device."""
        extremes = _extremes(placements)
        own = [
            name for name, x in extremes.items() if not (x < torch.inf or (x == torch.inf and name in self._infinite))
        ]
        if not cpu_group.any([bool(own)])[0]:
            return None
        return next(name for names in cpu_group.all_gather_object(own[:1]) for name in names)


def _extremes(placements: Placements) -> dict[str, float]:
    """The largest magnitude in this rank's part of each, or NaN. It takes no copy of a weight."""
    trained = (p for p in placements.parameters if p.tensor.requires_grad and placements.is_held(p))
    parts = {p.name: part for p in trained if (part := local_part(p.tensor)).numel()}
    norms = [torch.linalg.vector_norm(part, torch.inf).to(placements.topology.device) for part in parts.values()]
    return dict(zip(parts, torch.stack(norms).tolist() if norms else [], strict=True))
