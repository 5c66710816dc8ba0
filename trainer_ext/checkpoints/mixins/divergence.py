"""Stops training once a weight is no longer finite, so that it never replaces a good checkpoint.

So it does where the ranks' copies of a weight differ.
"""

import math
from typing import Any

import torch

from strategies.parameters.placements import Placements, local_part
from trainer_ext.checkpoints.mixins.model_saving import ModelSaving
from trainer_ext.model.guards.equal_copies import check_equal_copies
from trainer_ext.runtime.logs import logger


class DivergenceGuard(ModelSaving):
    # An infinity that the model starts with, such as a mask, is on purpose. None until the first epoch begins.
    _infinite_at_start: set[str] | None = None
    _has_diverged = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._infinite_at_start = None
        self._has_diverged = False
        return super().train(*args, **kwargs)

    def _watch_weights(self) -> None:
        """Before the first step, and after a checkpoint has been loaded."""
        if self._infinite_at_start is None:
            largest = _largest_magnitudes(self._placements_at_rest())
            self._infinite_at_start = {name for name, value in largest.items() if value == math.inf}

    def _check_gradient_norm(self, grad_norm: Any) -> None:
        """Collective. It waits for the device, so call it only where logging reads the norm anyway."""
        is_suspect = grad_norm is not None and not math.isfinite(grad_norm)
        if self._cpu_group.any([is_suspect])[0]:
            self._stop_if_diverged()

    def _stop_if_diverged(self) -> bool:
        """Whether it has. No update brings such weights back. Collective, and it waits for the device."""
        if self._infinite_at_start is not None and not self._has_diverged:
            name = self._find_diverged_weight(self._infinite_at_start)
            self._has_diverged = name is not None
            if name and self._cpu_group.rank == 0:
                logger.error(
                    f"After step {self.state.global_step}, {name} is no longer finite. Training stops, and saves no "
                    "more checkpoints, so the last good one is kept. Try a lower learning_rate, or check the data."
                )
        if not self._has_diverged:
            check_equal_copies(self._placements_at_rest())
        self.control.should_training_stop |= self._has_diverged
        return self._has_diverged

    def _find_diverged_weight(self, may_be_infinite: set[str]) -> str | None:
        own = [
            name
            for name, value in _largest_magnitudes(self._placements_at_rest()).items()
            if math.isnan(value) or (value == math.inf and name not in may_be_infinite)
        ]
        if not self._cpu_group.any([bool(own)])[0]:
            return None
        return next(name for names in self._cpu_group.all_gather_object(own[:1]) for name in names)


def _largest_magnitudes(placements: Placements) -> dict[str, float]:
    """In this rank's part of each trained weight, or NaN. It takes no copy of a weight."""
    trained = (p for p in placements.parameters if p.tensor.requires_grad and placements.is_held(p))
    parts = {p.name: part for p in trained if (part := local_part(p.tensor)).numel()}
    norms = [torch.linalg.vector_norm(part, torch.inf).to(placements.topology.device) for part in parts.values()]
    return dict(zip(parts, torch.stack(norms).tolist() if norms else [], strict=True))
