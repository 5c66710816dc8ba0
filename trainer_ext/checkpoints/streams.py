"""Finds the place in a stream that has `state_dict`, without reading it from the start.

Each reader (a loader worker, or the training process) notes a mark about once a step: the stream's state, the RNG
state and a fingerprint of the last batch. A state may not be the whole truth, so it is never trusted. On a resume a
reader loads its last mark but one, and reads on to the last. Unless it arrives at the same rows and the same state, it
reads the stream again.
"""

import contextlib
import copy
import dataclasses
import itertools
import json
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers.trainer_utils import seed_worker

from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.rng import RngState
from trainer_ext.training.data.dataloader import LOADER_SETTINGS
from trainer_ext.training.data.same_data import fingerprint
from trainer_ext.weights.values import decode, encode

BOOKMARK = "stream.json"
_CPU = torch.device("cpu")
_STATE_BYTES_A_STEP = 50_000  # a larger state is noted less often, so that it costs a step about 3 ms
# `datasets` leaves this buffer's rows out of its state. Among other streams, it may give none between two marks.
_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"


class Mark(NamedTuple):
    num_batches: int  # that this reader has read
    state: str  # as JSON
    rows: int
    rng_state: Any  # pickled while it is in memory, since a worker would send each tensor through shared memory


class Bookmark(NamedTuple):
    """The start of a round, in which each reader that has batches left gives one."""

    num_rounds: int
    num_batches: int  # of all readers, before it
    marks: dict[int, list[Mark]]  # each reader's last two


@dataclasses.dataclass
class _Note:
    """It travels with each batch. `pin_memory` would take a tuple apart."""

    reader: int
    num_rounds: int  # before this batch
    mark: Mark | None
    has_changed: bool  # the stream gave other rows than in the saved run


