"""How time and memory grow with the work, and what eight ranks in three dimensions cost.

The rows named after layouts take a small Llama to ten times the micro-batches, the layers, the sequence
length and the steps. The row `hybrid` trains workload W on 4 stages, 2 chunks and sharding degree 2.
On a CPU, malloc hands each tensor back as it is freed, which makes memory exact and steps slower.
"""

import os
from dataclasses import replace
from statistics import median

import torch

from benchmarks.layouts import LAYOUTS, UPSTREAM_TRAINER, ours
from benchmarks.meter import Step
from benchmarks.report import Report, build_parser, mebibytes
from benchmarks.run import Contender, Run
from benchmarks.workload import W, Workload

FACTOR = 10
NUM_STEPS = 3  # after the warm-up step
GROWING_ROWS = ["data", "stage3", "sequence", "1f1b"]
GROWING_FIELDS = {"micro-batches": "num_micro_batches", "layers": "num_layers", "length": "sequence_length"}
SMALL = Workload(
    hidden_size=256,
    intermediate_size=704,
    num_layers=2,
    vocab_size=1024,
    sequence_length=64,
    num_micro_batches=4,
)

GROWTH_COLUMNS = ["layout", "ten times the", "work", "time", "peak MiB", "MiB between steps"]
HYBRID_COLUMNS = [
    "layout",
    "last loss",
    "largest difference",
    "peak MiB",
    "MiB sent a step",
    "seconds a step",
]


def _train(contender: Contender, workload: Workload, num_steps: int) -> Run:
    with Run(contender, workload, 1 + num_steps, "exact") as run:
        run.advance(1 + num_steps)
    return run


def _peak(steps: list[Step]) -> str:
    return mebibytes(max(step.peak_bytes for step in steps))


def _seconds(steps: list[Step]) -> float:
    return median(step.seconds for step in steps)


def measure_growth(row: str, workload: Workload, report: Report) -> None:
    contender = LAYOUTS[row].ours[0]
    long_run = _train(contender, workload, FACTOR * NUM_STEPS).steps[1:]
    base = long_run[:NUM_STEPS]

    def add_row(grown: str, work: float, time: float, steps: list[Step]) -> None:
        resting = " to ".join(f"{run[-1].resting_bytes / 2**20:.1f}" for run in (base, steps))
        cells = [contender.name, grown, f"{work:.1f}x", f"{time:.1f}x", f"{_peak(base)} to {_peak(steps)}"]
        report.add_row([*cells, resting], row=row, grown=grown, work=work, time=time, base=base, steps=steps)

    for grown, field in GROWING_FIELDS.items():
        larger = replace(workload, **{field: FACTOR * getattr(workload, field)})
        steps = _train(contender, larger, NUM_STEPS).steps[1:]
        add_row(grown, larger.flops_per_step / workload.flops_per_step, _seconds(steps) / _seconds(base), steps)
    total_time = sum(step.seconds for step in long_run) / sum(step.seconds for step in base)
    add_row("steps", FACTOR, total_time, long_run)


def measure_hybrid(workload: Workload, report: Report) -> None:
    def add_row(run: Run) -> None:
        steps = run.steps[1:]
        pairs = zip(run.steps, reference.steps, strict=True)
        difference = max(abs(step.loss - expected.loss) for step, expected in pairs)
        sent = "not counted" if torch.cuda.is_available() else mebibytes(steps[-1].sent_bytes)
        cells = [f"{steps[-1].loss:.6f}", f"{difference:.1e}", _peak(steps), sent, f"{_seconds(steps):.2f}"]
        report.add_row([run.name, *cells], row="hybrid", name=run.name, steps=run.steps)

    reference = _train(UPSTREAM_TRAINER, workload, num_steps=2)
    add_row(reference)
    for stage in (1, 2, 3):
        layout = {"pipeline_parallel_degree": 4, "virtual_pp_degree": 2, "sharding": f"stage{stage}"}
        with report.surviving_failure("hybrid"):
            run = _train(ours(f"stage {stage}", num_ranks=8, **layout), workload, num_steps=2)
            run.check_agrees_with(reference)
            add_row(run)


def main() -> None:
    options = build_parser(__doc__, [*GROWING_ROWS, "hybrid"]).parse_args()
    report = Report(options)
    if rows := [row for row in options.only if row != "hybrid"]:
        report.start_table("Growth on two ranks. Work is counted in floating-point operations.", GROWTH_COLUMNS)
        for row in rows:
            with report.surviving_failure(row):
                measure_growth(row, SMALL.shrunk() if options.tiny else SMALL, report)
    if "hybrid" in options.only:
        caption = "4 stages, 2 chunks and sharding degree 2 against one process; each figure's worst rank."
        if not torch.cuda.is_available() and (num_cores := len(os.sched_getaffinity(0))) < 8:
            caption += f" The 8 ranks share {num_cores} cores, so time shows their total work and no bubble."
        report.start_table(caption, HYBRID_COLUMNS)
        with report.surviving_failure("hybrid"):
            measure_hybrid(W.shrunk() if options.tiny else W, report)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
