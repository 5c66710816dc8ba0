"""Rows from a user's file. Nothing here needs torch or a model, so `trainer-ext data` answers at once."""

import itertools
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from recipes.common.files.decoding import TextFile
from recipes.common.files.json_values import json_records
from recipes.common.files.tables import table_records
from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import without_padding
from recipes.common.rows.columns import Columns, PlacedRow
from recipes.common.rows.limits import MAX_ROW_CHARACTERS, too_long
from recipes.common.rows.reading import read_rows
from recipes.common.tally import Tally

_FORMATS = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")


@dataclass
class ReadingSettings(Columns):
    encoding: str | None = field(default=None, metadata={"help": "of the file, such as cp1252; by default, detected"})
    sample_by: str = field(
        default="line",
        metadata={"help": "what makes one row of a .txt file", "choices": ["line", "paragraph", "document"]},
    )


def checked_path(name: str) -> Path:
    # An accent can be stored in two ways that look the same, and macOS prefers the rarer one.
    spellings = [Path(name), *(Path(unicodedata.normalize(form, name)) for form in ("NFC", "NFD"))]
    path = next((each for each in spellings if each.expanduser().exists()), spellings[0]).expanduser()
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "doesn't exist"
        raise Mistake(f"{path} {cause}. Give the path of a data file, from {Path.cwd()}.")
    if path.suffix.lower() not in _FORMATS:
        raise Mistake(f"{path}: the name must end in one of {', '.join(_FORMATS)}. Export or rename it.")
    return path


def file_rows(name: str, settings: ReadingSettings, tally: Tally, as_pairs: bool = False) -> Iterator[PlacedRow]:
    path = checked_path(name)
    is_empty = True
    for row in read_rows(_records(path, settings, tally), settings, tally, as_pairs):
        is_empty = False
        yield row
    if is_empty:
        raise Mistake(f"{path}: no rows to train on: {'; '.join(tally.lines()) or 'the file has no data'}.")


def _records(path: Path, settings: ReadingSettings, tally: Tally) -> Iterator[PlacedRow]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet_records(path, settings)
        return
    file = TextFile(path, settings.encoding)
    if file.is_guess:
        tally.add(f"file read as {file.encoding}; --encoding overrides that", str(path))
    if suffix == ".txt":
        yield from _text_records(file, settings.sample_by)
    elif suffix in (".csv", ".tsv"):
        yield from table_records(file, settings, tally)
    else:
        yield from json_records(file)


def _text_records(file: TextFile, sample_by: str) -> Iterator[PlacedRow]:
    lines = ((line, text.rstrip()) for line, text in file.lines())
    same_row = {"line": lambda each: each[0], "paragraph": lambda each: not each[1], "document": lambda _: 0}
    for _, run in itertools.groupby(lines, same_row[sample_by]):
        row = []
        size = 0
        for line, text in itertools.dropwhile(lambda each: not each[1], run):
            row.append((line, text))
            if (size := size + len(text) + 1) > 2 * MAX_ROW_CHARACTERS:
                raise too_long(file.place(row[0][0]))
        if row and row[0][1].startswith("{\\rtf1") and row[0][0] == 1:
            raise Mistake(f"{file.path}: this is rich text (RTF). Save it as plain text.")
        if row:
            yield file.place(row[0][0]), {"text": "\n".join(text for _, text in row).rstrip()}


def _parquet_records(path: Path, columns: Columns) -> Iterator[PlacedRow]:
    import pyarrow.parquet  # slow to import, and only this format needs it

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not columns.find(names, str(path)):
                raise columns.missing(names, str(path))
            batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in file.iter_batches(batch_size=64))
            for number, record in enumerate(itertools.chain.from_iterable(batches), start=1):
                yield f"{path}, row {number}", without_padding(record)
    except (pyarrow.ArrowException, OSError) as error:
        raise Mistake(f"{path}: this is not a whole Parquet file. Export it again. ({error})") from None
