"""Columns that a row's format has no use for. Each gets a note, or an error if a note would not be enough."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import is_filled
from recipes.common.rows.columns import normalised
from recipes.common.rows.loss_marks import is_list_of_marks
from recipes.common.tally import Tally

_MAX_NOTES = 20
_IDENTIFIER = re.compile(r"(.*[_ ])?(id|idx|index|uuid)|__index_level_\d+__|unnamed: \d+|")
# What a prompt format puts around a row's texts: Alpaca's preamble, special tokens, and headings.
_FRAME = re.compile(r"(?:Below (?:is|are)|Write a response) [^.\n]{1,200}\.|<<?[^<>\s]{1,40}>>?|\[/?[A-Z_]{1,20}\]")
_HEADINGS = (
    *("system", "instruction", "instructions", "input", "context", "question", "prompt", "user", "human", "q"),
    *("output", "response", "answer", "completion", "assistant", "model", "gpt", "bot", "ai", "a"),
)


def note_unused(unused: Mapping[str, Any], place: str, tally: Tally) -> None:
    notes: dict[str, None] = {}
    for name, value in unused.items():
        if not is_filled(value) or _IDENTIFIER.fullmatch(normalised(name)):
            continue
        if is_list_of_marks(normalised(name), value):
            raise Mistake(
                f"{place}: the column {name!r} seems to say which parts to learn, in a way that we don't know. "
                'Remove it, and give "weight": 0 to each turn that is only context.'
            )
        note = f"with the column {name[:40]!r} left out"
        has_room = note in tally.counts or len(tally.counts) + len(notes) < _MAX_NOTES
        notes[note if has_room else "with further columns left out"] = None
    for note in notes:
        tally.add(note, place)


def only_repeats(text: str, questions: list[str], row_texts: list[str]) -> bool:
    """Whether `text` says nothing that the row doesn't, as when it is the row in some prompt format."""
    text = text.strip()
    if any(text == each.strip() for each in row_texts) or any(text in each for each in questions):
        return True
    words = _words(text)
    joined = "".join(row_texts).casefold()
    # Without the question, it is something new, however many words it shares with the answer.
    if not questions or not (questions[0].strip() in text or _words(questions[0]) <= words):
        return False
    known = _words("\n".join(row_texts))
    # A prompt and a completion may meet in the middle of a word.
    return all(word in _HEADINGS or (word not in known and word in joined) for word in words - known)


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", _FRAME.sub(" ", text).casefold()))
