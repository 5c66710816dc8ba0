"""Proves that a schedule is complete, in order, and finishes under NCCL's rules.

The proof takes the strictest reading of those rules: a transfer holds both of its ranks until both have
reached it. Buffering and asynchronous posting only ever let a rank go on sooner.

A compute job may also hold a rank until the other ranks of its stage have reached it, in every replica, since its
layers run collectives. `verify_transfers` finds an order in which one pipeline finishes. If all pipelines have one
program, they can follow that order side by side, and so reach each compute job together. `verify_alike` checks that.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from strategies.pipeline.schedule.jobs import (
    COMPUTE_KINDS,
    RECEIVE_OF,
    SEND_OF,
    Job,
    Program,
    Schedule,
    ScheduleError,
    SkipTransfer,
    chunk_ranks,
    counterpart,
    deadlock,
)

_WHOLE = ["forward", "backward"]
_SPLIT = ["forward", "backward_input", "backward_weight"]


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
        kinds = defaultdict(list)
        forwards = defaultdict(list)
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


def verify_transfers(program: Program) -> None:
    """With its transfers, every job finds its input, and every rank reaches its end."""
    rank_of = chunk_ranks(program)
    for rank, jobs in enumerate(program):
        _verify_inputs(rank, jobs, rank_of)

    position = [0] * len(program)
    runnable = list(range(len(program)))
    while runnable:
        rank = runnable.pop()
        jobs = program[rank]
        while position[rank] < len(jobs):
            if (job := jobs[position[rank]]).kind not in COMPUTE_KINDS:
                other = counterpart(job)
                peer = rank_of[other.chunk]
                at = position[peer]
                if at == len(program[peer]) or program[peer][at] != other:
                    break
                position[peer] += 1
                runnable.append(peer)
            position[rank] += 1
    pending = {rank: jobs[position[rank]] for rank, jobs in enumerate(program) if position[rank] < len(jobs)}
    if pending:
        raise deadlock(pending, {rank: rank_of[counterpart(job).chunk] for rank, job in pending.items()})


def verify_alike(programs: Sequence[Program]) -> None:
    """`programs` are those that the ranks of the world have built, each for itself."""
    for rank, program in enumerate(programs):
        for stage, pair in enumerate(zip(programs[0], program, strict=True)):
            for first, other in itertools.zip_longest(*pair):
                if first != other:
                    raise ScheduleError(
                        f"The schedule differs between ranks: for stage {stage}, rank 0 lists {first} where rank "
                        f"{rank} lists {other}. They would wait for each other for ever. Make it depend on its "
                        "arguments alone."
                    )


def _verify_inputs(rank: int, jobs: Sequence[Job | SkipTransfer], rank_of: dict[int, int]) -> None:
    """Follow the tensors through one rank: each is produced or received before its one use."""
    present: set[tuple[bool, int, int]] = set()  # (is a gradient, micro-batch, the chunk that produced it)
    _verify_skip_transfers(rank, jobs)
    for job in jobs:
        if isinstance(job, SkipTransfer) or job.kind == "backward_weight":
            continue
        kind, micro_batch, chunk = job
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


def _verify_skip_transfers(rank: int, jobs: Sequence[Job | SkipTransfer]) -> None:
    """A send follows the job that makes its tensors. A receive follows the job that tells their shapes, and comes
    before the one that uses them."""
    if not any(isinstance(job, SkipTransfer) for job in jobs):
        return
    done: set[tuple[str, int, int]] = set()
    for job in jobs:
        if not isinstance(job, SkipTransfer):
            done.add((job.kind.removesuffix("_input"), job.micro_batch, job.chunk))
            continue
        _, micro_batch, chunk, _ = job
        used_by = job.kind.partition("_")[2], micro_batch, chunk
        if job.kind in RECEIVE_OF:
            is_in_place = used_by in done
        else:
            shape_sources = [("forward", micro_batch, chunk)]
            if job.kind == "recv_forward":
                shape_sources = [("recv_forward", micro_batch, chunk), ("forward", micro_batch, chunk - 1)]
            is_in_place = used_by not in done and not done.isdisjoint(shape_sources)
        if not is_in_place:
            raise ScheduleError(f"Rank {rank} reaches {job} out of turn.")
