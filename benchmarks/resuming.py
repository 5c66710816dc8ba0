"""Saving and loading over S3 beside a plain transfer of the same bytes, and resuming a stream early and late.

python -m benchmarks.resuming s3        # starts moto's server on the loopback
python -m benchmarks.resuming s3 8333   # takes a server of yours there, with the tests' bucket and any keys
python -m benchmarks.resuming streams
"""

import functools
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import transformers

from tests.support.object_store import BUCKET, S3Server, use_s3
from trainer_ext import AutoParallelArguments, AutoParallelTrainer, launch

NUM_REPEATS = 5
QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "report_to": "none", "log_level": "error"}


class Clock(transformers.TrainerCallback):
    """Notes when each event last came."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}
        for event in ("on_train_begin", "on_step_begin", "on_step_end", "on_save"):
            setattr(self, event, functools.partial(self._note, event))

    def _note(self, event: str, *_: Any, **__: Any) -> None:
        self.times[event] = time.perf_counter()


def build(width: int, num_layers: int, rows: Any, **settings: Any) -> tuple[AutoParallelTrainer, dict[str, float]]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": num_layers}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_attention_heads=4, **sizes))
    trainer = AutoParallelTrainer(model, AutoParallelArguments(**QUIET, **settings), train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock())
    return trainer, clock.times


def timed(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_to_begin(rows: Any, resumes: bool, settings: dict[str, Any]) -> float:
    trainer, times = build(1024, 2, rows, **settings)
    start = time.perf_counter()
    trainer.train(resumes)
    return times["on_train_begin"] - start


def over_s3(port: int, url: str) -> dict[str, float]:
    """On two ranks. The plain transfer is fsspec's `put` and `get`, and each rank takes its own files there too."""
    use_s3(port)
    client = fsspec.filesystem("s3", use_listings_cache=False)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 32
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"output_dir": folder, "checkpoint_dir": url, "sharding": "stage3", "max_steps": 1, "save_steps": 1}
        trainer, times = build(1024, 2, rows, **settings)
        trainer.train()
        seconds["save"] = times["on_save"] - times["on_step_end"]
        seconds["resume"] = seconds_to_begin(rows, True, settings)
        # Every call of `train` takes this long, most of it for upstream's garbage collection. No store is involved.
        seconds["start"] = seconds_to_begin(rows, False, settings | {"checkpoint_dir": None, "save_strategy": "no"})
        seconds["load"] = seconds["resume"] - seconds["start"]

        sizes = {name: info["size"] for name, info in client.find(url, detail=True).items()}
        own = [name for name in sizes if ("00001" in name) == (os.environ["RANK"] == "1")]
        local = [f"{folder}/{number}" for number in range(len(own))]
        together = trainer.accelerator.wait_for_everyone
        together()
        seconds["download"] = timed(lambda: (client.get(own, local), together()))
        seconds["upload"] = timed(lambda: (client.put(local, [f"{name}.plain" for name in own]), together()))
        client.rm([*own, *(f"{name}.plain" for name in own)])
    if os.environ["RANK"] == "0":
        print(", ".join(f"{name} {each:.2f} s" for name, each in seconds.items()), flush=True)
    return seconds | {"MB": sum(sizes.values()) / 1e6}


def s3(given_port: str | None = None) -> None:
    port = int(given_port or S3Server().port)
    urls = [f"s3://{BUCKET}/{uuid.uuid4().hex}" for _ in range(NUM_REPEATS)]
    runs = launch(lambda: [over_s3(port, url) for url in urls], nproc=2)[0]
    print("| | trainer, s | plain, s | ratio | ratios of the runs |\n" + "| --- " * 5 + "|")
    for ours, plain in (("save", "upload"), ("load", "download"), ("resume", "download")):
        times = [statistics.median(run[key] for run in runs) for key in (ours, plain)]
        ratios = ", ".join(f"{run[ours] / run[plain]:.2f}" for run in runs)
        cells = " | ".join(f"{each:.2f}" for each in (*times, times[0] / times[1]))
        print(f"| {ours} {runs[0]['MB']:.0f} MB | {cells} | {ratios} |")


def resume_seconds(files: list[str], row: int, num_workers: int, folder: str) -> float:
    """From the call of `train` to the first step's batch. The run that saves reads its rows, and computes nothing."""

    def trainer_and_times(**settings: Any) -> tuple[Any, dict[str, float]]:
        rows = datasets.IterableDataset.from_parquet(files)
        settings |= {"max_steps": row // 250 + 1, "save_steps": row // 250, "per_device_train_batch_size": 250}
        settings |= {"dataloader_num_workers": num_workers, "output_dir": folder}
        trainer, times = build(8, 1, rows, **settings)
        trainer.data_collator = lambda batch: transformers.default_data_collator(batch[:1])
        trainer.training_step = lambda *_: trainer.model.lm_head.weight.new_zeros(())  # type: ignore[method-assign]
        return trainer, times

    trainer_and_times()[0].train()
    seconds = []
    for _ in range(NUM_REPEATS):
        trainer, times = trainer_and_times(save_strategy="no")
        start = time.perf_counter()
        trainer.train(f"{folder}/checkpoint-{row // 250}")
        seconds.append(times["on_step_begin"] - start)
    return statistics.median(seconds)


def streams() -> None:
    print("| loader workers | row 1,000, s | row 1,000,000, s | ratio |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{number}.parquet" for number in range(10)]
        for number, file in enumerate(files):
            ids = np.random.default_rng(number).integers(64, size=(110_000, 4)).tolist()
            datasets.Dataset(pa.table({"input_ids": ids})).to_parquet(file, batch_size=10_000)
        for num_workers in (0, 2):
            out = f"{folder}/{num_workers}"
            early, late = (resume_seconds(files, row, num_workers, f"{out}/{row}") for row in (1000, 1_000_000))
            print(f"| {num_workers} | {early:.2f} | {late:.2f} | {late / early:.2f} |", flush=True)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"s3": s3, "streams": streams}
    commands[sys.argv[1]](*sys.argv[2:])
