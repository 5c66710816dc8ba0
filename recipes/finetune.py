"""Fine-tune every weight of a causal language model, on any layout.

trainer-ext train gpt2 --nproc 2 --sharding stage3
torchrun --nproc-per-node 2 finetune.py my.yaml --pipeline_parallel_degree 2
"""

from recipes.common.data import load_data
from recipes.common.mistakes import plain_errors
from recipes.common.models import load_model
from recipes.common.running import train_and_save
from recipes.common.settings import Settings, parse_settings
from trainer_ext import AutoParallelTrainer


def main() -> None:
    settings, args = parse_settings(Settings)
    data = load_data(settings, args)
    trainer = AutoParallelTrainer(
        model=load_model(settings, args),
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
