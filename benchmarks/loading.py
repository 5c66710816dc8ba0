"""Each rank's private memory while a Llama of 1.1 billion parameters is loaded and saved. Linux only.

python -m benchmarks.loading
"""

import argparse
import functools
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.ranks import Ranks
from strategies.parameters.placements import local_part
from trainer_ext import AutoParallelArguments, AutoParallelTrainer, load_lazily
from trainer_ext.checkpoints.export import write_weights

NUM_RANKS = 4
LAYOUTS: dict[str, dict[str, Any]] = {
    "stage 3": {"sharding": "stage3"},
    "tp 4": {"tensor_parallel_degree": NUM_RANKS},
    "pp 4": {"pipeline_parallel_degree": NUM_RANKS},
}
PHASES = ("load", "save checkpoint", "load checkpoint", "save_model")


def generate_model(folder: Path, num_layers: int) -> None:
    """TinyLlama's shape, in bf16 files."""
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=num_layers,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        outline = LlamaForCausalLM(config).bfloat16().state_dict()
    noise = torch.randn(max(like.numel() for like in outline.values())).mul_(0.02).bfloat16()
    config.save_pretrained(folder)
    write_weights(folder, None, outline, lambda name: noise[: outline[name].numel()].view(outline[name].shape), "1GB")


def private_bytes() -> int:
    """Anonymous pages. Those of mapped files are the kernel's cache, which it drops when it needs the room."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_during(work: Callable[[], object]) -> int:
    samples, is_done = [private_bytes()], threading.Event()

    def sample() -> None:
        while not is_done.is_set():
            samples.append(private_bytes())
            time.sleep(0.002)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        is_done.set()
        sampler.join()
    return max(*samples, private_bytes())


def measure(source: Path, layout: dict[str, Any], parent: Connection) -> None:
    out, trainers = os.environ["BENCHMARK_SCRATCH"], []
    args = AutoParallelArguments(out, use_cpu=True, save_only_model=True, gradient_accumulation_steps=4, **layout)
    interpreter = private_bytes()
    steps = (
        lambda: trainers.append(AutoParallelTrainer(model=load_lazily(source, dtype=torch.float32), args=args)),
        lambda: trainers[0]._save_checkpoint(trainers[0].model, None),
        lambda: trainers[0]._load_from_checkpoint(f"{out}/checkpoint-0"),
        lambda: trainers[0].save_model(f"{out}/model"),
    )
    result = {}
    for phase, work in zip(PHASES, steps, strict=True):
        result[phase] = peak_during(work) - interpreter
    placements = trainers[0].accelerator.get_parallel().placements
    share = sum(local_part(p.tensor).nbytes for p in placements if placements.is_held(p))
    largest = 4 * max(p.shape.numel() for p in placements)
    parent.send(result | {"interpreter": interpreter, "share": share, "limit": 1.5 * share + largest})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22, help="22 give 1.1 billion parameters")
    columns = ("share", *PHASES, "limit", "interpreter")
    with tempfile.TemporaryDirectory() as folder:
        generate_model(Path(folder), parser.parse_args().layers)
        print("MiB above the interpreter, on the rank that comes closest to its limit\n")
        print("| layout |", " | ".join(columns), "|\n|" + " --- |" * (len(columns) + 1))
        for name, layout in LAYOUTS.items():
            with Ranks(NUM_RANKS, functools.partial(measure, Path(folder), layout)) as ranks:
                worst = max(ranks.ask(), key=lambda own: max(own[phase] for phase in PHASES) / own["limit"])
            print(f"| {name} |", " | ".join(f"{worst[column] / 2**20:.0f}" for column in columns), "|", flush=True)


if __name__ == "__main__":
    main()
