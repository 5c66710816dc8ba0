"""Train LoRA adapters to prefer chosen answers over rejected ones, with TRL's DPO. Needs the `lora` and `trl` extras.

trainer-ext train dpo --nproc 2 --sharding stage3 --train_file pairs.jsonl
"""

from dataclasses import dataclass
from typing import Any

from recipes.common.mistakes import plain_errors, refuse
from recipes.common.models import load_model
from recipes.common.running import train_and_save
from recipes.common.settings import parse_settings, setting
from recipes.lora import LoraSettings, save_merged
from trainer_ext import AutoParallelArguments, AutoParallelTrainer

try:
    import trl

    from recipes.common.data.pairs import load_pairs
except ModuleNotFoundError:
    raise SystemExit("error: DPO needs TRL. Install it with: pip install trl") from None


@dataclass
class DpoSettings(LoraSettings):
    sample_data: str = setting("pairs", "what to train on when no data is given", choices=["pairs"])
    beta: float = setting(0.1, "the higher, the closer the model stays to its base")
    loss_type: str = setting("sigmoid", "one of TRL's, such as ipo or hinge")
    precompute_ref_log_probs: bool = setting(False, "score all rows with the base first, and not at each step")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = ("streaming", "packing", "text_column")
        problems = {f"DPO takes no {name}. Leave it out.": getattr(self, name) for name in unused}
        refuse(problems | {f"beta={self.beta} must be above 0.": not self.beta > 0})


class Arguments(AutoParallelArguments, trl.DPOConfig):
    pass


class Trainer(AutoParallelTrainer, trl.DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset  # `load_pairs` has tokenised it, and TRL has no setting that says so


def make_arguments(settings: DpoSettings, values: dict[str, Any]) -> Arguments:
    own = {name: getattr(settings, name) for name in ("beta", "max_length", "precompute_ref_log_probs")}
    off = {"bf16": False, "activation_checkpointing": False}  # which TRL would turn on unasked
    merged: dict[str, Any] = {**off, **values, **own, "loss_type": [settings.loss_type]}
    merged["remove_unused_columns"] = False  # the collator reads masks that TRL doesn't know
    return Arguments(**merged)


def main() -> None:
    settings, args = parse_settings(DpoSettings, make_arguments=make_arguments)
    data = load_pairs(settings, args)
    trainer = Trainer(
        model=load_model(settings, args, is_frozen=True, quantization=settings.quantization),
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        data_collator=data.collate,
        processing_class=data.tokenizer,
        peft_config=settings.adapters(),
    )
    train_and_save(trainer, data)
    save_merged(trainer, settings)


if __name__ == "__main__":
    with plain_errors():
        main()
