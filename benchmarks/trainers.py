"""Training through `AutoParallelTrainer` or the upstream `Trainer`: the same code under two pairs of names."""

import os
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.meter import Meter
from benchmarks.workload import LEARNING_RATE, MAX_GRAD_NORM, Workload


class MeterCallback(TrainerCallback):
    """A step runs from one log to the next, so loading data and logging are timed too."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.meter.begin()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            self.meter.end_step(float(logs["loss"]), float(logs["grad_norm"]))


def _train(
    trainer_class: type[Trainer],
    arguments_class: type[TrainingArguments],
    settings: dict[str, Any],
    workload: Workload,
    num_steps: int,
    meter: Meter,
) -> None:
    ranks_per_replica = settings.get("tensor_parallel_degree", 1) * settings.get("pipeline_parallel_degree", 1)
    num_replicas = int(os.environ.get("WORLD_SIZE", 1)) // ranks_per_replica
    arguments = arguments_class(
        os.environ["BENCHMARK_SCRATCH"],
        per_device_train_batch_size=workload.micro_batch_size,
        gradient_accumulation_steps=workload.num_micro_batches // num_replicas,
        max_steps=num_steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_GRAD_NORM,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    tokens = workload.build_tokens(num_steps).view(-1, workload.sequence_length)
    labels = tokens.clone()
    labels[:, 0] = -100  # never predicted, so it must not count in the mean
    dataset = torch.utils.data.StackDataset(input_ids=tokens, labels=labels)
    trainer = trainer_class(
        model=workload.build_model(), args=arguments, train_dataset=dataset, callbacks=[MeterCallback(meter)]
    )
    trainer.train()


def train_ours(workload: Workload, num_steps: int, meter: Meter, **layout: Any) -> None:
    from trainer_ext import AutoParallelArguments, AutoParallelTrainer

    _train(AutoParallelTrainer, AutoParallelArguments, layout, workload, num_steps, meter)


def train_upstream(workload: Workload, num_steps: int, meter: Meter) -> None:
    settings = {
        "use_cpu": not torch.cuda.is_available(),  # or each rank would train a copy of its own
        "optim": "adamw_torch_fused",
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
    }
    _train(Trainer, TrainingArguments, settings, workload, num_steps, meter)
