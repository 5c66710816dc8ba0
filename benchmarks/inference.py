"""Evaluation and generation of workload W on two pipeline stages, beside the upstream `Trainer` in one process."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from benchmarks.ranks import BenchmarkError, Ranks
from benchmarks.report import Report, build_parser, positive
from benchmarks.workload import W, Workload

NUM_BATCHES, PROMPT_LENGTH, FEW, MANY = 24, 16, 20, 200


def _serve(workload: Workload, layout: dict[str, Any] | None, parent: Connection) -> None:
    """Answers each request with its seconds, and a result that both sides must agree on."""
    from trainer_ext import AutoParallelArguments, AutoParallelTrainer

    settings = {"per_device_eval_batch_size": workload.micro_batch_size, "disable_tqdm": True, "report_to": "none"}
    settings |= {"output_dir": os.environ["BENCHMARK_SCRATCH"], "use_cpu": not torch.cuda.is_available()}
    model, cls = workload.build_model().eval(), Trainer if layout is None else AutoParallelTrainer
    arguments: Any = TrainingArguments if layout is None else partial(AutoParallelArguments, **layout)
    trainer = cls(model=model, args=arguments(**settings))
    tokens = workload.build_tokens(NUM_BATCHES // workload.num_micro_batches).view(-1, workload.sequence_length)
    prompt, rows = tokens[:1, :PROMPT_LENGTH].to(trainer.args.device), [{"input_ids": r, "labels": r} for r in tokens]

    def generate(count: int) -> float:
        return float(model.generate(prompt, min_new_tokens=count, max_new_tokens=count, use_cache=True)[0, :32].sum())

    tasks: dict[str, Callable[[], float]] = {
        "evaluate": lambda: trainer.evaluate(rows)["eval_loss"],  # type: ignore[arg-type]
        **{str(count): partial(generate, count) for count in (FEW, MANY)},
    }
    parent.send(generate(FEW))
    while True:
        task, start = tasks[parent.recv()], time.perf_counter()
        result = task()
        parent.send((time.perf_counter() - start, result))


def main() -> None:
    parser = build_parser(__doc__, ["evaluate", "generate"])
    parser.add_argument("--repeats", type=positive, default=21, help="turns of each side")
    options = parser.parse_args()
    workload, report = W.shrunk() if options.tiny else W, Report(options)
    serve = partial(_serve, workload)
    report.start_table(
        f"Medians of {options.repeats} turns, in seconds.", ["task", "pipeline 2", "one process", "speed-up (min-max)"]
    )
    with (
        report.surviving_failure("inference"),
        Ranks(2, partial(serve, {"pipeline_parallel_degree": 2})) as ours,
        Ranks(1, partial(serve, None)) as alone,
    ):
        ours.ask(), alone.ask()

        def measure(request: str, name: str) -> list[float]:
            turns = [[max(side.ask(request)) for side in (ours, alone)] for _ in range(options.repeats)]
            if not all(math.isclose(one[1], other[1], rel_tol=1e-4) for one, other in turns):
                raise BenchmarkError(f"The two sides disagree: {turns}.")
            seconds = [median(turn[side][0] for turn in turns) for side in (0, 1)]
            ratios = [other[0] / one[0] for one, other in turns]
            speed_up = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            cells = [name, *(f"{each:.2f}" for each in seconds), speed_up]
            report.add_row(cells, task=name, seconds=seconds, ratios=ratios)
            return seconds

        if "evaluate" in options.only:
            measure("evaluate", f"evaluate {NUM_BATCHES} batches")
        if "generate" in options.only:
            few, many = (measure(str(count), f"generate {count} tokens") for count in (FEW, MANY))
            growth = [long / short for short, long in zip(few, many, strict=True)]
            report.add_row(["ten times the tokens take", *(f"{each:.1f}x" for each in growth), ""], growth=growth)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
