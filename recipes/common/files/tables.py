"""Records from CSV and TSV. The header is the line that names the columns, and it gives the separator."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from recipes.common.files.decoding import MAX_ROW_CHARACTERS, TextFile, too_long
from recipes.common.mistakes import Mistake
from recipes.common.rows.shapes import Columns, Placed
from recipes.common.tally import Tally

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # no separator at all: a comma in a table of one column is part of the text
_LINES_SEARCHED_FOR_HEADER = 30


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def table_records(file: TextFile, columns: Columns, tally: Tally) -> Iterator[Placed]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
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
    for line, cells in _split_records(file, itertools.chain(top[header.line :], lines), header.separator):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise Mistake(
                f"{file.place(line)}: the header has {width} cells and this row has {len(cells)}, starting "
                f"{cells[0][:30]!r}. Put double quotes around text with a {header.separator!r} or a line "
                "break in it, and leave no cell out."
            )
        if width > 1 and cells[:width] == header.names:
            tally.add("ignored as a repeat of the header", file.place(line))
            continue
        yield file.place(line), dict(zip(header.names, cells, strict=False))


def _find_header(file: TextFile, lines: list[tuple[int, str]], columns: Columns) -> _Header:
    if lines[0][1].startswith("```"):
        raise Mistake(f"{file.place(lines[0][0])}: this is a Markdown code fence. Remove both ``` lines.")
    headers = [_as_header(file, line, text, columns) for line, text in lines[:2]]
    if headers[0] and headers[-1] and len(headers[0].names) == 1 < len(headers[-1].names):
        return headers[-1]  # under a title that happens to be a column's name
    for index, (line, text) in enumerate(lines):
        header = _as_header(file, line, text, columns)
        if header is None:
            continue
        if index and _could_be_data(header, lines[index - 1], columns):
            break
        return header
    readings = [_Header(line, each, _names(text, each)) for line, text in lines[:5] for each in _SEPARATORS]
    likeliest = max(readings, key=lambda header: len(header.names))
    raise columns.missing(likeliest.names, file.place(likeliest.line))


def _as_header(file: TextFile, line: int, text: str, columns: Columns) -> _Header | None:
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        names = _names(text, separator)
        if columns.find(names, file.place(line)):
            return _Header(line, separator if separator in text else _ONE_COLUMN, names)
    return None


def _could_be_data(header: _Header, above: tuple[int, str], columns: Columns) -> bool:
    """A cell that says "text", right under a full row, may be a value in a table that lacks the column."""
    line, text = above
    is_full = sum(map(bool, _names(text, header.separator))) >= max(len(header.names), 2)
    return is_full and line == header.line - 1 and len(columns.find(header.names, "") or ()) == 1


def _names(text: str, separator: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names


def _split_records(file: TextFile, lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells. Spaces around a cell count only inside quotes."""
    record: list[str] = []
    first_line = size = 0

    def feed() -> Iterator[str]:
        nonlocal first_line, size
        for line, text in lines:
            if not record:
                first_line, size = line, 0
            record.append(text)
            size += len(text)
            if size > MAX_ROW_CHARACTERS + 1:
                raise too_long(file.place(first_line))
            yield text

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        record.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if separator not in ("\t", _ONE_COLUMN) or len(record) > 1 or record[0].count('"') % 2:
                raise Mistake(
                    f"{file.place(first_line)}: a quoted cell is not closed, or has text after its closing "
                    'quote. Quote the whole cell, and write each quote inside it twice ("").'
                ) from None
            cells = record[0].split(separator)  # tab-separated files are often written with no quoting
        raw = "".join(record)
        yield first_line, [cell if _is_quoted(cell, raw) else cell.strip() for cell in cells]


def _is_quoted(cell: str, raw: str) -> bool:
    return '"' + cell.replace('"', '""') + '"' in raw