def has_usable_state(loader: object) -> bool:
    """A `worker_init_fn` of the user's would be given our dataset in place of theirs."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) and loader.in_order):
        return False
    is_plain = getattr(loader.worker_init_fn, "func", loader.worker_init_fn) in (None, seed_worker)
    return is_plain and all(hasattr(loader.dataset, name) for name in ("state_dict", "load_state_dict"))


class MarkedLoader(DataLoader):
    """Gives the batches of `loader`, and keeps bookmarks."""

    dataset: "_Batches"

    def __init__(self, loader: DataLoader, batches_in_step: int, is_first_rank: bool) -> None:
        period = max(batches_in_step // max(loader.num_workers, 1), 1)
        batches = _Batches(loader.dataset, loader.batch_size, loader.drop_last, loader.collate_fn, period)
        settings = {name: getattr(loader, name) for name in (*LOADER_SETTINGS, "worker_init_fn")}
        super().__init__(batches, batch_size=None, collate_fn=_unchanged, **settings)
        self.is_first_rank = is_first_rank
        self.start: Bookmark | None = None  # where the next pass begins
        # Training lags the loader by a step at most, and a save may go back over a step that was broken off.
        self._bookmarks: deque[Bookmark] = deque(maxlen=3 * batches_in_step + 4)

    def __iter__(self) -> Any:
        start = self.dataset.start = self.start
        self.start = None
        noted = super().__iter__()  # which takes `start` to the readers
        self.dataset.start = None
        return self._without_notes(noted, start or Bookmark(0, 0, {}))

    def bookmark_before(self, num_batches: int) -> list[Any] | None:
        """The last one that is at most so far into this pass, as plain values."""
        found = next((each for each in reversed(self._bookmarks) if each.num_batches <= num_batches), None)
        if found is None or not found.marks:
            return None
        return _as_values(found, lambda rng_state: list(pickle.loads(rng_state)))

    def _without_notes(self, noted: Iterator[Any], start: Bookmark) -> Iterator[Any]:
        self._bookmarks.clear()
        self._bookmarks.append(start)
        marks = start.marks
        for num_batches, (batch, note) in enumerate(noted, start.num_batches):
            if note.num_rounds > self._bookmarks[-1].num_rounds:
                self._bookmarks.append(Bookmark(note.num_rounds, num_batches, marks))
            if note.mark:
                marks = marks | {note.reader: [*marks.get(note.reader, [])[-1:], note.mark]}
            if note.has_changed and self.is_first_rank:
                logger.warning("The training data has changed: the stream gives other rows than in the saved run.")
            yield batch


def read_bookmark(values: list[Any]) -> Bookmark:
    num_rounds, num_batches, marks = _as_values(Bookmark(*values), lambda state: pickle.dumps(RngState(*state)))
    return Bookmark(num_rounds, num_batches, {reader: [Mark(*mark) for mark in own] for reader, own in marks.items()})


def _as_values(bookmark: Bookmark, convert_rng: Callable[[Any], Any]) -> list[Any]:
    marks = {reader: [[*mark[:3], convert_rng(mark[3])] for mark in own] for reader, own in bookmark.marks.items()}
    return [bookmark.num_rounds, bookmark.num_batches, marks]


@dataclasses.dataclass(eq=False)
class _Batches(IterableDataset):
    """One reader's collated batches, each with its note."""

    stream: Any
    batch_size: Any
    drop_last: bool
    collate: Callable[[Any], Any]
    period: int  # batches between two marks
    start: Bookmark | None = None

    def __iter__(self) -> Iterator[tuple[Any, _Note]]:
        start = self.start
        self.start = None  # a persistent worker has this copy for the next epoch too
        return self._noted(start or Bookmark(0, 0, {}))

    def _noted(self, start: Bookmark) -> Iterator[tuple[Any, _Note]]:
        reader = worker.id if (worker := get_worker_info()) else 0
        marks = start.marks.get(reader, [])
        has_changed = False
        next_mark = max(start.num_rounds + 1, marks[-1].num_batches + self.period if marks else 0)
        with contextlib.ExitStack() as at_end:
            batches = self._seek(marks[0], marks[1], at_end) if len(marks) == 2 else None
            num_read = marks[1].num_batches if batches else 0
            for rows in batches or self._read():
                num_read += 1
                is_marked = num_read >= next_mark
                is_compared = bool(marks) and num_read == marks[-1].num_batches
                own = fingerprint(rows) if is_marked or is_compared else 0  # before the collator may change them
                has_changed |= is_compared and own != marks[-1].rows
                batch = self.collate(rows)  # also one that is passed over, for the random numbers that it draws
                mark = None
                if is_marked and (state := self._state()) is not None:
                    mark = Mark(num_read, state, own, pickle.dumps(RngState.capture(_CPU)))
                if is_marked:
                    next_mark = num_read + self.period * (1 + len(mark.state if mark else "") // _STATE_BYTES_A_STEP)
                if num_read > start.num_rounds:
                    yield batch, _Note(reader, num_read - 1, mark, has_changed)
                    has_changed = False

    def _seek(self, first: Mark, last: Mark, at_end: contextlib.ExitStack) -> Iterator[Any] | None:
        """The batches after `last`. None if the state doesn't lead there, and the stream is then as it was."""
        stream = self.stream
        untouched = dict(vars(stream))
        rng_state = RngState.capture(_CPU)

        def put_back() -> None:
            vars(stream).clear()
            vars(stream).update(untouched)

        def end_pass(error: Any, *_: Any) -> None:
            if error is not None or self._starts_with(first_rows, first):
                put_back()

        # The stream's own code runs here, in ways that its author may not have tried. Reading again always works.
        with contextlib.suppress(Exception):
            parts: dict[int, Any] = {}
            vars(stream).update(vars(copy.deepcopy(stream, parts)))
            if not any(type(part).__name__ == _SHUFFLE_BUFFER for part in parts.values()):
                stream.load_state_dict(decode(first.state))
                pickle.loads(first.rng_state).restore(_CPU)
                batches = self._read()
                seen = []
                for rows in itertools.islice(batches, last.num_batches - first.num_batches):
                    seen.append(fingerprint(rows))
                    self.collate(rows)
                first_rows = seen[0]
                # Nested maps of `datasets` reach the same place with other counters.
                is_of_datasets = type(stream).__module__ == "datasets.iterable_dataset"
                if seen[-1] == last.rows and (is_of_datasets or self._state() == last.state):
                    pickle.loads(last.rng_state).restore(_CPU)
                    at_end.push(end_pass)
                    return batches
        put_back()
        rng_state.restore(_CPU)
        return None

    def _starts_with(self, rows: int, mark: Mark) -> bool:
        """Whether the next pass would begin at the state that was loaded. Some streams never forget it."""
        rng_state = RngState.capture(_CPU)
        try:
            pickle.loads(mark.rng_state).restore(_CPU)
            return fingerprint(next(dataclasses.replace(self, stream=copy.deepcopy(self.stream))._read())) == rows
        except Exception:
            return False
        finally:
            rng_state.restore(_CPU)

    def _read(self) -> Iterator[Any]:
        """Each batch's rows, as a `DataLoader` takes them."""
        rows = iter(self.stream)
        if self.batch_size is None:
            yield from rows
            return
        while len(batch := list(itertools.islice(rows, self.batch_size))) == self.batch_size:
            yield batch
        if batch and not self.drop_last:
            yield batch

    def _state(self) -> str | None:
        """None where the stream gives none, or one that is not plain data."""
        with contextlib.suppress(Exception):
            return json.dumps(encode(self.stream.state_dict()))
        return None


def _unchanged(item: Any) -> Any:
    return item
