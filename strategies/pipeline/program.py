"""From a schedule's name to what the executor runs: its jobs, with transfers, proved."""

import contextlib
import gc
from collections.abc import Iterator

from strategies.pipeline.jobs import Schedule
from strategies.pipeline.transfers import add_transfers
from strategies.pipeline.verifier import verify_compute, verify_transfers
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
def build_program(name: str, num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    schedule = [list(jobs) for jobs in lookup("schedule", name)(num_stages, num_micro_batches, num_chunks)]
    return prove(schedule, num_stages, num_micro_batches, num_chunks)


def prove(schedule: Schedule, num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """The schedule with its transfers. Raises if it is incomplete or could deadlock."""
    verify_compute(schedule, num_stages, num_micro_batches, num_chunks)
    program = add_transfers(schedule)
    verify_transfers(program)
    return program
