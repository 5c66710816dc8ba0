"""Train LoRA adapters on a frozen causal language model, on any layout. Needs the `lora` extra.

trainer-ext train llama-lora --nproc 2 --train_file chats.jsonl
torchrun --nproc-per-node 2 lora.py my.yaml --lora_rank 8
"""

from dataclasses import dataclass, field

import torch

from recipes.common.data import load_data
from recipes.common.mistakes import plain_errors, refuse
from recipes.common.running import train_and_save
from recipes.common.settings import Settings, parse_settings, setting
from trainer_ext import AutoParallelTrainer, load_lazily

try:
    import peft
except ModuleNotFoundError:
    raise SystemExit("error: LoRA needs peft. Install it with: pip install peft") from None


@dataclass
class LoraSettings(Settings):
    lora_rank: int = setting(16, "the rank of each adapter")
    lora_alpha: int = setting(32, "adapters are scaled by lora_alpha / lora_rank")
    lora_dropout: float = setting(0.0, "dropout on the adapters' inputs")
    lora_target_modules: list[str] = field(
        default_factory=list, metadata={"help": "the layers to adapt; by default, all linear ones"}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse(
            {
                f"lora_rank={self.lora_rank} must be from 1 to 65,536.": not 1 <= self.lora_rank <= 65_536,
                f"lora_alpha={self.lora_alpha} must be 1 or more.": self.lora_alpha < 1,
                f"lora_dropout={self.lora_dropout} must be at least 0 and below 1.": not 0 <= self.lora_dropout < 1,
            }
        )


def main() -> None:
    settings, args = parse_settings(LoraSettings)
    data = load_data(settings, args)
    model = load_lazily(settings.model_name_or_path, dtype=torch.float32)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_target_modules or "all-linear",
    )
    trainer = AutoParallelTrainer(
        model=peft.get_peft_model(model, adapters),
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        data_collator=data.collate,
        processing_class=data.tokenizer,
    )
    train_and_save(trainer, data)


if __name__ == "__main__":
    with plain_errors():
        main()
