"""The parent's side of a run: one contender training one workload, a step at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.device import set_allocator
from benchmarks.meter import Meter, Step
from benchmarks.ranks import BenchmarkError, Ranks
from benchmarks.workload import Workload

# Relative. AdamW and clipping hide a wrong gradient scale from the loss, so the norm is compared too.
TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-2}
BF16_TOLERANCES = {"loss": 1e-2, "grad_norm": 1e-1}
NUM_COMPARED_STEPS = 10  # later on, rounding alone can drive two correct runs apart


@dataclass(frozen=True)
class Contender:
    name: str
    train: Callable[[Workload, int, Meter], None]  # runs on each rank, for that number of steps
    num_ranks: int = 2


def _train(
    contender: Contender,
    workload: Workload,
    num_steps: int,
    allocator: str,
    meter: Callable[[Connection], Meter],
    parent: Connection,
) -> None:
    set_allocator(allocator)
    contender.train(workload, num_steps, meter(parent))


class Run(Ranks):
    def __init__(
        self,
        contender: Contender,
        workload: Workload,
        num_steps: int,
        allocator: str,
        meter: Callable[[Connection], Meter] = Meter,
    ) -> None:
        self.contender, self.name, self.workload = contender, contender.name, workload
        self.steps: list[Step] = []
        task = partial(_train, contender, workload, num_steps, allocator, meter)
        super().__init__(contender.num_ranks, task)

    def advance(self, num_steps: int) -> list[Step]:
        """Trains on. A step has the time of the slowest rank and the memory of the fullest."""
        for _ in range(num_steps):
            try:
                ranks: list[Step] = self.ask()
            except BenchmarkError as error:
                raise BenchmarkError(f"{self.name}: {error}") from None
            self.steps.append(
                replace(
                    max(ranks, key=lambda rank: rank.peak_bytes),
                    seconds=max(rank.seconds for rank in ranks),
                    resting_bytes=max(rank.resting_bytes for rank in ranks),
                    sent_bytes=max(rank.sent_bytes for rank in ranks),
                )
            )
        return self.steps[-num_steps:]

    def check_agrees_with(self, other: "Run") -> None:
        pairs = zip(self.steps[:NUM_COMPARED_STEPS], other.steps, strict=False)
        for number, steps in enumerate(pairs, start=1):
            is_noisy = self.workload.bf16 or self.workload.lora_dropout  # the sides draw other masks
            for quantity, tolerance in (BF16_TOLERANCES if is_noisy else TOLERANCES).items():
                ours, theirs = (getattr(step, quantity) for step in steps)
                if not math.isclose(ours, theirs, rel_tol=tolerance):
                    raise BenchmarkError(
                        f"The {quantity} of step {number} is {ours} with {self.name} and {theirs} with {other.name}."
                    )
