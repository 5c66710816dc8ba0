"""One step's completions of workload R, by continuous batching on a copy and by the model as it is split."""

import os
import time
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch
from datasets import Dataset

from benchmarks.ranks import Ranks
from benchmarks.report import Report, build_parser, positive
from benchmarks.trainers import word_tokenizer
from benchmarks.workload import R, Workload

LAYOUTS: dict[str, dict[str, Any]] = {
    "stage3": {"sharding": "stage3"},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2},
}


def _serve(workload: Workload, layout: dict[str, Any], has_engine: bool, parent: Connection) -> None:
    """Answers each request with its seconds. Those of generating include the refresh of the copy."""
    from trainer_ext.trl import GRPOConfig, GRPOTrainer

    group_size = workload.micro_batch_size
    num_new_tokens = workload.answer_lengths[1]
    args = GRPOConfig(
        os.environ["BENCHMARK_SCRATCH"],
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        num_generations=group_size,
        max_completion_length=num_new_tokens,
        generation_kwargs={"use_cache": True},  # the workload's model has it off, for training
        use_transformers_continuous_batching=has_engine,
        **layout,
    )
    rows = Dataset.from_list([{"prompt": "w2"}])
    model = workload.build_model()
    trainer = GRPOTrainer(model, lambda **_: [], args, rows, processing_class=word_tokenizer(workload))
    own = workload.build_prompts(1)[args.dataset_rank :: args.world_size]
    prompts = [ids for ids, _ in own for _ in range(group_size)]

    def refresh() -> None:
        with trainer._engine.ready():
            if torch.cuda.is_available():
                torch.cuda.synchronize()

    tasks = {"refresh": refresh, "generate": partial(trainer._generate_single_turn, prompts, None, {}, group_size)}
    model.eval()
    parent.send(None)
    while True:
        task = tasks[parent.recv()]
        start = time.perf_counter()
        task()
        parent.send(time.perf_counter() - start)


def main() -> None:
    parser = build_parser(__doc__, LAYOUTS)
    parser.add_argument("--repeats", type=positive, default=5, help="turns of each side")
    options = parser.parse_args()
    workload = R.shrunk() if options.tiny else R
    report = Report(options)
    columns = ["layout", "on a copy", "of that, the refresh", "as it is split", "speed-up (min-max)"]
    report.start_table(f"Medians of {options.repeats} turns, in seconds.", columns)
    for row in options.only:
        serve = partial(_serve, workload, LAYOUTS[row])
        with (
            report.surviving_failure(row),
            Ranks(2, partial(serve, True)) as engine,
            Ranks(2, partial(serve, False)) as split,
        ):
            engine.ask(), split.ask()
            requests = [(engine, "generate"), (engine, "refresh"), (split, "generate")]
            turns = [[max(side.ask(task)) for side, task in requests] for _ in range(options.repeats)]
            seconds = [median(column) for column in zip(*turns, strict=True)]
            ratios = [as_split / on_copy for on_copy, _, as_split in turns]
            speed_up = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            report.add_row([row, *(f"{each:.2f}" for each in seconds), speed_up], row=row, turns=turns)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
