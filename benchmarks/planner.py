"""The planner's predictions beside measurements, for two model shapes on two ranks.

memory     predicted and measured peak on the fullest rank, from the gauges of benchmarks.memory
loopback   the layout that the planner chooses after calibrating, beside the fastest measured
limited    the same over a rate-limited link
published  predictions for published runs on GPUs, which measures nothing
"""

import contextlib
import os
import statistics
import sys
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import device, link
from benchmarks.census import live_tensor_bytes
from benchmarks.meter import Meter
from benchmarks.published import compare_with_published
from benchmarks.ranks import BenchmarkError, Ranks
from benchmarks.report import Report, build_parser, mebibytes, positive
from benchmarks.run import Contender, Run
from benchmarks.trainers import train_ours
from benchmarks.workload import Workload
from strategies.costs import Device
from trainer_ext.config.options import ParallelOptions
from trainer_ext.planner.calibration import calibrate
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import DEVICES
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.report import in_words
from trainer_ext.planner.search import Search
from trainer_ext.planner.usage import Setting

SHAPES = {
    # Weights outweigh activations in the first, and activations weights in the second, whose head is tied.
    "Llama": Workload("llama", 384, 1024, 6, 6, 2, 4096, sequence_length=64, micro_batch_size=1, num_micro_batches=8),
    "GPT-2": Workload("gpt2", 192, 768, 6, 6, 6, 2048, sequence_length=256, micro_batch_size=2, num_micro_batches=4),
}
TENSOR, PIPELINE = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
CHUNKED, CHECKPOINTED = PIPELINE | {"virtual_pp_degree": 2}, {"activation_checkpointing": True}
LAYOUTS: list[dict[str, Any]] = [
    {},
    *({"sharding": f"stage{stage}"} for stage in (1, 2, 3)),
    TENSOR,
    TENSOR | {"sequence_parallel": True},
    *(PIPELINE | {"pipeline_schedule_mode": name} for name in ("1F1B", "GPipe", "ZBH1")),
    *(CHUNKED | {"pipeline_schedule_mode": name} for name in ("VPP", "ZBVPP", "ZBV")),
    {"sharding": "stage3"} | CHECKPOINTED,
    PIPELINE | CHECKPOINTED,
]
RATE = 125e6  # bytes a second: 1 Gbit/s, which both directions share


def search_for(workload: Workload, figures: Device) -> Search:
    with torch.device("meta"):
        model = workload.build_model()
    profile = Profile(model, Setting(workload.sequence_length, figures.is_gpu))
    if profile.limits:
        raise BenchmarkError(f"The planner cannot price every layout: {profile.limits}")
    given = {"per_device_train_batch_size": workload.micro_batch_size}
    return Search(profile, figures, 2, workload.micro_batch_size * workload.num_micro_batches, given)


def as_choice(settings: dict[str, Any], workload: Workload) -> Choice:
    options = ParallelOptions(**{name: value for name, value in settings.items() if name not in CHECKPOINTED})
    layout = options.resolve(2)
    count = workload.num_micro_batches // layout.num_replicas
    return Choice.of(options, layout, workload.micro_batch_size, count, settings.get("activation_checkpointing", False))


def contender(choice: Choice, train: Any = train_ours) -> Contender:
    batch = ("per_device_train_batch_size", "gradient_accumulation_steps")  # the workload's
    return Contender(in_words(choice), partial(train, **{k: v for k, v in choice.arguments.items() if k not in batch}))


def train_counting_tensors(workload: Workload, num_steps: int, meter: Meter, **settings: Any) -> None:
    """A process also holds Python's objects and the libraries' buffers. What it holds of those after a step is left
    out of the next step's peak."""
    end_step = meter.end_step

    def end_step_and_rebase(loss: float, grad_norm: float) -> None:
        end_step(loss, grad_norm)
        meter.rebase(live_tensor_bytes())

    meter.end_step = end_step_and_rebase  # type: ignore[method-assign]
    train_ours(workload, num_steps, meter, **settings)


