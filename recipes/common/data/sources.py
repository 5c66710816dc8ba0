"""Where training and held-out rows come from: a file, a data set, or the sample data."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import datasets

from recipes.common.data import samples
from recipes.common.files import checked_path, file_rows
from recipes.common.mistakes import Mistake
from recipes.common.rows.cells import without_padding
from recipes.common.rows.columns import Columns, PlacedRow
from recipes.common.rows.reading import read_rows
from recipes.common.settings import Settings
from recipes.common.tally import Tally


@dataclass(frozen=True)
class Source:
    name: str
    version: object  # changes when the rows do
    rows: Callable[[Tally], Iterator[PlacedRow]]

    def only(self, keeps: Callable[[int], bool], stop: int | None = None) -> Self:
        """The rows whose index `keeps` accepts, of the first `stop`."""

        def rows(tally: Tally) -> Iterator[PlacedRow]:
            for index, row in enumerate(itertools.islice(self.rows(tally), stop)):
                if keeps(index):
                    yield row
                else:
                    tally.num_rows -= 1

        return replace(self, rows=rows)


def find_sources(settings: Settings, as_pairs: bool = False) -> tuple[Source, Source | None]:
    """The training rows and the held-out rows, which never overlap."""
    if settings.train_file:
        train = _file(settings.train_file, settings, as_pairs)
    elif settings.dataset_name:
        train = _dataset(settings.train_split, settings, as_pairs)
    else:
        train = _sample(settings.sample_data, as_pairs)

    if settings.validation_file or settings.validation_split:
        if settings.validation_file:
            held_out = _file(settings.validation_file, settings, as_pairs)
        else:
            held_out = _dataset(str(settings.validation_split), settings, as_pairs)
        return train, held_out.only(lambda _: True, stop=settings.max_eval_rows)
    if not settings.hold_out_every:
        return train, None
    every = settings.hold_out_every
    held = range(every - 1, every * settings.max_eval_rows, every)
    # What the reader skips is reported with the training rows, and not twice.
    uncounted = replace(train, rows=lambda tally: _counted(train.rows(Tally()), tally))
    return train.only(lambda index: index not in held), uncounted.only(held.__contains__, stop=held.stop)


def _counted(rows: Iterator[PlacedRow], tally: Tally) -> Iterator[PlacedRow]:
    for row in rows:
        tally.num_rows += 1
        yield row


def _file(name: str, settings: Settings, as_pairs: bool) -> Source:
    path = checked_path(name)
    version = (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
    return Source(name, version, functools.partial(file_rows, name, settings, as_pairs=as_pairs))


def _dataset(split: str, settings: Settings, as_pairs: bool) -> Source:
    name = f"{settings.dataset_name} ({split})"
    try:
        dataset = datasets.load_dataset(
            settings.dataset_name, settings.dataset_config_name, split=split, streaming=settings.streaming
        )
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise Mistake(f"The data set {name} cannot be loaded: {error.__cause__ or error}") from None

    def rows(tally: Tally) -> Iterator[PlacedRow]:
        records = ((f"{name}, row {number}", without_padding(each)) for number, each in enumerate(dataset, start=1))
        return read_rows(records, settings, tally, as_pairs)

    return Source(name, None if settings.streaming else (split, dataset.cache_files), rows)


def _sample(kind: str, as_pairs: bool) -> Source:
    name, records = {
        "text": ("the Python language reference", samples.reference_texts),
        "chat": ("the docstrings of Python's built-ins", samples.docstring_chats),
        "pairs": ("the docstrings of Python's built-ins", samples.docstring_pairs),
        "sums": ("made-up sums", samples.sums),
    }[kind]
    return Source(name, sys.version, lambda tally: read_rows(records(), Columns(), tally, as_pairs))
