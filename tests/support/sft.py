"""Ours mixed with trl's. Only ranks import this, since trl is slow to load."""

import datasets
import tokenizers
import transformers
import trl
from parity import VOCABULARY, text_rows, tiny_model
from ranks import DEVICE

from trainer_ext import AutoParallelArguments, AutoParallelTrainer


class Args(AutoParallelArguments, trl.SFTConfig):
    pass


class Mixed(AutoParallelTrainer, trl.SFTTrainer):
    pass


def train(folder, layout, micro_batches):
    """With plain SFTTrainer where `layout` is None. Returns the steps' logs."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0"))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")
    args = (trl.SFTConfig if layout is None else Args)(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=micro_batches,
        optim="sgd",
        learning_rate=0.1,
        bf16=False,
        use_cpu=DEVICE == "cpu",
        logging_steps=1,
        save_strategy="no",
        max_length=12,
        **layout or {},
    )
    assert args.gradient_checkpointing, "SFTConfig's default"
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in text_rows()])
    trainer = (trl.SFTTrainer if layout is None else Mixed)(
        tiny_model(), args, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    return trainer.state.log_history[:2]
