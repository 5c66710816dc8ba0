"""Rows of a prompt, a chosen answer and a rejected one, as TRL takes them."""

from collections.abc import Iterable, Iterator

import datasets
from transformers import TrainingArguments

from recipes.common.data import Data
from recipes.common.data.sources import Source, find_sources
from recipes.common.mistakes import Mistake
from recipes.common.models import load_config, load_tokenizer
from recipes.common.rows.cells import as_text, is_filled
from recipes.common.rows.columns import Columns, Placed, folded
from recipes.common.rows.messages import holds_messages, read_messages
from recipes.common.settings import Settings
from recipes.common.tally import Tally

_ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def load_pairs(settings: Settings, args: TrainingArguments) -> Data:
    """In memory, and not yet tokenised."""
    if not args.should_save:
        datasets.disable_progress_bars()
    load_config(settings)
    tokenizer = load_tokenizer(settings)

    def read(title: str, source: Source) -> datasets.Dataset | None:
        tally = Tally()
        rows = list(source.rows(tally))
        if args.should_save:
            print(f"{title}: {tally.num_rows:,} rows of {source.name}", *tally.lines(), sep="\n  ")
        if rows and isinstance(rows[0][1]["chosen"], list) and not tokenizer.chat_template:
            raise Mistake(f"{rows[0][0]}: this is a chat, and the model has no chat template. Set chat_template.")
        return datasets.Dataset.from_list([row for _, row in rows]) if rows else None

    train_source, held_out = find_sources(settings, _pairs)
    if (train := read("Training", train_source)) is None:
        raise Mistake(f"{train_source.name} has no pairs to train on.")
    return Data(tokenizer, train, read("Held out", held_out) if held_out else None, is_packed=False)


def _pairs(records: Iterable[Placed], columns: Columns, tally: Tally) -> Iterator[Placed]:
    """Without a prompt, TRL takes the start that both answers share."""
    first = None
    for place, record in records:
        cells = {folded(name): value for name, value in record.items()}
        if not cells.keys() >= {"chosen", "rejected"}:
            raise Mistake(f"{place}: DPO needs the columns chosen and rejected, and found {', '.join(record)}.")
        cells = {part: cells[part] for part in _ROLES if part in cells}
        tally.num_rows += 1
        if empty := next((part for part, value in cells.items() if not is_filled(value)), None):
            tally.add(f"skipped: empty {empty}", place)
            continue
        is_chat = any(map(holds_messages, cells.values()))
        row = {part: _cell(value, part, is_chat, place) for part, value in cells.items()}
        first = first or (place, is_chat, list(row))
        if first[1:] != (is_chat, list(row)):
            raise Mistake(
                f"{place}: all rows must be chats or all text, with the same columns, and {first[0]} differs."
            )
        # Some files repeat the prompt at the start of each answer.
        for part in ("chosen", "rejected") if is_chat and "prompt" in row else ():
            if row[part][: len(row["prompt"])] == row["prompt"]:
                row[part] = row[part][len(row["prompt"]) :]
        yield place, row


def _cell(value: object, part: str, is_chat: bool, place: str) -> str | list[dict]:
    if holds_messages(value):
        return read_messages(value, part, place)
    text = as_text(value, part, place)
    return [{"role": _ROLES[part], "content": text}] if is_chat else text
