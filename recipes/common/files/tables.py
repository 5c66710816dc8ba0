"""Records from CSV and TSV. The header is the line that names the columns, once `csv` has split it."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from recipes.common.files.decoding import TextFile
from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import Columns, PlacedRow
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, least_size, too_long
from recipes.common.tally import Tally

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # no separator at all: a comma in a table of one column is part of the text
_LINES_SEARCHED_FOR_HEADER = 30

_Line = tuple[int, str]


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def table_records(file: TextFile, columns: Columns, tally: Tally) -> Iterator[PlacedRow]:
    csv.field_size_limit(2**31 - 1)  # rows have a limit of their own
    lines = file.lines()
    top = list(itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER))
    filled = [(line, text) for line, text in top if text.strip().strip(_SEPARATORS)]
    if not filled:
        return
    header = _find_header(file, filled, columns)
    for line, _ in filled:
        if line < header.line:
            tally.add("ignored above the header", file.place(line))
    width = len(header.names)
    for place, cells in _split(file, itertools.chain(top[header.line :], lines), header, tally):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise Mistake(
                f"{place}: the header has {width} cells and this row has {len(cells)}, starting "
                f"{cells[0][:30]!r}. Put double quotes around text with a {header.separator!r} or a line "
                "break in it, and leave no cell out."
            )
        if width > 1 and cells[:width] == header.names:
            tally.add("ignored as a repeat of the header", place)
        else:
            yield place, dict(zip(header.names, cells, strict=False))


def _find_header(file: TextFile, lines: list[_Line], columns: Columns) -> _Header:
    if lines[0][1].startswith("```"):
        raise Mistake(f"{file.place(lines[0][0])}: this is a Markdown code fence. Remove both ``` lines.")
    one_column = "\t" if file.path.suffix.lower() == ".tsv" else _ONE_COLUMN
    readings = [
        _Header(line, each if each in text else one_column, _names(text, each))
        for line, text in lines
        for each in sorted(_SEPARATORS, key=text.count, reverse=True)
    ]
    headers = (each for each in readings if columns.find(each.names, file.place(each.line)))
    header = next(headers, None)
    if header and header.line == lines[0][0] and len(header.names) == 1:  # perhaps a title such as "Text"
        return next((each for each in headers if each.line in dict(lines[1:2]) and each.names[1:]), header)
    if header:
        # A lone cell that says "text", right under a full row, is a value in a table that lacks the column.
        above = _names(dict(lines).get(header.line - 1, ""), header.separator)
        if sum(map(bool, above)) < max(len(header.names), 2) or len(columns.find(header.names, "")[0].required) > 1:
            return header
    likeliest = max(readings[: 5 * len(_SEPARATORS)], key=lambda each: len(each.names))
    raise columns.missing(likeliest.names, file.place(likeliest.line))


def _names(text: str, separator: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names


def _split(file: TextFile, lines: Iterator[_Line], header: _Header, tally: Tally) -> Iterator[tuple[str, list[str]]]:
    """Each record's place and cells. A TSV is often written with no quoting, so a quote in it may be mere text."""
    taken: list[_Line] = []
    put_back: list[_Line] = []
    separator = header.separator
    width = len(header.names)

    def feed() -> Iterator[str]:
        size = 0
        while size <= MAX_ROW_CHARACTERS and (line := put_back.pop() if put_back else next(lines, None)):
            taken.append(line)
            size += least_size(line[1])
            yield line[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            cells = None
        if not taken:
            return
        place = file.place(taken[0][0])
        texts = [text for _, text in taken if text.strip()]
        are_rows = width > 1 and all(text.count("\t") == width - 1 and text[0] != "\t" for text in texts)
        is_stray = cells is None or (are_rows and (len(texts) > 1 or len(cells) < width))
        is_speech = cells is None and len(texts) == 1 and texts[0].count('"') % 2 == 0  # as in: "Hi," she said
        if (separator == "\t" and is_stray) or (separator == _ONE_COLUMN and is_speech):
            tally.add("read with its quotes as text", place)
            put_back += reversed(taken[1:])
            yield place, [cell.strip() for cell in texts[0].split(separator)]
        elif cells is None and sum(map(len, texts)) > MAX_ROW_CHARACTERS:
            raise too_long(place)
        elif cells is None:
            raise Mistake(
                f"{place}: a quoted cell is not closed, or has text after its closing quote. "
                'Quote the whole cell, and write each quote inside it twice ("").'
            )
        else:
            if width == 1 and len(texts) > 1:
                tally.add("joined from several lines between quotes", place)
            yield place, list(_trimmed(cells, "".join(text for _, text in taken)))


def _trimmed(cells: list[str], raw: str) -> Iterator[str]:
    """Spaces around a cell count only inside quotes, and `csv` doesn't say which cells had them."""
    position = 0
    for cell in cells:
        while raw.startswith(" ", position):
            position += 1
        is_quoted = raw.startswith('"', position)
        position += len(cell) + 1 + is_quoted * (cell.count('"') + 2)
        yield cell if is_quoted else cell.strip()
