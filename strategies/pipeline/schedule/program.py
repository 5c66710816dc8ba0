"""From a schedule's name to what the executor runs: its jobs, with transfers, proved."""

import contextlib
import gc
from collections.abc import Collection, Iterator
from typing import Any

from strategies.pipeline.schedule.jobs import Job, Program, Schedule, counterpart
from strategies.pipeline.schedule.transfers import add_transfers
from strategies.pipeline.schedule.verifier import verify_compute, verify_transfers
from strategies.registry import lookup


def default_schedule(num_chunks: int) -> str:
    return "1F1B" if num_chunks == 1 else "VPP"


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A million small tuples and no cycles: the collector would take half the time, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def build_program(
    name: str, num_stages: int, num_micro_batches: int, num_chunks: int, skips: Collection[tuple[int, int]] = ()
) -> Program:
    schedule = [list(jobs) for jobs in lookup("schedule", name)(num_stages, num_micro_batches, num_chunks)]
    return prove(schedule, num_stages, num_micro_batches, num_chunks, skips)


def prove(
    schedule: Schedule,
    num_stages: int,
    num_micro_batches: int,
    num_chunks: int,
    skips: Collection[tuple[int, int]] = (),
) -> Program:
    """The schedule with its transfers. Raises if it is incomplete or could deadlock."""
    verify_compute(schedule, num_stages, num_micro_batches, num_chunks)
    program = add_transfers(schedule, skips)
    verify_transfers(program)
    return program


def forward_tick(rank_of: dict[int, int], rank: int, tick: int, micro_batches: range) -> list[Job]:
    """One clock tick of a pipeline without backward: chunk c runs micro-batch `tick - c`, and then all send.

    The transfers go in the chunks' order on every rank, and nothing is left open between two ticks.
    """
    forwards = [Job("forward", tick - chunk, chunk) for chunk in sorted(rank_of) if tick - chunk in micro_batches]
    sends = [
        job._replace(kind="send_forward")
        for job in forwards
        if rank_of.get(job.chunk + 1, rank_of[job.chunk]) != rank_of[job.chunk]
    ]
    transfers: list[Any] = [each for send in sends for each in (send, counterpart(send))]
    return [job for job in (*forwards, *transfers) if rank_of[job.chunk] == rank]
