"""Train LoRA adapters on a frozen causal language model, on any layout. Needs the `lora` extra.

trainer-ext train llama-lora --nproc 2 --train_file chats.jsonl
torchrun --nproc-per-node 2 lora.py my.yaml --lora_rank 8
"""

from dataclasses import dataclass, field
from pathlib import Path

from transformers import AutoModelForCausalLM, GenerationConfig, Trainer

from recipes.common.data import load_data
from recipes.common.mistakes import plain_errors, refuse
from recipes.common.models import load_model
from recipes.common.running import train_and_save
from recipes.common.settings import Settings, parse_settings, setting
from trainer_ext import AutoParallelTrainer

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
    lora_target_parameters: list[str] = field(
        default_factory=list, metadata={"help": "stacked weights to adapt too, such as experts.gate_up_proj"}
    )
    quantization: str | None = setting(
        None, "of the frozen weights; needs bitsandbytes", choices=["nf4", "fp4", "int8"]
    )
    merge_adapter: bool = setting(False, "also save the base model with the adapter merged in, under merged/")

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse(
            {
                f"lora_rank={self.lora_rank} must be from 1 to 65,536.": not 1 <= self.lora_rank <= 65_536,
                f"lora_alpha={self.lora_alpha} must be 1 or more.": self.lora_alpha < 1,
                f"lora_dropout={self.lora_dropout} must be at least 0 and below 1.": not 0 <= self.lora_dropout < 1,
            }
        )

    def adapters(self) -> peft.LoraConfig:
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=self.lora_target_modules or "all-linear",
            target_parameters=self.lora_target_parameters or None,
        )


def save_merged(trainer: Trainer, settings: LoraSettings) -> None:
    """One rank loads the whole base into host memory, unquantized, and adds the adapter that was saved."""
    if not (settings.merge_adapter and trainer.is_world_process_zero()):
        return
    base = AutoModelForCausalLM.from_pretrained(
        settings.model_name_or_path, dtype=settings.dtype or "auto", trust_remote_code=settings.trust_remote_code
    )
    folder = Path(str(trainer.args.output_dir))
    merged = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload(safe_merge=True)
    merged.generation_config = GenerationConfig.from_pretrained(folder)  # with the chat template's stop tokens
    for each in filter(None, (merged, trainer.processing_class)):
        each.save_pretrained(folder / "merged")
    print(f"  {'merged model':<15}{folder / 'merged'}")


def main() -> None:
    settings, args = parse_settings(LoraSettings)
    data = load_data(settings, args)
    model = load_model(settings, args, is_frozen=True, quantization=settings.quantization)
    trainer = AutoParallelTrainer(
        model=peft.get_peft_model(model, settings.adapters()),
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        data_collator=data.collate,
        processing_class=data.tokenizer,
    )
    train_and_save(trainer, data)
    save_merged(trainer, settings)


if __name__ == "__main__":
    with plain_errors():
        main()
