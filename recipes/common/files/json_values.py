"""Records from JSON Lines or from JSON arrays, one at a time so that memory stays flat.

ijson finds where each row ends, and `json` decodes it. ijson's own values would not do: it refuses the NaN that
Python writes, respells numbers, and turns half of a character into a question mark.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Self

import ijson

from recipes.common.files.decoding import TextFile
from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import PlacedRow
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, least_size, too_long

_BETWEEN_ROWS = " \t\n\xa0,[]"
_MAY_END_A_ROW = re.compile(r'(?<=\})(?=[\s,\[\]]*+(?:\{\s*+)?$|[\s,\[\]]*+\{\s*+")')
_DEPTHS = {"start_map": 1, "end_map": -1}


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


def json_records(file: TextFile) -> Iterator[PlacedRow]:
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    row: list[str] = []
    first_line = size = depth = num_open_arrays = 0
    for line, part in ((line, part) for line, chunk in file.chunks() for part in _MAY_END_A_ROW.split(chunk)):
        if not row:
            gap = part[: len(part) - len(part.lstrip(_BETWEEN_ROWS))]
            num_open_arrays += gap.count("[") - gap.count("]")
            part = part[len(gap) :]
            first_line = line
            size = 0
            if part and part[0] != "{":
                raise Mistake(
                    f'{file.place(line)}: a row must be an object such as {{"text": "..."}}, and this starts '
                    f"{part[:30]!r}. JSON allows no comments or code fences."
                )
        if not part:
            continue
        row.append(part)
        size += least_size(part)
        if size > MAX_ROW_CHARACTERS:
            raise too_long(file.place(first_line))
        try:
            parser.send(part.replace("NaN", "0").replace("Infinity", "0").encode())
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            _decoded(row, file, first_line)  # whose message gives the line
            raise Mistake(f"{file.place(first_line)}: this row is not valid JSON ({error}).") from None
        depth += sum(_DEPTHS.get(event, 0) for event, _ in events)
        events.clear()
        if not depth:
            yield file.place(first_line), _decoded(row, file, first_line)
            row.clear()
    if row:
        _decoded(row, file, first_line)
    if num_open_arrays:
        raise Mistake(f"{file.path}: its array is not opened and closed once. Is the file cut short?")


def _decoded(row: list[str], file: TextFile, line: int) -> Any:
    try:
        return _DECODER.decode("".join(row))
    except RecursionError:
        raise Mistake(f"{file.place(line)}: this row is nested too deeply to be training data.") from None
    except json.JSONDecodeError as error:
        raise Mistake(
            f"{file.place(line)}: this row is not valid JSON. {error.msg.removesuffix(' at')} on line "
            f"{line + error.lineno - 1}, near {error.doc[max(0, error.pos - 25) : error.pos + 15]!r}. "
            "Look for a missing quote or bracket, or a trailing comma."
        ) from None
