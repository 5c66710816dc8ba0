"""One long row under context parallelism: a step's time, and a rank's peak of activations, beside one process."""

from dataclasses import replace

from benchmarks.layouts import UPSTREAM_TRAINER, Layout, ours
from benchmarks.race import Race, add_options
from benchmarks.report import Report, build_parser, mebibytes
from benchmarks.run import Run
from benchmarks.workload import Workload

ONE_ROW = Workload("llama", 256, 704, 4, 8, 4, 4096, sequence_length=8192, micro_batch_size=1, num_micro_batches=1)
CASES = [(8192, 1), (8192, 2), (8192, 4), (1024, 2), (10240, 2)]  # a row's length, and the degree


def activation_bytes(workload: Workload, degree: int) -> int:
    """The second step's peak, less the weights, their gradients and the optimizer's state."""
    contender = ours(f"context {degree}", degree, context_parallel_degree=degree)
    with Run(contender, workload, 2, "exact") as run:
        step = run.advance(2)[-1]
    buckets = 4 * workload.count_parameters() * (degree > 1)  # several ranks allocate their gradients before the peak
    return step.peak_bytes - step.resting_bytes - buckets


def main() -> None:
    parser = build_parser(__doc__, ["speed", "memory"])
    add_options(parser)
    options = parser.parse_args()
    report = Report(options)
    if "speed" in options.only:
        columns = ["ours", "peer", "tokens/s", "peer's tokens/s", "ratio (min-max)", "peak MiB", "peer's peak MiB"]
        report.start_table(f"A row of {ONE_ROW.sequence_length:,} tokens; medians of {options.repeats} turns.", columns)
        layout = Layout([ours("context 2", context_parallel_degree=2)], [UPSTREAM_TRAINER], ONE_ROW)
        with report.surviving_failure("speed"):
            race = Race("speed", layout, options, report)
            race.run()
            race.add_row([run.name for run in race.speeds])
    if "memory" in options.only:
        report.start_table(
            "Activations on the fullest rank.", ["tokens", "degree", "MiB", "KiB a token, times the degree"]
        )
        for length, degree in CASES:
            workload = (
                replace(ONE_ROW.shrunk(), sequence_length=length // 32)
                if options.tiny
                else replace(ONE_ROW, sequence_length=length)
            )
            with report.surviving_failure("memory"):
                size = activation_bytes(workload, degree)
                cells = [f"{length:,}", str(degree), mebibytes(size), f"{size * degree / length / 1024:.0f}"]
                report.add_row(cells, length=length, degree=degree, activation_bytes=size)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
