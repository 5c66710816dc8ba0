"""Training through `AutoParallelTrainer`, the upstream `Trainer` or TRL's: the same code under other names."""

import importlib
import os
from functools import partial
from math import prod
from typing import Any

import tokenizers
import torch
from datasets import Dataset
from transformers import TokenizersBackend, Trainer, TrainerCallback, TrainingArguments

from benchmarks.meter import Meter
from benchmarks.workload import END, LEARNING_RATE, MAX_GRAD_NORM, PADDING, Prompt, Workload

_PREFERENCE_LEARNING_RATE = 1e-6  # TRL's default. DPO's loss magnifies the rounding of larger updates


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


def _collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Padded to the longest row, and no further."""
    batch = torch.utils.data.default_collate(rows)
    width = batch["attention_mask"].sum(1).max()
    return {name: column[:, :width].contiguous() for name, column in batch.items()}


def _common_settings(workload: Workload, num_steps: int, layout: dict[str, Any]) -> dict[str, Any]:
    ranks_per_replica = prod(layout.get(f"{axis}_parallel_degree", 1) for axis in ("context", "tensor", "pipeline"))
    num_replicas = int(os.environ.get("WORLD_SIZE", 1)) // ranks_per_replica
    return {
        "output_dir": os.environ["BENCHMARK_SCRATCH"],
        "per_device_train_batch_size": workload.micro_batch_size,
        "gradient_accumulation_steps": workload.num_micro_batches // num_replicas,
        "max_steps": num_steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_GRAD_NORM,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": workload.bf16,
    } | layout


def _train(
    trainer_class: type[Trainer],
    arguments_class: type[TrainingArguments],
    settings: dict[str, Any],
    workload: Workload,
    num_steps: int,
    meter: Meter,
    **extras: Any,
) -> None:
    arguments = arguments_class(**_common_settings(workload, num_steps, settings), remove_unused_columns=False)
    tokens = workload.build_tokens(num_steps).view(-1, workload.sequence_length)
    columns = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens != PADDING).long(), "labels": tokens.clone()}
    columns["labels"][:, 0] = -100  # never predicted, so it must not count in the mean
    trainer = trainer_class(
        model=workload.build_model(),
        args=arguments,
        train_dataset=Dataset.from_dict({name: each.numpy() for name, each in columns.items()}).with_format("torch"),
        data_collator=_collate,
        callbacks=[MeterCallback(meter)],
        **extras,
    )
    trainer.train()


def train_ours(workload: Workload, num_steps: int, meter: Meter, **layout: Any) -> None:
    from trainer_ext import AutoParallelArguments, AutoParallelTrainer

    _train(AutoParallelTrainer, AutoParallelArguments, layout, workload, num_steps, meter)


def _upstream_settings() -> dict[str, Any]:
    return {
        "use_cpu": not torch.cuda.is_available(),  # or each rank would train a copy of its own
        "optim": "adamw_torch_fused",
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
    }


def train_upstream(workload: Workload, num_steps: int, meter: Meter, **settings: Any) -> None:
    _train(Trainer, TrainingArguments, _upstream_settings() | settings, workload, num_steps, meter)


def train_trl(workload: Workload, num_steps: int, meter: Meter) -> None:
    """On the same batches, and without the recomputation that it turns on by default."""
    from trl import SFTConfig, SFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = TokenizersBackend(tokenizer_object=words, pad_token="end", eos_token="end")
    settings = {"activation_checkpointing": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    _train(
        SFTTrainer, SFTConfig, _upstream_settings() | settings, workload, num_steps, meter, processing_class=tokenizer
    )


def train_on_prompts(workload: Workload, num_steps: int, meter: Meter, is_ours: bool, **settings: Any) -> None:
    """DPO with its reference model, or GRPO on fixed completions, which times its training alone."""
    library = importlib.import_module("trainer_ext.trl" if is_ours else "trl")
    settings = _common_settings(workload, num_steps, settings if is_ours else _upstream_settings() | settings)
    settings |= {"activation_checkpointing": False, "learning_rate": _PREFERENCE_LEARNING_RATE}
    prompts = workload.build_prompts(num_steps)
    if workload.method == "dpo":
        texts = [map(_as_text, (ids, *answers)) for ids, answers in prompts]
        rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts]
        build = partial(library.DPOTrainer, ref_model=workload.build_model())
        arguments = library.DPOConfig(**settings, max_length=None)
    else:
        rows = [{"prompt": _as_text(ids)} for ids, _ in prompts]
        roll_out = partial(_fixed_completions, {_as_text(each.ids): each for each in prompts})
        build = partial(library.GRPOTrainer, reward_funcs=_reward, rollout_func=roll_out)
        sizes = {"num_generations": workload.micro_batch_size, "max_completion_length": workload.answer_lengths[1]}
        arguments = library.GRPOConfig(**settings, **sizes, shuffle_dataset=False)
    trainer = build(
        workload.build_model(),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=word_tokenizer(workload),
        callbacks=[MeterCallback(meter)],
    )
    trainer.train()


def word_tokenizer(workload: Workload) -> TokenizersBackend:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(workload.vocab_size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token=f"w{END}", split_special_tokens=True)


def _as_text(ids: list[int]) -> str:
    return "".join(f" w{each}" for each in ids)


def _fixed_completions(by_text: dict[str, Prompt], texts: list[str], trainer: Any) -> dict[str, Any]:
    """A replica has whole groups."""
    prompts = [by_text[text] for text in texts]
    completions = [answers[place % len(answers)] for place, (_, answers) in enumerate(prompts)]
    return {"prompt_ids": [ids for ids, _ in prompts], "completion_ids": completions, "logprobs": None}


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / len(ids) for ids in completion_ids]
