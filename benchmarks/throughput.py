"""Tokens a second on each layout, beside its peer."""

from dataclasses import replace
from statistics import median

import torch

from benchmarks.ceiling import Ceiling
from benchmarks.layouts import LAYOUTS
from benchmarks.race import Race, add_options, print_losers
from benchmarks.report import Report, build_parser
from benchmarks.workload import W

COLUMNS = ["layout", "peer", "tokens/s", "peer's tokens/s", "ratio (min-max)", "of ceiling", "peer's of ceiling"]


def measure(race: Race) -> None:
    with Ceiling(race.layout.ours[0].num_ranks) as products:
        race.run(products.take_turn)
    ceiling = products.flops_per_second / race.workload.flops_per_step * race.workload.tokens_per_step
    shares = (f"{median(speeds) / ceiling:.0%}" for speeds in race.speeds.values())
    race.add_row([run.name for run in race.speeds], *shares, ceiling_tokens_per_second=ceiling)


def main() -> None:
    parser = build_parser(__doc__, LAYOUTS)
    add_options(parser)
    parser.add_argument("--ragged", action="store_true", help="train on ragged W")
    options = parser.parse_args()

    report = Report(options)
    memory = "allocated" if torch.cuda.is_available() else "resident"
    report.start_table(
        f"Medians of {options.repeats} turns of {options.steps} step(s), with the {options.allocator} "
        f"allocator settings. The peak is {memory} memory on the fullest rank.",
        [*COLUMNS, "peak MiB", "peer's peak MiB"],
    )
    races = []
    for row in options.only:
        layout = LAYOUTS[row]
        if options.ragged and layout.workload is not W:
            continue
        layout = replace(layout, workload=layout.workload.ragged()) if options.ragged else layout
        races.append(Race(row, layout, options, report))
        with report.surviving_failure(row):
            measure(races[-1])
    print_losers(races)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
