"""Shards the batches that one process would see over the replicas, round-robin.

Batch i goes to replica i mod R. No row is dropped or used twice: where the batches run out, the replicas
without one get a padding batch, which takes part in every collective and has no weight.
"""

import copy
import functools
import itertools
import pickle
import zlib
from collections import UserDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.utils import find_batch_size, send_to_device
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from transformers.trainer_utils import seed_worker

from strategies.refusal import Refusal
from strategies.tensors.checksum import tensor_checksum
from strategies.tensors.host_copy import note_values, to_device
from trainer_ext.runtime.rng import RngScope, RngTracker
from trainer_ext.training.data.same_data import check_same_data, fingerprint
from trainer_ext.training.state import BatchInfo, StepState

LOADER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class ReplicaLoader(DataLoaderStateMixin):
    """One replica's share of `loader`, which is written as if for one process."""

    def __init__(self, loader: Iterable[Any], accelerator: Accelerator, state: StepState, rng_tracker: RngTracker):
        self.loader = loader
        self.accelerator = accelerator
        self.step_state = state
        self.rng_tracker = rng_tracker
        self.gradient_state = accelerator.gradient_state
        self.replicas = rng_tracker.topology.batch
        self.epoch = 0
        self.num_skipped = 0  # batches of one process at the start of the epoch
        self._own_indices: _OwnIndices | None = None
        self._index_batches: Any = getattr(loader, "batch_sampler", None)
        self._collate: Callable[[Any], Any] | None = None
        self._notes_rows = False  # `source_loader` yields each batch with a fingerprint of its rows
        if any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in self._samplers()):
            raise Refusal(
                "The data loader has a DistributedSampler, and trainer-ext splits the data itself. "
                "Use the sampler that you would use in one process."
            )
        self.source_loader = self._rebuild(loader) if isinstance(loader, DataLoader) else loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return -(-(len(self.loader) - self.num_skipped) // self.replicas.size)  # type: ignore[arg-type]

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(self)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def collates_after_sharding(self) -> bool:
        """Whether a stream's batches are collated only after they are sharded."""
        return self.replicas.size > 1

    def batches(self) -> Iterator[tuple[Any, BatchInfo]]:
        for holder in (*self._samplers(), getattr(self.loader, "dataset", self.loader)):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epoch)
        if self._own_indices is not None:
            self._draw_worker_seed()
            # A queue for each pass: a callback may read this loader while training does.
            self._own_indices.batch_infos = batch_infos = deque[BatchInfo]()
            for batch in _with_rng(self.rng_tracker.replica, self.source_loader):
                yield batch, batch_infos.popleft()
        else:
            first_rows: list[int] = []
            items = _without_notes(self.source_loader, first_rows) if self._notes_rows else self.source_loader
            for batch, info in self.shard(items, len if self._collate else _rows_in):
                with self.rng_tracker.replica.active():
                    batch = self._collate(batch) if self._collate else batch
                yield batch, info._replace(first_rows=first_rows[0]) if first_rows else info
        self.epoch += 1

    def shard(self, items: Iterable[Any], count_rows: Callable[[Any], int | None]) -> Iterator[tuple[Any, BatchInfo]]:
        """This replica's items, round-robin. A padding batch repeats the first replica's."""
        remaining = itertools.islice(_with_rng(self.rng_tracker.common, items), self.num_skipped, None)
        batch_size = getattr(self.loader, "batch_size", None)
        num_read = self.num_skipped
        ahead = list(itertools.islice(remaining, 1))
        while ahead:
            with self.rng_tracker.common.active():  # once, where each item would swap the generators again
                following = list(itertools.islice(remaining, self.replicas.size))
            batches_in_turn = ahead + following[: self.replicas.size - 1]
            ahead = following[self.replicas.size - 1 :]
            num_read += len(batches_in_turn)
            is_padding = self.replicas.rank >= len(batches_in_turn)
            item = batches_in_turn[0 if is_padding else self.replicas.rank]
            rows = count_rows(item) if batch_size else None
            short_length = rows if rows and batch_size and rows < batch_size else None
            indices = repr(batches_in_turn[0]) if items is self._index_batches else None
            info = BatchInfo(len(batches_in_turn), is_padding, short_length, num_read, not ahead, indices)
            info = info._replace(batch_size=batch_size) if short_length else info
            is_first = indices is None and num_read - len(batches_in_turn) == self.num_skipped
            yield item, info._replace(first_rows=fingerprint(batches_in_turn[0])) if is_first else info

    def _draw_worker_seed(self) -> None:
        """In one process the loader draws this just ahead of the sampler, whose order thus depends on it."""
        is_drawn = self.generator is None and not (self.persistent_workers and self.epoch)
        if is_drawn and self.rng_tracker.common is not self.rng_tracker.replica:
            with self.rng_tracker.common.active():
                torch.empty((), dtype=torch.int64).random_()

    def _samplers(self) -> list[Any]:
        nested = getattr(self._index_batches, "sampler", getattr(self.loader, "sampler", None))
        return [sampler for sampler in (self._index_batches, nested) if sampler is not None]

    def _rebuild(self, loader: DataLoader) -> DataLoader:
        is_stream = isinstance(loader.dataset, IterableDataset)
        is_read_whole = is_stream or self._index_batches is None  # by every replica
        settings = {name: getattr(loader, name) for name in LOADER_SETTINGS}
        settings["worker_init_fn"] = initialize = loader.worker_init_fn
        if isinstance(initialize, functools.partial) and initialize.func is seed_worker:  # upstream gives it the rank
            settings["worker_init_fn"] = functools.partial(initialize, rank=0 if is_read_whole else self.replicas.rank)
        if self._index_batches is None:  # the dataset yields whole batches
            unbatched = copy.copy(loader)
            unbatched.worker_init_fn = settings["worker_init_fn"]
            return unbatched
        if is_stream:
            # Every replica reads the whole stream, and collates only its own batches.
            self._collate = loader.collate_fn if self.collates_after_sharding else None
            collate: Callable[[Any], Any] = list if self._collate else loader.collate_fn
            self._notes_rows = not self._collate and self.rng_tracker.topology.world.size > 1
            if self._notes_rows:
                collate = _NotingRows(collate)
            return DataLoader(
                loader.dataset, loader.batch_size, drop_last=loader.drop_last, collate_fn=collate, **settings
            )
        sampler = getattr(self._index_batches, "sampler", None)
        config = self.accelerator.dataloader_config
        if isinstance(sampler, RandomSampler) and config.use_seedable_sampler:
            self._index_batches = copy.copy(self._index_batches)
            with self.rng_tracker.common.active():  # as accelerate does in one process
                self._index_batches.sampler = SeedableRandomSampler(
                    sampler.data_source,
                    sampler.replacement,
                    sampler._num_samples,
                    sampler.generator,
                    data_seed=config.data_seed,
                )
        self._own_indices = _OwnIndices(lambda: self.shard(self._index_batches, len))
        return DataLoader(loader.dataset, batch_sampler=self._own_indices, collate_fn=loader.collate_fn, **settings)


