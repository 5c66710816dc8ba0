"""Records from JSON Lines or from one JSON array, decoded one at a time so that memory stays flat."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self

from recipes.common.files.decoding import MAX_ROW_CHARACTERS, TextFile, too_long
from recipes.common.mistakes import Mistake
from recipes.common.rows.shapes import Placed

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_NOT_JSON = {"```": "a Markdown code fence", "//": "a comment", "#": "a comment"}


class _Spelt(float):
    """A number that remembers its spelling, so that an answer of 1.10 doesn't become 1.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


# pandas writes a missing value as NaN.
_DECODER = json.JSONDecoder(parse_float=_Spelt, parse_constant=lambda name: None if name == "NaN" else name)


def json_records(file: TextFile) -> Iterator[Placed]:
    cursor = _Cursor(file)
    open_array = None
    while character := cursor.next_character():
        place = file.place(cursor.line)
        if character == ("]" if open_array else "["):
            open_array = None if open_array else place
            cursor.advance(cursor.position + 1)
        else:
            yield place, cursor.take_value(place)
    if open_array:
        raise Mistake(f"{open_array}: the array that opens here is never closed. Is the file cut short?")


class _Cursor:
    def __init__(self, file: TextFile) -> None:
        self._pieces = file.pieces()
        self._text = ""
        self.position = 0
        self.line = 1

    def next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def take_value(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.position)
            except RecursionError:
                raise Mistake(f"{place}: this row is nested too deeply to be training data.") from None
            except json.JSONDecodeError as error:
                # The longest token that the end of the text can cut in two is an escaped surrogate pair.
                cut_short = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - 12
                if cut_short and len(self._text) - self.position > MAX_ROW_CHARACTERS:
                    raise too_long(place) from None
                message = self._explain(error)
                if not (cut_short and self._read_more()):
                    raise Mistake(f"{place}: {message}") from None
            else:
                self.advance(end)
                return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        for start, kind in _NOT_JSON.items():
            if self._text.startswith(start, self.position):
                return f"this is {kind}, which JSON doesn't allow. Remove it."
        line = self.line + self._text.count("\n", self.position, error.pos)
        near = self._text[max(self.position, error.pos - 25) : error.pos + 15]
        return (
            f"this row is not valid JSON. {error.msg.removesuffix(' at')} on line {line}, near {near!r}. "
            "Look for a missing quote or bracket, or a trailing comma."
        )

    def _read_more(self) -> bool:
        """At least doubles the unread text, so a row of many lines is decoded only a few times."""
        unread = self._text[self.position :]
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size > len(unread):
                break
        self._text, self.position = unread + "".join(pieces), 0
        return bool(pieces)
