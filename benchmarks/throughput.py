"""Tokens a second on each layout, beside its peer.

Both sides start once and warm up. Then they take turns, one asleep while the other trains,
so a ratio compares steps that ran seconds apart. Where a side has several contenders, a trial turn picks
the fastest; it is left out of the figures, which would otherwise favour the side with more tries.
"""

import argparse
from contextlib import ExitStack
from statistics import median

import torch

from benchmarks.ceiling import Ceiling
from benchmarks.layouts import LAYOUTS
from benchmarks.ranks import BenchmarkError
from benchmarks.report import Report, build_parser, mebibytes, positive
from benchmarks.run import Contender, Run

NUM_WARM_UP_STEPS = 2  # the second is the first with optimizer state, so memory still grows
COLUMNS = [
    "layout",
    "peer",
    "tokens/s",
    "peer's tokens/s",
    "ratio (min-max)",
    "of ceiling",
    "peer's of ceiling",
    "peak MiB",
    "peer's peak MiB",
]


class Race:
    """One row of the table."""

    def __init__(self, row: str, options: argparse.Namespace, report: Report) -> None:
        self.row, self.options, self.report = row, options, report
        self.layout = LAYOUTS[row]
        self.workload = self.layout.workload.shrunk() if options.tiny else self.layout.workload
        self.runs: list[Run] = []
        self.trials: dict[str, float] = {}

    def _take_turn(self, run: Run) -> float:
        seconds = sum(step.seconds for step in run.advance(self.options.steps))
        return self.options.steps * self.workload.tokens_per_step / seconds

    def _start_fastest(self, contenders: list[Contender], stack: ExitStack) -> Run:
        num_steps = NUM_WARM_UP_STEPS + (1 + self.options.repeats) * self.options.steps
        fastest: Run | None = None
        for contender in contenders:
            run = stack.enter_context(Run(contender, self.workload, num_steps, self.options.allocator))
            with self.report.surviving_failure(self.row):
                run.advance(NUM_WARM_UP_STEPS)
                if len(contenders) > 1:
                    self.trials[run.name] = self._take_turn(run)
                self.runs.append(run)
                if fastest is None or self.trials[run.name] > self.trials[fastest.name]:
                    if fastest:
                        fastest.close()
                    fastest = run
            if run is not fastest:
                run.close()
        if fastest is None:
            raise BenchmarkError("One side has no contender left.")
        return fastest

    def measure(self) -> None:
        with ExitStack() as stack:
            products = stack.enter_context(Ceiling(self.layout.ours[0].num_ranks))
            ours = self._start_fastest(self.layout.ours, stack)
            peer = self._start_fastest(self.layout.peers, stack)
            speeds: dict[Run, list[float]] = {ours: [], peer: []}
            for repeat in range(self.options.repeats):
                products.take_turn()
                for run in reversed(speeds) if repeat % 2 else speeds:  # cancels a steady drift
                    speeds[run].append(self._take_turn(run))
        for run in self.runs:
            run.check_agrees_with(ours if run is peer else peer)

        ceiling = products.flops_per_second / self.workload.flops_per_step * self.workload.tokens_per_step
        ratios = [a / b for a, b in zip(speeds[ours], speeds[peer], strict=True)]
        cells = [
            ours.name,
            peer.name,
            *(f"{median(speeds[run]):,.0f}" for run in (ours, peer)),
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            *(f"{median(speeds[run]) / ceiling:.0%}" for run in (ours, peer)),
            *(mebibytes(max(step.peak_bytes for step in run.steps[1:])) for run in (ours, peer)),
        ]
        self.report.add_row(
            cells,
            row=self.row,
            workload=self.workload,
            ceiling_tokens_per_second=ceiling,
            ratios=ratios,
            trial_tokens_per_second=self.trials,
            ours={"name": ours.name, "tokens_per_second": speeds[ours], "steps": ours.steps},
            peer={"name": peer.name, "tokens_per_second": speeds[peer], "steps": peer.steps},
        )


def main() -> None:
    parser = build_parser(__doc__, LAYOUTS)
    parser.add_argument("--repeats", type=positive, default=7, help="turns of each side (default: 7)")
    parser.add_argument(
        "--steps",
        type=positive,
        default=20 if torch.cuda.is_available() else 1,
        help="optimizer steps in a turn (default: 1 on CPUs, 20 on GPUs)",
    )
    parser.add_argument(
        "--allocator",
        choices=["default", "retain"],
        default="default",
        help="malloc on both sides: as it comes, or keeping freed memory to save page faults",
    )
    options = parser.parse_args()

    report = Report(options)
    memory = "allocated" if torch.cuda.is_available() else "resident"
    report.start_table(
        f"Medians of {options.repeats} turns of {options.steps} step(s), with the {options.allocator} "
        f"allocator settings. The peak is {memory} memory on the fullest rank.",
        COLUMNS,
    )
    trials: dict[str, float] = {}
    for row in options.only:
        race = Race(row, options, report)
        with report.surviving_failure(row):
            race.measure()
        trials |= race.trials
    if trials:
        speeds = ", ".join(f"{name} {speed:,.0f}" for name, speed in trials.items())
        print(f"\nTokens/s in the trial turns: {speeds}.")
    report.exit_if_failed()


if __name__ == "__main__":
    main()
