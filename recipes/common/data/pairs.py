"""Tokenised preference pairs for TRL's DPO, read by the same code as other rows."""

import datasets
import torch
from transformers import TrainingArguments
from trl.trainer.dpo_trainer import DataCollatorForPreference

from recipes.common.data import Data
from recipes.common.data.first_row import print_first_row
from recipes.common.data.sources import Source, find_sources
from recipes.common.mistakes import Mistake
from recipes.common.models import load_config
from recipes.common.settings import Settings
from recipes.common.tally import Tally
from recipes.common.tokens import RowTokenizer
from recipes.common.tokens.loading import load_tokenizer
from recipes.common.tokens.pairs import tokenised_pairs


def load_pairs(settings: Settings, args: TrainingArguments) -> Data:
    """Each rank holds them all in memory."""
    if not args.should_save:
        datasets.disable_progress_bars()
    load_config(settings)
    tokenizer = load_tokenizer(settings.model_name_or_path, settings.chat_template, settings.trust_remote_code)

    def read(title: str, source: Source) -> datasets.Dataset | None:
        tally = Tally()
        pairs = list(tokenised_pairs(source.rows(tally), tokenizer, settings.max_length, tally))
        if args.should_save:
            print(f"{title}: {tally.num_rows:,} rows of {source.name}", *tally.lines(), sep="\n  ")
        return datasets.Dataset.from_list(pairs) if pairs else None

    train_source, held_out_source = find_sources(settings, as_pairs=True)
    if (train := read("Training", train_source)) is None:
        raise Mistake(f"{train_source.name} has no pairs to train on.")
    held_out = read("Held out", held_out_source) if held_out_source else None
    if args.should_save:
        print_first_row(train_source, RowTokenizer(tokenizer, settings.max_length))
    return Data(tokenizer, train, held_out, is_packed=False, collate=collate_pairs)


def collate_pairs(pairs: list[dict]) -> dict[str, torch.Tensor]:
    """TRL's batch, with our masks: its own would score all that follows the prompt, a tool's results included."""
    batch = DataCollatorForPreference(pad_token_id=0)(pairs)  # no real token looks at the padding
    masks = [torch.tensor(pair[name]) for name in ("chosen_mask", "rejected_mask") for pair in pairs]
    return batch | {"completion_mask": torch.nn.utils.rnn.pad_sequence(masks, batch_first=True)}
