"""A convolutional net on wide images: split by width over 2 ranks, beside the upstream Trainer in one process.

python -m benchmarks.conv                  speed and activation memory
python -m benchmarks.conv --only logits    the pretrained ResNet-50, split and whole (downloads it)
"""

import functools
import os
import statistics
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageClassification

from benchmarks import device
from benchmarks.meter import Meter
from benchmarks.ranks import BenchmarkError, Ranks
from benchmarks.report import Report, build_parser, mebibytes, positive
from benchmarks.trainers import MeterCallback
from trainer_ext import AutoParallelArguments, AutoParallelTrainer

NUM_RANKS, NUM_MICRO_BATCHES = 2, 2  # a micro-batch is one image
MODELS = {"resnet": "ResNet-50", "convnext": "ConvNeXt-T"}  # the default configurations of these families


def build_trainer(model: torch.nn.Module, size: tuple[int, int], num_steps: int) -> transformers.Trainer:
    """Ours under a launcher, and the upstream one in a lone process."""
    is_split, count = "WORLD_SIZE" in os.environ, num_steps * NUM_MICRO_BATCHES
    images = torch.randn(NUM_MICRO_BATCHES, 3, *size, generator=torch.Generator().manual_seed(0))
    rows = [{"pixel_values": images[index % len(images)], "labels": index % 2} for index in range(count)]
    arguments: Any = transformers.TrainingArguments
    if is_split:
        arguments = functools.partial(AutoParallelArguments, tensor_parallel_degree=NUM_RANKS)
    args = arguments(
        os.environ["BENCHMARK_SCRATCH"],
        per_device_train_batch_size=1,
        gradient_accumulation_steps=NUM_MICRO_BATCHES,
        max_steps=num_steps,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    return (AutoParallelTrainer if is_split else transformers.Trainer)(model=model, args=args, train_dataset=rows)


def activation_bytes(trainer: transformers.Trainer) -> int:
    """What the process holds after one forward, beyond what it held before."""
    images = trainer.train_dataset[0]["pixel_values"][None].to(trainer.args.device)
    device.set_allocator("exact")
    device.release_free_memory()
    before = device.current_memory()
    output = trainer.model.train()(images)
    device.release_free_memory()
    held = device.current_memory() - before
    del output
    return held


def train(family: str, size: tuple[int, int], options: Any, parent: Connection) -> None:
    device.set_allocator(options.allocator)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{"depths": [1] * 4, "hidden_sizes": [8] * 4} if options.tiny else {})
    trainer = build_trainer(AutoModelForImageClassification.from_config(config), size, 1 + options.steps)
    trainer.add_callback(MeterCallback(Meter(parent)))
    trainer.train()
    parent.send(activation_bytes(trainer))
    parent.recv()


def predict(size: tuple[int, int], parent: Connection) -> None:
    transformers.logging.disable_progress_bar()
    trainer = build_trainer(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), size, 1)
    parent.send(trainer.predict([{"pixel_values": trainer.train_dataset[0]["pixel_values"]}]).predictions)
    parent.recv()


def measure_training(family: str, size: tuple[int, int], options: Any) -> dict[str, Any]:
    """The two sides take turns step by step, so that both meet the same machine. The first step warms up."""
    task = functools.partial(train, family, size, options)
    with Ranks(1, task) as alone, Ranks(NUM_RANKS, task) as split:
        (first, first_split), *turns = [(alone.ask(), split.ask()) for _ in range(1 + options.steps)]
        held = [max(side.ask()) for side in (alone, split)]
    if abs(first[0].loss - first_split[0].loss) > 1e-3 * first[0].loss:
        raise BenchmarkError(f"The first loss is {first[0].loss} whole and {first_split[0].loss} split.")
    seconds = [[max(step.seconds for step in steps) for steps in side] for side in zip(*turns, strict=True)]
    return {"seconds": seconds, "activation_bytes": held}


def main() -> None:
    parser = build_parser(__doc__, [*MODELS, "logits"])
    parser.set_defaults(only=list(MODELS))
    parser.add_argument("--steps", type=positive, default=5, help="timed steps on each side")
    parser.add_argument("--allocator", choices=["default", "retain"], default="default", help="for both sides")
    options = parser.parse_args()
    report, size = Report(options), (32, 256) if options.tiny else (256, 2048)
    caption = f"Images of {size[0]} x {size[1]}"
    if families := [name for name in options.only if name in MODELS]:
        columns = ["model", "s/step, whole", "split", "speed-up", "activation MiB, whole", "on a rank", "share"]
        report.start_table(f"{caption}, {NUM_MICRO_BATCHES} a step, {options.allocator} allocator.", columns)
    for family in families:
        with report.surviving_failure(family):
            result = measure_training(family, size, options)
            (alone, split), (whole, part) = map(statistics.median, result["seconds"]), result["activation_bytes"]
            speed = f"{alone:.2f}", f"{split:.2f}", f"{alone / split:.2f}"
            memory = mebibytes(whole), mebibytes(part), f"{part / whole:.3f}"
            report.add_row([MODELS[family], *speed, *memory], model=family, **result)
    if "logits" in options.only:
        report.start_table(f"{caption}.", ["model", "largest logit", "largest difference, split from whole"])
        task = functools.partial(predict, size)
        with report.surviving_failure("logits"), Ranks(1, task) as alone, Ranks(NUM_RANKS, task) as split:
            (whole,) = alone.ask()
            largest, error = float(abs(whole).max()), max(float(abs(each - whole).max()) for each in split.ask())
            report.add_row(["microsoft/resnet-50", f"{largest:.1f}", f"{error:.1e}"], difference=error)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
