"""The state that the data loaders, the steps and the accelerator share during a step."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class BatchInfo(NamedTuple):
    """Describes one round of micro-batches, in which each replica gets one."""

    num_real: int  # the replicas from this number on have padding batches
    is_padding: bool
    short_length: int | None = None  # rows in this replica's batch, where it has fewer than a full one
    num_read: int = 0  # batches of the epoch so far, these included
    is_last: bool = False
    first_indices: str | None = None  # of the first replica's batch, which all ranks must agree on
    first_rows: int | None = None  # likewise, at the start of a stream: its fingerprint
    batch_size: int | None = None  # rows in a full batch, where this one is short


@dataclass(slots=True)
class StepState:
    batch: BatchInfo | None = None  # the round that is running
    backward: Callable[..., None] | None = None  # what `accelerator.backward` does, inside a training step
    complete_gradients: Callable[[], None] | None = None  # likewise: it sums them over the ranks, ahead of time
    shares_batches: bool = False  # loaders hand out the batch of their replica's first rank; that is collective
    is_collecting: bool = False  # the evaluation loop is gathering what a prediction step returned
    is_local: bool = False  # gathers and reductions see this replica only
    writes_own_files: bool = False  # each rank is the main process
    has_callbacks_within: bool = False  # on any rank, a callback runs before a step's micro-batches or between them
    may_differ: bool = True  # a user's code may have changed the model on some ranks since the last step
    needs_agreement: bool = True  # some rank may set a flag of `TrainerControl` at the end of this step
    has_late_flags: bool = False  # this rank set one after the others had been told that it would not

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """What is set inside holds until the block ends."""
        before = copy.copy(self)
        try:
            yield
        finally:
            for name in self.__slots__:
                setattr(self, name, getattr(before, name))
