"""Finds out whether what a loss remembers feeds the loss. Replicas run side by side, so that could not be kept right.

The first step that changes such state is dropped, and runs once more from the changed state. Equal losses show that
the state is only a record, such as a list of metrics. The step then runs from the state that it began with.
"""

import math
from collections.abc import Mapping

from torch import Tensor

from strategies.refusal import Refusal
from trainer_ext.training.pipeline.loss_state import LossState

_TOLERANCE_ON_GPUS = 1e-3  # some kernels add in no fixed order


class ReplicaTrial:
    def __init__(self, num_replicas: int) -> None:
        self._is_due = num_replicas > 1
        self._first_run: tuple[LossState, Mapping[int, Tensor]] | None = None

    def drops_run(self, has_changes: bool) -> bool:
        return self._is_due and (has_changes or self._first_run is not None)

    def losses_differ(self, losses: Mapping[int, Tensor]) -> bool:
        """From those of the first run, by micro-batch."""
        first = self._first_run[1] if self._first_run else {}
        return any(not _are_equal(first[index], losses[index]) for index in first.keys() & losses.keys())

    def end_run(self, state: LossState, losses: Mapping[int, Tensor], differs_anywhere: bool) -> None:
        """Of a run that `drops_run` has dropped."""
        if self._first_run is None:
            self._first_run = state, losses
            state.roll_back(generators_only=True)  # replicas may draw other numbers than one process
            return
        self._first_run[0].roll_back()
        self._first_run = None
        if differs_anywhere:
            raise Refusal(
                "compute_loss keeps state that feeds the loss, such as a count of its calls or a running mean. "
                "Replicas run a step's micro-batches side by side, so none would have one process's values. Count with "
                "self.state.global_step, update a statistic in the callback on_step_end, or use one replica."
            )
        self._is_due = False


def _are_equal(first: Tensor, second: Tensor) -> bool:
    a, b = float(first), float(second)
    return math.isclose(a, b, rel_tol=1e-6 if first.is_cpu else _TOLERANCE_ON_GPUS) or (math.isnan(a) and math.isnan(b))
