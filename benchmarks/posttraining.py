"""DPO and GRPO beside TRL's own trainers, and LoRA with dropout beside the upstream Trainer."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.layouts import UPSTREAM_TRAINER, Layout, ours
from benchmarks.race import Race, add_options
from benchmarks.report import Report, build_parser
from benchmarks.run import Contender
from benchmarks.trainers import train_on_prompts
from benchmarks.workload import P, R, W, Workload

_OUR_LAYOUTS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "single": ("one process", 1, {}),
    "data": ("data parallel", 2, {}),
    "stage3": ("stage 3", 2, {"sharding": "stage3"}),
    "tensor": ("tensor 2", 2, {"tensor_parallel_degree": 2}),
    "pipeline": ("pipeline 2", 2, {"pipeline_parallel_degree": 2}),
}


def _beside_trl(label: str, workload: Workload, name: str, num_ranks: int, layout: dict[str, Any]) -> Layout:
    our_side = Contender(f"{label}, {name}", partial(train_on_prompts, is_ours=True, **layout), num_ranks)
    peer = Contender("TRL" if num_ranks == 1 else "TRL with DDP", partial(train_on_prompts, is_ours=False), num_ranks)
    return Layout([our_side], [peer], workload)


ROWS = {
    f"{label}-{row}": _beside_trl(label, workload, *layout)
    for label, workload in (("P", P), ("R", R))
    for row, layout in _OUR_LAYOUTS.items()
}
ROWS["lora-dropout"] = Layout(
    [ours("ragged W, LoRA with dropout 0.05", num_ranks=1)],
    [UPSTREAM_TRAINER],
    replace(W.ragged(), lora_rank=16, lora_dropout=0.05),
)


def main() -> None:
    parser = build_parser(__doc__, ROWS)
    add_options(parser)
    options = parser.parse_args()

    report = Report(options)
    columns = ["ours", "peer", "tokens/s", "peer's tokens/s", "ratio (min-max)", "peak MiB", "peer's peak MiB"]
    report.start_table(f"Medians of {options.repeats} turns of {options.steps} step(s).", columns)
    for row in options.only:
        with report.surviving_failure(row):
            race = Race(row, ROWS[row], options, report)
            race.run()
            race.add_row([run.name for run in race.speeds])
    report.exit_if_failed()


if __name__ == "__main__":
    main()
