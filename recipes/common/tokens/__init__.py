"""Rows to token sequences. Text is learned whole; a prompt or a chat is learned on its answers alone."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import PlacedRow, Row
from recipes.common.rows.formats import IGNORED
from recipes.common.tally import Tally
from recipes.common.tokens import long_text
from recipes.common.tokens.templates import ChatTemplate
from recipes.common.tokens.texts import LabelledText, labelled_texts

TokenSequence = dict[str, list[int]]  # input_ids and labels, and position_ids once it is packed

_BATCH_CHARACTERS = 200_000

# A row's place, its tokens, and their labels. Without labels, every token is learned.
_Tokens = tuple[str, list[int], list[int] | None]


def tokenised(
    rows: Iterable[PlacedRow], tokenizer: PreTrainedTokenizerBase, max_length: int, tally: Tally
) -> Iterator[TokenSequence]:
    """Sequences of at most `max_length` tokens, whose first label is ignored as nothing predicts it."""
    return RowTokenizer(tokenizer, max_length).sequences(rows, tally)


class RowTokenizer:
    """Keep one for many calls, since it takes some milliseconds to get to know a chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        self.tokenizer = tokenizer
        self._max_length = max_length
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None

    def sequences(self, rows: Iterable[PlacedRow], tally: Tally) -> Iterator[TokenSequence]:
        for are_tokens, run in itertools.groupby(rows, lambda placed: "input_ids" in placed[1]):
            found = _checked(run, self.tokenizer) if are_tokens else self._encoded_rows(run, tally)  # noqa: B031
            for place, ids, labels in found:
                yield from _fitted(place, ids, labels, self._max_length, tally)

    def pair_sequences(self, place: str, pair: dict[str, Row], tally: Tally) -> dict[str, TokenSequence]:
        """One sequence for each answer, or none at all if either answer lies beyond the length limit."""
        sides = {}
        notes = Tally()  # a pair counts once for each
        for name, row in pair.items():
            sequences = list(self.sequences([(place, row)], notes))
            if len(sequences) > 1:
                raise Mistake(
                    f"{place}: the {name} answer has several turns, and the chat template rewrites the earlier ones, "
                    "so they cannot be scored as one sequence. Move all turns but the last into the prompt, or set "
                    "chat_template to another."
                )
            if sequences:
                sides[name] = sequences[0]
        for note in notes.counts:
            tally.add(note, place)
        return sides if len(sides) == len(pair) else {}

    def titled_sequences(self, place: str, row: Row, tally: Tally) -> Iterator[tuple[str, TokenSequence]]:
        """Those of one row or one pair, for a person to read."""
        if "chosen" in row:
            return ((f"{place}, {name}", each) for name, each in self.pair_sequences(place, row, tally).items())
        return ((place, each) for each in self.sequences([(place, row)], tally))

    def _encoded_rows(self, rows: Iterable[PlacedRow], tally: Tally) -> Iterator[_Tokens]:
        texts = (
            text for place, row in rows for text in labelled_texts(place, row, self.tokenizer, self._template, tally)
        )
        for batch in _batches(texts):
            yield from _encoded(batch, self.tokenizer, self._max_length)


def _checked(rows: Iterable[PlacedRow], tokenizer: PreTrainedTokenizerBase) -> Iterator[_Tokens]:
    size = len(tokenizer)
    for place, row in rows:
        tokens = [*row["input_ids"], *(label for label in row.get("labels", ()) if label != IGNORED)]
        if (unknown := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise Mistake(
                f"{place}: {unknown} is not among the {size:,} tokens of {tokenizer.name_or_path}. "
                "Tokenise the rows with this model's tokenizer, or give their text."
            )
        yield place, row["input_ids"], row.get("labels")


def _is_long(labelled: LabelledText) -> bool:
    return len(labelled.text) > long_text.CHUNK_CHARACTERS


def _batches(texts: Iterable[LabelledText]) -> Iterator[list[LabelledText]]:
    """Runs of one kind of text, large enough for the tokenizer's threads."""
    for _, run in itertools.groupby(texts, lambda each: (each.is_chat, each.answers is None, _is_long(each))):
        batch = []
        size = 0
        for labelled in run:
            batch.append(labelled)
            size += len(labelled.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch


def _encoded(batch: list[LabelledText], tokenizer: PreTrainedTokenizerBase, max_length: int) -> Iterator[_Tokens]:
    adds_special_tokens = not batch[0].is_chat
    has_answers = batch[0].answers is not None
    is_long = _is_long(batch[0]) and tokenizer.is_fast  # the others give no offsets to join chunks by
    encoded = (
        {}
        if is_long
        else tokenizer(
            [labelled.text for labelled in batch],
            add_special_tokens=adds_special_tokens,
            return_offsets_mapping=has_answers,
            return_attention_mask=False,
            verbose=False,
        )
    )
    for index, labelled in enumerate(batch):
        if not is_long:
            ids = encoded["input_ids"][index]
            spans = encoded["offset_mapping"][index] if has_answers else []
        elif has_answers:  # what lies further on would be truncated
            tokens = long_text.tokens_in_chunks(labelled.text, tokenizer, adds_special_tokens)
            start = list(itertools.islice(tokens, max_length + 1))
            ids = [token[0] for token in start]
            spans = [token[1:] for token in start]
        else:
            ids = [token[0] for token in long_text.tokens_in_chunks(labelled.text, tokenizer, adds_special_tokens)]
        labels = None if labelled.answers is None else _answer_labels(ids, spans, labelled.answers)
        if ids[:2] == [tokenizer.bos_token_id] * 2:  # the text spells out the token that the tokenizer adds
            ids = ids[1:]
            labels = labels and labels[1:]
        if adds_special_tokens and (end := tokenizer.eos_token_id) is not None:
            if ids[-1:] != [end]:
                ids.append(end)
            if labels is not None:
                labels[len(ids) - 1 :] = [end]
        yield labelled.place, ids, labels


def _answer_labels(ids: list[int], spans: list[tuple[int, int]], answers: list[range]) -> list[int]:
    stops = [answer.stop for answer in answers]
    return [
        token if (index := bisect.bisect_right(stops, start)) < len(stops) and end > answers[index].start else IGNORED
        for token, (start, end) in zip(ids, spans, strict=True)
    ]


def _fitted(
    place: str, ids: list[int], labels: list[int] | None, max_length: int, tally: Tally
) -> Iterator[TokenSequence]:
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
