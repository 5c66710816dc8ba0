"""Saves and restores the position in the training data, with the RNG states.

The position counts the rows that one process would have read, so it holds on every layout. To resume, the loader
restores the RNG state from the start of the epoch, which gives the same shuffle. It then skips the rows that were read,
and restores the RNG state from the moment of saving.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from strategies.refusal import Refusal
from trainer_ext.checkpoints.changes import checksum
from trainer_ext.checkpoints.streams import Bookmark, MarkedLoader, has_usable_state
from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.rng import RngScope, RngState
from trainer_ext.training.data.dataloader import LoaderIterator, ReplicaLoader
from trainer_ext.training.state import BatchInfo

RngStates = dict[str, Any]  # random states by name; see `capture_rng_states`


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    num_steps: int = 0  # of this epoch
    num_rows: int = 0  # of this epoch; batches, where the loader has no batch size
    is_spent: bool = False  # no batch is left, and the epoch's closing events are yet to come


@dataclass
class Resumption:
    position: Position
    rng_states: RngStates = field(default_factory=dict)
    replays: bool = False  # batches fall to the replicas as they did before, so their random numbers can be replayed
    bookmark: Bookmark | None = None  # in a stream, shortly before the position


class TrainingLoader(ReplicaLoader):
    """The loop's own copy of the training loader. A callback that reads the original doesn't move it."""

    def __init__(self, original: ReplicaLoader, get_step: Callable[[], int], resumed: Resumption | None) -> None:
        self.get_step = get_step
        self.resumed = resumed
        self.rows_in_batch: int = getattr(original, "batch_size", None) or 1
        self.is_stream = isinstance(getattr(original, "dataset", None), IterableDataset)
        self.has_length = has_length(original.loader)
        self.starts: RngStates = {}  # the RNG states at the start of this epoch
        self._num_rows_into_batch = resumed.position.num_rows % self.rows_in_batch if resumed else 0
        self._before = self._after = resumed.position if resumed else Position()  # of the step that is `_step`
        self._step = -1
        self._iterator: LoaderIterator | None = None
        self._has_read = False
        self._num_jumped = 0  # of the skipped batches, those before the bookmark that this pass starts from
        super().__init__(original.loader, original.accelerator, original.step_state, original.rng_tracker)

    def __iter__(self) -> LoaderIterator:
        self._iterator = super().__iter__()
        return self._iterator

    def close(self) -> None:
        """The loop takes an epoch's batches by count, and so never runs its pass to the end."""
        if self._iterator is not None:
            self._iterator.close()

    def keep_bookmarks(self, num_micro_batches: int) -> None:
        """If the data is a stream with a state. Each replica has `num_micro_batches` in a step."""
        loader: Any = self.source_loader
        if has_usable_state(loader):
            is_first_rank = self.rng_tracker.topology.rank == 0
            self.source_loader = MarkedLoader(loader, num_micro_batches * self.replicas.size, is_first_rank)

    def bookmark(self) -> list[Any] | None:
        """A round before the position, since a resume replays that round."""
        if not isinstance(self.source_loader, MarkedLoader):
            return None
        return self.source_loader.bookmark_before(self.position().num_rows // self.rows_in_batch - self.replicas.size)

    def stop_workers(self) -> None:
        """Persistent ones end with their `DataLoader`. The position stays."""
        self.source_loader = ()

    @property
    def collates_after_sharding(self) -> bool:
        return super().collates_after_sharding or self._num_rows_into_batch > 0

    def position(self) -> Position:
        """What the finished steps have read. A step that was broken off is read again."""
        return self._after if self.get_step() > self._step else self._before

    def num_batches_after(self, position: Position) -> int:
        num_left = 0 if position.is_spent else len(self.loader) - position.num_rows // self.rows_in_batch  # type: ignore[arg-type]
        return max(-(-num_left // self.replicas.size), 0)

    def generators(self) -> dict[str, torch.Generator]:
        """Those that the loader and its samplers have of their own."""
        found = (getattr(holder, "generator", None) for holder in (self.loader, *self._samplers()))
        return {f"generator{number}": each for number, each in enumerate(found) if isinstance(each, torch.Generator)}

    def begin_resuming(self) -> None:
        """Where no batch has to be passed over, the RNG state is restored at once."""
        assert self.resumed is not None
        position = self.resumed.position
        if getattr(self.loader, "persistent_workers", False) and (position.epoch or position.is_spent):
            iter(self.source_loader)  # starting the workers draws a seed, which only the first epoch did
        self.starts = dict(self.resumed.rng_states.get("epoch", {})) if position.num_rows else {}
        if not self.resumed.replays:
            self.starts.pop("first_batch", None)
        if position.is_spent or not position.num_rows:
            restore_rng_states(self, self.resumed.rng_states)

    def batches(self) -> Iterator[tuple[Any, BatchInfo]]:
        resumed = self.resumed
        self.resumed = None
        if resumed is not None and resumed.position.epoch == self.epoch and resumed.position.num_rows:
            batches = self._continued(resumed)
            is_whole_epoch = False
        else:
            self._after = Position(self.epoch)
            self._step = -1
            self.starts = {}
            self.num_skipped = self._num_jumped = 0
            self._num_rows_into_batch = 0
            batches = self._started()
            is_whole_epoch = True
        for batch, info in batches:
            if self._step != self.get_step():
                self._before, self._step = self._after, self.get_step()
            num_rows = self._num_rows_into_batch + info.num_read * self.rows_in_batch
            self._after = Position(self._before.epoch, self._before.num_steps + 1, num_rows, info.is_last)
            self._has_read = True
            yield batch, info
        if is_whole_epoch and not self._has_read:
            raise Refusal(
                "The training data gave no batch, so nothing was trained. Check that it has rows, that its filters "
                "leave some, and with dataloader_drop_last that they fill a batch."
            )

    def shard(self, items: Iterable[Any], count_rows: Callable[[Any], int | None]) -> Iterator[tuple[Any, BatchInfo]]:
        self._note_start("order", self.rng_tracker.common)
        items = self._checking_first_batch(items) if self.is_stream and not self._num_jumped else items
        for item, info in super().shard(self._regrouped(items) if self._num_rows_into_batch else items, count_rows):
            yield item, info._replace(num_read=self._num_jumped + info.num_read)

    def _checking_first_batch(self, batches: Iterable[Any]) -> Iterator[Any]:
        """A stream has no rows to sample for a checksum, but a resumed epoch reads its first batch again."""
        batches = iter(batches)
        for first in itertools.islice(batches, 1):
            own = checksum(first)
            if self.starts.setdefault("first_batch", own) != own and self.rng_tracker.topology.rank == 0:
                logger.warning("The training data has changed: the stream starts otherwise than in the saved run.")
            yield first
        yield from batches

    def _started(self) -> Iterator[tuple[Any, BatchInfo]]:
        self._note_start("workers", self.rng_tracker.replica)
        for name, generator in self.generators().items():
            generator.set_state(self.starts.setdefault(name, generator.get_state()))
        return super().batches()

    def _continued(self, resumed: Resumption) -> Iterator[tuple[Any, BatchInfo]]:
        position = resumed.position
        has_workers = getattr(self.loader, "num_workers", 0) > 0
        if position.is_spent:
            return
        num_done = self.num_skipped = position.num_rows // self.rows_in_batch
        if resumed.replays and num_done >= self.replicas.size:
            # A worker's RNG state follows from all batches that it loaded, and the last ones' lead to the next.
            is_all = has_workers and not self.is_stream
            self.num_skipped = num_done % self.replicas.size if is_all else num_done - self.replicas.size
        self._jump_to(resumed.bookmark)
        is_restored = False
        for batch, info in self._started():
            if not is_restored and info.num_read >= num_done:
                restore_rng_states(self, resumed.rng_states)
                is_restored = True
            if info.num_read > num_done:
                yield batch, info

    def _jump_to(self, bookmark: Bookmark | None) -> None:
        source = self.source_loader
        # Persistent workers have been started by now, and cannot be told.
        are_running = getattr(self.loader, "persistent_workers", False) and self.epoch > 0
        if isinstance(source, MarkedLoader) and bookmark and not are_running and not self._num_rows_into_batch:
            source.start = bookmark
            self._num_jumped = bookmark.num_batches
            self.num_skipped -= bookmark.num_batches

    def _note_start(self, name: str, rng: RngScope) -> None:
        if name in self.starts:
            _restore(rng, self.starts[name])
        else:
            self.starts[name] = _capture(rng)

    def _regrouped(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        """After a change of batch size the position may lie inside a batch, so drop its start and batch anew."""
        rows = itertools.islice(itertools.chain.from_iterable(batches), self._num_rows_into_batch, None)
        while batch := list(itertools.islice(rows, self.rows_in_batch)):
            if len(batch) == self.rows_in_batch or not getattr(self.loader, "drop_last", False):
                yield batch


def capture_rng_states(loader: TrainingLoader) -> RngStates:
    rng_tracker = loader.rng_tracker
    return {
        "rank": RngState.capture(rng_tracker.topology.device)._asdict(),
        "replica": _capture(rng_tracker.replica),
        "common": _capture(rng_tracker.common),
        "epoch": loader.starts,
    } | {name: generator.get_state() for name, generator in loader.generators().items()}


def restore_rng_states(loader: TrainingLoader, rng_states: RngStates) -> None:
    """Replicas that have no state in `rng_states` get one that follows from the common state."""
    rng_tracker = loader.rng_tracker
    device = loader.rng_tracker.topology.device
    for name, generator in loader.generators().items():
        generator.set_state(rng_states.get(name, generator.get_state()))
    for name, rng in (("rank", RngScope(device)), ("replica", rng_tracker.replica), ("common", rng_tracker.common)):
        if name in rng_states:
            _restore(rng, rng_states[name])
    if "common" in rng_states and "replica" not in rng_states and rng_tracker.replica is not rng_tracker.common:
        key = rng_states["common"]["cpu"].tolist(), rng_tracker.topology.batch.rank
        rng_tracker.replica.state = RngState.seeded(device, *key)


def _capture(rng: RngScope) -> dict[str, Any]:
    with rng.active():
        return RngState.capture(rng.device)._asdict()


def _restore(rng: RngScope, state: dict[str, Any]) -> None:
    with rng.active():
        now = RngState.capture(rng.device)
        # The state of another kind of device is of no use here.
        is_same_kind = state["device"].shape == now.device.shape
        fallback = state["cpu"] if rng.device.type == "cpu" else now.device
        RngState(**state | {"device": state["device"] if is_same_kind else fallback}).restore(rng.device)