class LoaderIterator:
    """One pass over a `ReplicaLoader`. It tells the accelerator which batch is in work."""

    def __init__(self, loader: ReplicaLoader) -> None:
        self.loader = loader
        self._batches = self._pass()
        self.info: BatchInfo | None = None
        self.read_ahead = 1  # batches that a replica's ranks compare at a time

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        """Stop the loader's workers. Left to the cycle collector, they pile up, and each takes seconds to stop."""
        self._batches.close()

    def _pass(self) -> Generator[Any, None, None]:
        accelerator = self.loader.accelerator
        state = self.loader.step_state
        self.loader.begin()
        try:
            for batch, info in self._alike_in_replica():
                if self.info is None and state.shares_batches:
                    check_same_data(getattr(self.loader, "dataset", None), info, self.loader.rng_tracker.topology)
                state.batch = self.info = info
                self.loader.end_of_dataloader = info.is_last
                batch = _with_tokens_on_device(batch, accelerator.device)
                yield send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
        finally:
            state.batch = None
            self.loader.end()

    def _alike_in_replica(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Seeds alone would miss a collator that has a generator of its own. Checksums spare the others a transfer."""
        group = self.loader.rng_tracker.topology.cpu_model
        batches = self.loader.batches()
        while read := list(itertools.islice(batches, self.read_ahead if group.size > 1 else 1)):
            if group.size > 1 and self.loader.step_state.shares_batches:
                checksums = group.all_gather(torch.tensor([_checksum([batch for batch, _ in read])], device="cpu"))
                if len(checksums.wait().unique()) > 1:
                    read = [(group.broadcast_object(batch, 0), info) for batch, info in read]
            yield from read


def _with_tokens_on_device(batch: Any, device: torch.device) -> Any:
    """Sends ids, masks and labels without a wait, and notes their values, so that reading them needs none either."""
    if not isinstance(batch, dict | UserDict):
        return batch
    moved = copy.copy(batch)
    for name, value in batch.items():
        is_on_host = type(value) is torch.Tensor and value.device.type == "cpu" and value.layout == torch.strided
        if is_on_host and value.ndim == 2 and value.dtype in (torch.int64, torch.int32, torch.bool):
            on_host = value.clone()  # a collator may fill the same memory again
            moved[name] = to_device(on_host, device)
            if moved[name] is not on_host:  # as it is where the device is the CPU
                note_values(moved[name], on_host)
    return moved


def _checksum(value: Any, total: int = 0) -> int:
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return tensor_checksum(value, zlib.crc32(f"{value.shape}{value.dtype}".encode(), total))
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            total = _checksum(item, total)
        return zlib.crc32(b";", total)
    return zlib.crc32(value.encode(errors="surrogatepass") if isinstance(value, str) else pickle.dumps(value), total)


class _OwnIndices:
    """A batch sampler. A loader with workers reads it ahead, so the `BatchInfo`s wait in a queue."""

    def __init__(self, shard: Callable[[], Iterator[tuple[Any, BatchInfo]]]) -> None:
        self.shard = shard
        self.batch_infos: deque[BatchInfo] = deque()

    def __iter__(self) -> Iterator[Any]:
        batch_infos = self.batch_infos
        for indices, info in self.shard():
            batch_infos.append(info)
            yield indices


class _NotingRows:
    """A collator that adds a fingerprint of the rows. The batches may differ by rank for a harmless reason: a
    collator with a generator of its own."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.first_rows: int | None = None

    def __call__(self, rows: list[Any]) -> tuple[Any, int]:
        if self.first_rows is None:
            self.first_rows = fingerprint(rows)
        return self.collate(rows), self.first_rows


def _without_notes(noted: Iterable[tuple[Any, int]], first_rows: list[int]) -> Iterator[Any]:
    """The batches. The first one's fingerprint goes into `first_rows`."""
    for batch, rows in noted:
        if not first_rows:
            first_rows.append(rows)
        yield batch


def _with_rng(rng: RngScope, items: Iterable[Any]) -> Iterator[Any]:
    """`items`, with their random numbers taken from `rng`."""
    done = object()
    with rng.active():
        iterator = iter(items)
    while True:
        with rng.active():
            item = next(iterator, done)
        if item is done:
            return
        yield item


def _rows_in(batch: Any) -> int | None:
    try:
        return find_batch_size(batch)
    except (TypeError, ValueError, IndexError):
        return None
