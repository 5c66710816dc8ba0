"""Two sides take turns at training, one asleep while the other runs, so a ratio compares steps seconds apart.

Where a side has several contenders, a trial turn picks the fastest. It is left out of the figures, which would
otherwise favour the side with more tries.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch

from benchmarks.layouts import Layout
from benchmarks.meter import MAKE_ROOM
from benchmarks.ranks import BenchmarkError
from benchmarks.report import Report, mebibytes, positive
from benchmarks.run import Contender, Run

NUM_WARM_UP_STEPS = 2  # the second is the first with optimizer state, so memory still grows


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=positive, default=5, help="turns of each side (default: 5)")
    parser.add_argument("--steps", type=positive, default=1, help="optimizer steps in a turn (default: 1)")
    parser.add_argument(
        "--allocator",
        choices=["default", "retain"],
        default="default",
        help="malloc on both sides: as it comes, or keeping freed memory to save page faults",
    )


def peak_bytes(run: Run) -> int:
    return max(step.peak_bytes for step in run.steps[NUM_WARM_UP_STEPS:])


class Race:
    """One row of a table. Speeds are in tokens a second, without padding."""

    def __init__(self, row: str, layout: Layout, options: argparse.Namespace, report: Report) -> None:
        self.row, self.layout, self.options, self.report = row, layout, options, report
        self.workload = layout.workload.shrunk() if options.tiny else layout.workload
        self.trials: dict[Run, float] = {}
        self.speeds: dict[Run, list[float]] = {}  # ours, then the peer's
        self._num_untimed = int(torch.cuda.is_available())  # a turn's first step takes back the device's memory
        self._num_steps = NUM_WARM_UP_STEPS + (1 + options.repeats) * (self._num_untimed + options.steps)
        self._num_tokens = self.workload.count_tokens(self._num_steps)

    def run(self, between_turns: Callable[[], None] = lambda: None) -> None:
        with ExitStack() as stack:
            peer = self._start_fastest(self.layout.peers, stack)  # first, since it needs the most room on a GPU
            ours = self._start_fastest(self.layout.ours, stack)
            self.speeds = {ours: [], peer: []}
            for repeat in range(self.options.repeats):
                between_turns()
                for run in reversed(self.speeds) if repeat % 2 else self.speeds:  # cancels a steady drift
                    self.speeds[run].append(self._take_turn(run))
        for run in self.trials:
            run.check_agrees_with(ours if run is peer else peer)

    def add_row(self, first_cells: list[str], *more_cells: str, **measurements: Any) -> None:
        """Both speeds, their ratio, any more cells, and both peaks."""
        ratios = [ours / theirs for ours, theirs in zip(*self.speeds.values(), strict=True)]
        cells = [
            *(f"{median(speeds):,.0f}" for speeds in self.speeds.values()),
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            *more_cells,
            *(mebibytes(peak_bytes(run)) for run in self.speeds),
        ]
        for side, (run, speeds) in zip(("ours", "peer"), self.speeds.items(), strict=True):
            measurements[side] = {"name": run.name, "tokens_per_second": speeds, "steps": run.steps}
        trials = {run.name: [speed, peak_bytes(run)] for run, speed in self.trials.items()}
        self.report.add_row(
            first_cells + cells, row=self.row, workload=self.workload, ratios=ratios, trials=trials, **measurements
        )

    def describe_losers(self) -> str:
        losers = ((run, speed) for run, speed in self.trials.items() if run not in self.speeds)
        return ", ".join(f"{run.name} {speed:,.0f} ({mebibytes(peak_bytes(run))} MiB)" for run, speed in losers)

    def _take_turn(self, run: Run) -> float:
        count = self.options.steps
        seconds = sum(step.seconds for step in run.advance(self._num_untimed + count)[-count:])
        run.ask(MAKE_ROOM)
        return sum(self._num_tokens[: len(run.steps)][-count:]) / seconds

    def _start_fastest(self, contenders: list[Contender], stack: ExitStack) -> Run:
        fastest: Run | None = None
        for contender in contenders:
            run = stack.enter_context(Run(contender, self.workload, self._num_steps, self.options.allocator))
            with self.report.surviving_failure(self.row):
                run.advance(NUM_WARM_UP_STEPS)
                self.trials[run] = self._take_turn(run)
                if fastest is None or self.trials[run] > self.trials[fastest]:
                    if fastest:
                        fastest.close()
                    fastest = run
            if run is not fastest:
                run.close()
        if fastest is None:
            raise BenchmarkError("One side has no contender left.")
        return fastest


def print_losers(races: list[Race]) -> None:
    if lines := [f"- {race.row}: {losers}" for race in races if (losers := race.describe_losers())]:
        print("\nThe slower contenders, with their tokens/s and peaks:\n", *lines, sep="\n", file=sys.stderr)
