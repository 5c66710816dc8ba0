"""Adds sends and receives to a schedule, as jobs of their own.

NCCL may block a send until its receive is posted, and runs a communicator's operations in order. So
each transfer gets one moment on a simulated timeline, the end of the job that produces it, and both of
its ranks list it at that moment. All ranks then follow one global order, which cannot deadlock.
"""

from collections.abc import Collection

from strategies.costs import JobCosts
from strategies.pipeline.schedule.jobs import (
    COMPUTE_KINDS,
    RECEIVE_OF,
    Job,
    Program,
    Schedule,
    SkipTransfer,
    chunk_ranks,
    counterpart,
)
from strategies.pipeline.schedule.simulator import simulate

_SEND_AFTER = {"forward": "send_forward", "backward": "send_backward", "backward_input": "send_backward"}
# At one moment: gradients first, which lets their receives move up; then activations; then compute.
_PRIORITY = {"send_backward": 0, "send_forward": 1, "compute": 2}


def add_transfers(schedule: Schedule, skips: Collection[tuple[int, int]] = ()) -> Program:
    """What takes a shortcut waits with its sender until the receiver has the header, which tells its shape."""
    rank_of = chunk_ranks(schedule)
    sources = {chunk: sorted(source for source, target in skips if target == chunk) for chunk in rank_of}
    events: list[list[tuple[float, int, int, int, Job | SkipTransfer]]] = [[] for _ in schedule]
    for rank, (jobs, times) in enumerate(zip(schedule, simulate(schedule, JobCosts()), strict=True)):
        for job, (start, end) in zip(jobs, times, strict=True):
            events[rank].append((start, _PRIORITY["compute"], rank, 0, job))
            kind = _SEND_AFTER.get(job.kind)
            micro_batch = job.micro_batch
            chunk = job.chunk
            if kind is None or chunk + RECEIVE_OF[kind][1] not in rank_of:
                continue
            sends: list[Job | SkipTransfer] = [Job(kind, micro_batch, chunk)]
            if kind == "send_forward":
                sends += [SkipTransfer(kind, micro_batch, source, chunk + 1) for source in sources[chunk + 1]]
            else:
                sends += [SkipTransfer(kind, micro_batch, chunk, source) for source in sources[chunk]]
            for order, send in enumerate(sends):
                receive = counterpart(send)
                for each in (send, receive) if rank_of[send.chunk] != rank_of[receive.chunk] else ():
                    events[rank_of[each.chunk]].append((end, _PRIORITY[kind], rank, order, each))
    return [_post_early([event[-1] for event in sorted(mine)]) for mine in events]


def _post_early(jobs: list[Job | SkipTransfer]) -> list[Job | SkipTransfer]:
    """Post a gradient's receive before the job during which it is sent. The transfers keep their order.

    An activation's receive stays: it first waits for the shape, and would hold that job up.
    """
    for index in range(1, len(jobs)):
        if jobs[index].kind == "recv_backward" and jobs[index - 1].kind in COMPUTE_KINDS:
            jobs[index - 1], jobs[index] = jobs[index], jobs[index - 1]
    return jobs
