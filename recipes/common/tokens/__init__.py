"""Rows to token sequences. Text is learned whole; a prompt or a chat is learned on its answers alone."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from recipes.common.mistakes import Mistake
from recipes.common.rows.shapes import Placed, Row
from recipes.common.tally import Tally

IGNORED = -100
Sequence = dict[str, list[int]]

_BATCH_CHARACTERS = 200_000


class _Passage(NamedTuple):
    place: str
    text: str
    answers: list[range] | None  # the characters to learn; None for all
    is_chat: bool = False  # a chat template writes its own special tokens


def tokenised(
    rows: Iterable[Placed], tokenizer: PreTrainedTokenizerBase, max_length: int, tally: Tally
) -> Iterator[Sequence]:
    """Sequences of at most `max_length` tokens, whose first label is ignored as nothing predicts it."""
    passages = (passage for place, row in rows for passage in _passages(place, row, tokenizer))
    for batch in _batches(passages):
        encoded = tokenizer(
            [passage.text for passage in batch],
            add_special_tokens=not batch[0].is_chat,
            return_offsets_mapping=batch[0].answers is not None,
            return_attention_mask=False,
            verbose=False,
        )
        for index, passage in enumerate(batch):
            ids = encoded["input_ids"][index]
            labels = list(ids)
            if passage.answers is not None:
                labels = _answer_labels(ids, encoded["offset_mapping"][index], passage.answers)
            end = tokenizer.eos_token_id
            if not passage.is_chat and end is not None:
                if ids[-1:] != [end]:
                    ids.append(end)
                labels[len(ids) - 1 :] = [end]
            yield from _fitted(passage, ids, labels, max_length, tally)


def _passages(place: str, row: Row, tokenizer: PreTrainedTokenizerBase) -> Iterator[_Passage]:
    if "text" in row:
        yield _Passage(place, row["text"], None)
    elif "prompt" in row:
        text = row["prompt"] + row["completion"]
        yield _Passage(place, text, [range(len(row["prompt"]), len(text))])
    else:
        yield from _chat_passages(place, row, tokenizer)


def _chat_passages(place: str, row: Row, tokenizer: PreTrainedTokenizerBase) -> Iterator[_Passage]:
    """An answer is what the template adds for an assistant's turn, beyond the prompt that asks for it."""
    if not tokenizer.chat_template:
        raise Mistake(
            f"{place}: this is a chat, and {tokenizer.name_or_path} has no chat template. Use a model that "
            "has one (often named Instruct or Chat), or give prompt and completion rows."
        )

    def render(num_messages: int, asking: bool) -> str:
        try:
            messages = row["messages"][:num_messages]
            return str(
                tokenizer.apply_chat_template(
                    messages, tools=row.get("tools"), tokenize=False, add_generation_prompt=asking
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Mistake(f"{place}: the model's chat template refuses this chat: {error}") from None

    text = ""
    answers: list[range] = []
    for turn, message in enumerate(row["messages"]):
        if turn == 0 or message["role"] != "assistant":
            continue
        asked, answered = render(turn, asking=True), render(turn + 1, asking=False)
        if not answered.startswith(text):
            # The template rewrote the past, as those do that drop old reasoning. Learn both versions.
            yield _Passage(place, text, answers, is_chat=True)
            answers = []
        text = answered.rstrip()
        shared = os.path.commonprefix([asked, answered])  # noqa: RUF071 (text, not paths)
        answers.append(range(len(shared), len(text)))
    yield _Passage(place, text, answers, is_chat=True)


def _batches(passages: Iterable[_Passage]) -> Iterator[list[_Passage]]:
    """Runs of one kind of passage, large enough for the tokenizer's threads."""
    for _, run in itertools.groupby(passages, lambda passage: (passage.is_chat, passage.answers is None)):
        batch, size = [], 0
        for passage in run:
            batch.append(passage)
            size += len(passage.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _answer_labels(ids: list[int], offsets: list[tuple[int, int]], answers: list[range]) -> list[int]:
    return [
        token if any(end > answer.start and start < answer.stop for answer in answers) else IGNORED
        for token, (start, end) in zip(ids, offsets, strict=True)
    ]


def _fitted(passage: _Passage, ids: list[int], labels: list[int], max_length: int, tally: Tally) -> Iterator[Sequence]:
    if passage.answers is None:
        # Neighbours share one token, so that every token is predicted exactly once.
        starts = range(0, len(ids) - 1, max_length - 1)
        if len(starts) > 1:
            tally.add(f"split into sequences of {max_length} tokens", passage.place)
    elif all(label == IGNORED for label in labels[1:max_length]):
        tally.add(f"skipped: no answer within {max_length} tokens", passage.place)
        return
    else:
        starts = range(1)
        if len(ids) > max_length:
            tally.add(f"truncated to {max_length} tokens", passage.place)
    for start in starts:
        stop = start + max_length
        yield {"input_ids": ids[start:stop], "labels": [IGNORED, *labels[start + 1 : stop]]}
