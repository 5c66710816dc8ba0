"""A schedule is data: for each rank, a list of jobs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

COMPUTE_KINDS = ("forward", "backward", "backward_input", "backward_weight")
# For each send: its receive, and the step from the sender's chunk to the receiver's.
RECEIVE_OF = {"send_forward": ("recv_forward", 1), "send_backward": ("recv_backward", -1)}
SEND_OF = {receive: (send, -step) for send, (receive, step) in RECEIVE_OF.items()}


class Job(NamedTuple):
    """One piece of work on one micro-batch. Chunks count from 0 along the model, over all ranks.

    A schedule lists `forward`, and then either `backward` or its two halves, `backward_input` and
    `backward_weight`. Transfers are added for it.

    A chunk belongs to the rank that lists its jobs. Each rank must have `num_chunks` of them, and the same ones for any
    number of micro-batches. A chunk runs its forwards in the micro-batches' order, so that all stages have the same RNG
    state.

    Attributes:
        kind: `forward`, `backward`, `backward_input` or `backward_weight`.
        micro_batch: Its number in the step, from 0.
        chunk: The run of layers that does the work.
    """

    kind: str
    micro_batch: int
    chunk: int

    def __str__(self) -> str:
        return f"{self.kind}(micro-batch {self.micro_batch}, chunk {self.chunk})"


class SkipTransfer(NamedTuple):
    """A send or a receive for a skip connection, between chunks that are not neighbours."""

    kind: str
    micro_batch: int
    chunk: int
    peer: int

    def __str__(self) -> str:
        return f"{self.kind}(micro-batch {self.micro_batch}, chunk {self.chunk}, with chunk {self.peer})"


Schedule = Sequence[Sequence[Job]]
Program = Sequence[Sequence[Job | SkipTransfer]]  # a schedule with its transfers


class ScheduleError(ValueError):
    """A schedule is incomplete, out of order, or would deadlock."""


def counterpart(transfer: Job | SkipTransfer) -> Job | SkipTransfer:
    """The other end of a send or a receive."""
    kind, step = RECEIVE_OF.get(transfer.kind) or SEND_OF[transfer.kind]
    if isinstance(transfer, SkipTransfer):
        return SkipTransfer(kind, transfer.micro_batch, transfer.peer, transfer.chunk)
    return Job(kind, transfer.micro_batch, transfer.chunk + step)


def chunk_ranks(schedule: Program) -> dict[int, int]:
    """The rank of each chunk. A schedule places a chunk by listing its jobs."""
    return {job.chunk: rank for rank, jobs in enumerate(schedule) for job in jobs}


def deadlock(pending: Mapping[int, Job | SkipTransfer], waits_for: dict[int, int]) -> ScheduleError:
    """Name each stuck rank's job, and the cycle that holds them."""
    path = []
    rank = min(pending)
    while rank in pending and rank not in path:
        path.append(rank)
        rank = waits_for[rank]
    cycle = [*path[path.index(rank) if rank in path else 0 :], rank]
    lines = [f"  rank {rank} is at {job} and waits for rank {waits_for[rank]}" for rank, job in pending.items()]
    chain = " -> ".join(f"rank {rank}" for rank in cycle)
    return ScheduleError("\n".join(["The schedule deadlocks:", *lines, f"The cycle is {chain}."]))
