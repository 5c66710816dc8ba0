"""Prompts with their right answers, for a trainer that generates. They are read by the same code as other rows."""

from collections.abc import Callable, Iterator
from typing import Any

import datasets
from transformers import TrainingArguments

from recipes.common.data import Data
from recipes.common.data.sources import Source, find_sources
from recipes.common.mistakes import Mistake
from recipes.common.models import load_config
from recipes.common.rows.columns import Row
from recipes.common.settings import Settings
from recipes.common.tally import Tally
from recipes.common.tokens.loading import load_tokenizer


def load_prompts(
    settings: Settings, args: TrainingArguments, max_prompt_length: int, can_check: Callable[[str], bool]
) -> Data:
    """With the columns "prompt" and "answer". Each rank holds them all in memory."""
    load_config(settings)
    tokenizer = load_tokenizer(settings.model_name_or_path, settings.chat_template, settings.trust_remote_code)

    def usable_rows(source: Source, tally: Tally) -> Iterator[Row]:
        first = None
        for place, row in source.rows(tally):
            prompt, answer = _prompt_and_answer(row, place, bool(tokenizer.chat_template))
            first = first or prompt
            if type(prompt) is not type(first):
                raise Mistake(f"{place}: some prompts are chats and others plain text. Use one kind.")
            if not can_check(answer):
                tally.add("skipped: the reward cannot check its answer", place)
            elif not 0 < _count_tokens(tokenizer, prompt) <= max_prompt_length:
                tally.add(f"skipped: its prompt is empty or over {max_prompt_length:,} tokens", place)
            else:
                yield {"prompt": prompt, "answer": answer}

    def read(title: str, source: Source) -> datasets.Dataset | None:
        tally = Tally()
        rows = list(usable_rows(source, tally))
        if args.should_save:
            print(f"{title}: {tally.num_rows:,} rows of {source.name}", *tally.lines(), sep="\n  ")
        return datasets.Dataset.from_list(rows) if rows else None

    train_source, held_out_source = find_sources(settings)
    if (train := read("Training", train_source)) is None:
        raise Mistake(f"{train_source.name} leaves no prompt to train on. Raise max_length, or check the rows.")
    held_out = read("Held out", held_out_source) if held_out_source else None
    if args.should_save:
        print(f"First row: {train[0]['prompt']!r:.200}, whose answer is {train[0]['answer']!r:.80}")
    return Data(tokenizer, train, held_out, is_packed=False, is_generated=True)


def _prompt_and_answer(row: Row, place: str, has_template: bool) -> tuple[Any, str]:
    if "prompt" in row:
        return row["prompt"], row["completion"]
    if "instruction" in row:
        roles = {"system": "system", "instruction": "user"}
        messages = [{"role": role, "content": row[part]} for part, role in roles.items() if part in row]
        return messages if has_template else "".join(f"{each['content']}\n\n" for each in messages), row["output"]
    if row.keys() != {"messages"} or row["messages"][-1]["role"] != "assistant":
        raise Mistake(
            f"{place}: GRPO needs a prompt and its answer, without tools. Name their columns with --prompt_column and "
            "--completion_column."
        )
    if not has_template:
        raise Mistake(f"{place}: this is a chat, and the model has no chat template. Give one with --chat_template.")
    *messages, answer = ({"role": each["role"], "content": each.get("content") or ""} for each in row["messages"])
    return messages, answer["content"]


def _count_tokens(tokenizer: Any, prompt: Any) -> int:
    if isinstance(prompt, str):
        return len(tokenizer(prompt, verbose=False)["input_ids"])
    return len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)) if prompt else 0
