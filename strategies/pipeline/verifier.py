"""Proves that a schedule is complete, in order, and finishes under NCCL's rules.

The proof takes the strictest reading of those rules: a transfer holds both of its ranks until both have
reached it. Buffering and asynchronous posting only ever let a rank go on sooner.
"""

from collections import defaultdict
from collections.abc import Sequence

from strategies.pipeline.jobs import (
    COMPUTE_KINDS,
    RECEIVE_OF,
    SEND_OF,
    Job,
    Schedule,
    ScheduleError,
    chunk_ranks,
    deadlock,
)

_WHOLE, _SPLIT = ["forward", "backward"], ["forward", "backward_input", "backward_weight"]
_COUNTERPART = RECEIVE_OF | SEND_OF


def verify_compute(schedule: Schedule, num_stages: int, num_micro_batches: int, num_chunks: int) -> None:
    """Each job appears once, on its chunk's rank, after the jobs of that rank which it needs."""
    if len(schedule) != num_stages:
        raise ScheduleError(f"The schedule has {len(schedule)} lists of jobs for {num_stages} ranks.")
    for rank, jobs in enumerate(schedule):
        for job in jobs:
            if not (
                isinstance(job, Job)
                and job.kind in COMPUTE_KINDS
                and 0 <= job.micro_batch < num_micro_batches
                and 0 <= job.chunk < num_stages * num_chunks
            ):
                raise ScheduleError(
                    f"Rank {rank} lists {job!r}. A schedule lists Job(kind, micro_batch, chunk), with a kind "
                    f"among {', '.join(COMPUTE_KINDS)}, a micro-batch below {num_micro_batches} and a chunk "
                    f"below {num_stages * num_chunks}."
                )
    _verify_each_job_once(schedule, num_micro_batches, num_chunks)


def _verify_each_job_once(schedule: Schedule, num_micro_batches: int, num_chunks: int) -> None:
    rank_of = chunk_ranks(schedule)
    for rank, jobs in enumerate(schedule):
        kinds, forwards = defaultdict(list), defaultdict(list)
        for kind, micro_batch, chunk in jobs:
            kinds[micro_batch, chunk].append(kind)
            if kind == "forward":
                forwards[chunk].append(micro_batch)
        chunks = sorted({chunk for _, chunk in kinds})
        if len(chunks) != num_chunks:
            raise ScheduleError(f"Rank {rank} runs the chunks {chunks}, and must run {num_chunks}.")
        for chunk in chunks:
            if rank_of[chunk] != rank:
                raise ScheduleError(
                    f"Chunk {chunk} runs on the ranks {rank} and {rank_of[chunk]}; it must stay on one."
                )
            for micro_batch in range(num_micro_batches):
                if (found := kinds[micro_batch, chunk]) not in (_WHOLE, _SPLIT):
                    raise ScheduleError(
                        f"For micro-batch {micro_batch} of chunk {chunk}, rank {rank} runs {found}. "
                        f"It must run {_WHOLE} or {_SPLIT}, each once and in that order."
                    )
            if forwards[chunk] != sorted(forwards[chunk]):
                raise ScheduleError(
                    f"Chunk {chunk} runs its forwards in the order {forwards[chunk]}. They must count up, so "
                    "that every stage makes the same RNG state for a micro-batch."
                )


def verify_transfers(program: Schedule) -> None:
    """With its transfers, every job finds its input, and every rank reaches its end."""
    rank_of = chunk_ranks(program)
    for rank, jobs in enumerate(program):
        _verify_inputs(rank, jobs, rank_of)

    position, runnable = [0] * len(program), list(range(len(program)))
    while runnable:
        rank = runnable.pop()
        jobs = program[rank]
        while position[rank] < len(jobs):
            kind, micro_batch, chunk = jobs[position[rank]]
            if kind in _COUNTERPART:
                other_kind, step = _COUNTERPART[kind]
                peer = rank_of[chunk + step]
                at = position[peer]
                if at == len(program[peer]) or program[peer][at] != (other_kind, micro_batch, chunk + step):
                    break
                position[peer] += 1
                runnable.append(peer)
            position[rank] += 1
    pending = {rank: jobs[position[rank]] for rank, jobs in enumerate(program) if position[rank] < len(jobs)}
    if pending:
        raise deadlock(pending, {r: rank_of[job.chunk + _COUNTERPART[job.kind][1]] for r, job in pending.items()})


def _verify_inputs(rank: int, jobs: Sequence[Job], rank_of: dict[int, int]) -> None:
    """Follow the tensors through one rank: each is produced or received before its one use."""
    present: set[tuple[bool, int, int]] = set()  # (is a gradient, micro-batch, the chunk that produced it)
    for job in jobs:
        kind, micro_batch, chunk = job
        if kind == "backward_weight":
            continue
        is_gradient = "backward" in kind
        step = -1 if is_gradient else 1
        if kind in SEND_OF:
            present.add((is_gradient, micro_batch, chunk - step))
            continue
        source = chunk if kind in RECEIVE_OF else chunk - step
        if source in rank_of:
            if (is_gradient, micro_batch, source) not in present:
                raise ScheduleError(f"Rank {rank} reaches {job} before its input from chunk {source} is there.")
            present.remove((is_gradient, micro_batch, source))
        if kind not in RECEIVE_OF and chunk + step in rank_of:
            present.add((is_gradient, micro_batch, chunk))
    if present:
        _, micro_batch, chunk = min(present)
        raise ScheduleError(f"Rank {rank} never passes on what chunk {chunk} made of micro-batch {micro_batch}.")
