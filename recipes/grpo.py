"""Train LoRA adapters to get a number right, with TRL's GRPO. Needs the `lora` and `trl` extras.

trainer-ext train grpo --nproc 2 --sharding stage3
trainer-ext train grpo --nproc 8 --train_file problems.jsonl --max_completion_length 512 --engine vllm_sleep

A row has a prompt and its answer. To reward something else, copy this script and change `is_correct`.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from recipes.common.data.prompts import load_prompts
from recipes.common.mistakes import plain_errors, refuse
from recipes.common.models import load_model
from recipes.common.running import train_and_save
from recipes.common.settings import parse_settings, setting
from recipes.lora import LoraSettings, save_merged
from trainer_ext import AutoParallelArguments, AutoParallelTrainer

try:
    import trl
except ModuleNotFoundError:
    raise SystemExit("error: GRPO needs TRL. Install it with: pip install trl") from None

NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")
ENGINES: dict[str, dict[str, Any]] = {
    "continuous_batching": {"use_transformers_continuous_batching": True},
    "vllm_colocate": {"use_vllm": True, "vllm_mode": "colocate"},
    "vllm_sleep": {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True},
    "vllm_server": {"use_vllm": True, "vllm_mode": "server"},
    "model": {},
}


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def is_correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reward: 1 where a completion's last number is the answer's. A chat's completion is a list of messages."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [float(last_number(text) == last_number(right)) for text, right in zip(texts, answer, strict=True)]


@dataclass
class GrpoSettings(LoraSettings):
    sample_data: str = setting("sums", "what to train on when no data is given", choices=["sums"])
    num_generations: int = setting(8, "completions for each prompt, which are compared with each other")
    max_completion_length: int = setting(256, "the most tokens in a completion")
    temperature: float = setting(1.0, "of sampling")
    beta: float = setting(0.0, "the higher, the closer the model stays to its base")
    engine: str = setting("continuous_batching", "what generates; `model` is the model as it is split", choices=ENGINES)
    vllm_server_base_url: str | None = setting(None, "for vllm_server, such as http://localhost:8000")
    vllm_gpu_memory_utilization: float | None = setting(None, "a colocated engine's share of a GPU; by default 0.3")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = ("streaming", "packing", "text_column")
        problems = {f"GRPO takes no {name}. Leave it out.": getattr(self, name) for name in unused}
        refuse(
            problems
            | {
                f"max_completion_length={self.max_completion_length} must be 1 or more, and below max_length.": (
                    not 1 <= self.max_completion_length < self.max_length
                ),
                f"temperature={self.temperature} must be above 0.": not self.temperature > 0,
                f"beta={self.beta} must be 0 or more.": not self.beta >= 0,
                "engine=vllm_server and vllm_server_base_url go together. Set both, or neither.": (
                    (self.engine == "vllm_server") != bool(self.vllm_server_base_url)
                ),
                "vllm_gpu_memory_utilization is for engine=vllm_colocate or vllm_sleep.": (
                    self.vllm_gpu_memory_utilization is not None and ENGINES[self.engine].get("vllm_mode") != "colocate"
                ),
            }
        )


class Arguments(AutoParallelArguments, trl.GRPOConfig):
    pass


class Trainer(AutoParallelTrainer, trl.GRPOTrainer):  # type: ignore[misc]
    pass


def make_arguments(settings: GrpoSettings, values: dict[str, Any]) -> Arguments:
    names = ["num_generations", "max_completion_length", "temperature", "beta"]
    names += ["vllm_server_base_url", "vllm_gpu_memory_utilization"]
    own = {name: value for name in names if (value := getattr(settings, name)) is not None}
    off = {"bf16": False, "activation_checkpointing": False}  # which TRL would turn on unasked
    merged: dict[str, Any] = {**off, **values, **own, **ENGINES[settings.engine]}
    return Arguments(**merged)


def main() -> None:
    settings, args = parse_settings(GrpoSettings, make_arguments=make_arguments)
    max_prompt_length = settings.max_length - settings.max_completion_length
    data = load_prompts(settings, args, max_prompt_length, can_check=lambda answer: last_number(answer) is not None)
    trainer = Trainer(
        model=load_model(settings, args, is_frozen=True, quantization=settings.quantization),
        reward_funcs=is_correct,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=data.tokenizer,
        peft_config=settings.adapters(),
    )
    train_and_save(trainer, data)
    save_merged(trainer, settings)


if __name__ == "__main__":
    with plain_errors():
        main()