def measure_memory(shapes: dict[str, Workload], report: Report) -> None:
    columns = ["model", "layout", "predicted", "measured", "error"]
    report.start_table("Peak MiB on the fullest rank, in the second step.", columns)
    for name, workload in shapes.items():
        search = search_for(workload, DEVICES["h100" if torch.cuda.is_available() else "cpu"])
        for choice in (as_choice(settings, workload) for settings in LAYOUTS):
            memory = search.estimate(choice).memory
            with (
                report.surviving_failure("memory"),
                Run(contender(choice, train_counting_tensors), workload, 2, "exact") as run,
            ):
                measured = run.advance(2)[-1].peak_bytes
                cells = [
                    name,
                    run.name,
                    mebibytes(memory.total),
                    mebibytes(measured),
                    f"{memory.total / measured - 1:+.0%}",
                ]
                report.add_row(
                    cells, row="memory", model=name, name=run.name, predicted=memory._asdict(), measured=measured
                )


def _calibrate(parent: Connection) -> None:
    device.set_allocator("retain")
    dist.init_process_group(device.backend())
    parent.send(calibrate(device.local_device()))
    parent.recv()


def measure_choice(row: str, shapes: dict[str, Workload], num_rounds: int, report: Report) -> None:
    """The planner chooses from all layouts before any is timed. They then take turns, a step each."""
    with Ranks(2, _calibrate) as ranks:
        figures = ranks.ask()[0]
    caption = (
        f"Milliseconds a step, {row}: the median of {num_rounds}. Calibrated at {figures.flops / 1e9:.0f} GFLOP/s and "
        f"{figures.inside.bytes_per_second / 1e6:.0f} MB/s each way."
    )
    report.start_table(caption, ["model", "layout", "predicted", "measured", "over the fastest", ""])
    for name, workload in shapes.items():
        search = search_for(workload, figures)
        chosen = search.best(1)[0].choice
        choices = [as_choice(settings, workload) for settings in LAYOUTS if not CHECKPOINTED.keys() & settings]
        choices = list(dict.fromkeys([*choices, chosen]))
        with contextlib.ExitStack() as stack:
            runs = [stack.enter_context(Run(contender(each), workload, num_rounds + 1, "retain")) for each in choices]
            for _ in range(num_rounds + 1):
                for run in runs:
                    run.advance(1)
        seconds = [statistics.median(step.seconds for step in run.steps[1:]) for run in runs]
        for choice, run, measured in zip(choices, runs, seconds, strict=True):
            run.check_agrees_with(runs[0])
            predicted, is_chosen = search.estimate(choice).timing.seconds, choice == chosen
            times = [f"{1e3 * predicted:.0f}", f"{1e3 * measured:.0f}", f"{measured / min(seconds) - 1:.0%}"]
            report.add_row(
                [name, run.name, *times, "chosen" * is_chosen],
                **{"row": row, "model": name, "name": run.name, "device": figures, "is_chosen": is_chosen},
                **{"predicted": predicted, "measured": [step.seconds for step in run.steps[1:]]},
            )


def main() -> None:
    parser = build_parser(__doc__, ["memory", "loopback", "limited", "published"])
    parser.add_argument("--rounds", type=positive, default=5, help="timed steps of each layout (default: 5)")
    options = parser.parse_args()
    if "limited" in options.only:
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # without a network, each rank would warn of its host name
        try:
            link.enter_own_namespace()
        except link.NoNamespace as error:
            sys.exit(f"The row `limited` cannot run: {error}. Choose the others with --only.")
    shapes = {name: each.shrunk() if options.tiny else each for name, each in SHAPES.items()}
    report = Report(options)
    for row in options.only:
        with report.surviving_failure(row), link.rate_limited(RATE) if row == "limited" else contextlib.nullcontext():
            if row == "memory":
                measure_memory(shapes, report)
            elif row == "published":
                compare_with_published(report)
            else:
                measure_choice(row, shapes, options.rounds, report)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
