"""Rows to token sequences. Text is learned whole; a prompt or a chat is learned on its answers alone."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import Placed
from recipes.common.rows.shapes import IGNORED
from recipes.common.tally import Tally
from recipes.common.tokens import pieces
from recipes.common.tokens.passages import Passage, passages

Sequence = dict[str, list[int]]

_BATCH_CHARACTERS = 200_000

# A row's place, its tokens, and their labels. Without labels, every token is learned.
_Tokens = tuple[str, list[int], list[int] | None]


def tokenised(
    rows: Iterable[Placed], tokenizer: PreTrainedTokenizerBase, max_length: int, tally: Tally
) -> Iterator[Sequence]:
    """Sequences of at most `max_length` tokens, whose first label is ignored as nothing predicts it."""
    for are_tokens, run in itertools.groupby(rows, lambda placed: "input_ids" in placed[1]):
        if are_tokens:
            found = _checked(run, tokenizer)
        else:
            texts = (passage for place, row in run for passage in passages(place, row, tokenizer, tally))
            found = (each for batch in _batches(texts) for each in _encoded(batch, tokenizer, max_length))
        for place, ids, labels in found:
            yield from _fitted(place, ids, labels, max_length, tally)


def _checked(rows: Iterable[Placed], tokenizer: PreTrainedTokenizerBase) -> Iterator[_Tokens]:
    size = len(tokenizer)
    for place, row in rows:
        tokens = [*row["input_ids"], *(label for label in row.get("labels", ()) if label != IGNORED)]
        if (stranger := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise Mistake(
                f"{place}: {stranger} is not among the {size:,} tokens of {tokenizer.name_or_path}. "
                "Tokenise the rows with this model's tokenizer, or give their text."
            )
        yield place, row["input_ids"], row.get("labels")


def _is_long(passage: Passage) -> bool:
    return len(passage.text) > pieces.PIECE_CHARACTERS


def _batches(texts: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Runs of one kind of passage, large enough for the tokenizer's threads."""
    for _, run in itertools.groupby(texts, lambda each: (each.is_chat, each.answers is None, _is_long(each))):
        batch = []
        size = 0
        for passage in run:
            batch.append(passage)
            size += len(passage.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch


def _encoded(batch: list[Passage], tokenizer: PreTrainedTokenizerBase, max_length: int) -> Iterator[_Tokens]:
    adds_special_tokens = not batch[0].is_chat
    has_answers = batch[0].answers is not None
    is_long = _is_long(batch[0]) and tokenizer.is_fast  # the others give no offsets to join pieces by
    encoded = (
        {}
        if is_long
        else tokenizer(
            [passage.text for passage in batch],
            add_special_tokens=adds_special_tokens,
            return_offsets_mapping=has_answers,
            return_attention_mask=False,
            verbose=False,
        )
    )
    for index, passage in enumerate(batch):
        if not is_long:
            ids = encoded["input_ids"][index]
            spans = encoded["offset_mapping"][index] if has_answers else []
        elif has_answers:  # what lies further on would be truncated
            tokens = pieces.tokens_in_pieces(passage.text, tokenizer, adds_special_tokens)
            start = list(itertools.islice(tokens, max_length + 1))
            ids = [token[0] for token in start]
            spans = [token[1:] for token in start]
        else:
            ids = [token[0] for token in pieces.tokens_in_pieces(passage.text, tokenizer, adds_special_tokens)]
        labels = None if passage.answers is None else _answer_labels(ids, spans, passage.answers)
        if adds_special_tokens and (end := tokenizer.eos_token_id) is not None:
            if ids[-1:] != [end]:
                ids.append(end)
            if labels is not None:
                labels[len(ids) - 1 :] = [end]
        yield passage.place, ids, labels


def _answer_labels(ids: list[int], spans: list[tuple[int, int]], answers: list[range]) -> list[int]:
    stops = [answer.stop for answer in answers]
    return [
        token if (index := bisect.bisect_right(stops, start)) < len(stops) and end > answers[index].start else IGNORED
        for token, (start, end) in zip(ids, spans, strict=True)
    ]


def _fitted(place: str, ids: list[int], labels: list[int] | None, max_length: int, tally: Tally) -> Iterator[Sequence]:
    if labels is None:
        # Neighbours share one token, so that every token is predicted exactly once.
        labels = ids
        starts = range(0, len(ids) - 1, max_length - 1)
        if len(starts) > 1:
            tally.add(f"split into sequences of {max_length} tokens", place)
    elif all(label == IGNORED for label in labels[1:max_length]):
        tally.add(f"skipped: no answer within {max_length} tokens", place)
        return
    else:
        starts = range(1)
        if len(ids) > max_length:
            tally.add(f"truncated to {max_length} tokens", place)
    for start in starts:
        stop = start + max_length
        yield {"input_ids": ids[start:stop], "labels": [IGNORED, *labels[start + 1 : stop]]}
