"""Times a schedule's compute jobs."""

from collections.abc import Sequence

from strategies.costs import JobCosts
from strategies.pipeline.schedule.jobs import Job, Schedule, chunk_ranks, deadlock


def simulate(schedule: Schedule, costs: JobCosts | Sequence[JobCosts]) -> list[list[tuple[float, float]]]:
    """The start and end of every job, each as early as its rank and its input allow. `costs` may be by chunk."""
    rank_of = chunk_ranks(schedule)
    last_chunk = max(rank_of)
    by_chunk = [costs] * (last_chunk + 1) if isinstance(costs, JobCosts) else costs
    times: list[list[tuple[float, float]]] = [[] for _ in schedule]
    # Keyed by (is a gradient, micro-batch, the chunk that produces it).
    ready_at: dict[tuple[bool, int, int], float] = {}
    waiting: dict[tuple[bool, int, int], int] = {}
    runnable = list(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        jobs = schedule[rank]
        done = times[rank]
        now = done[-1][1] if done else 0.0
        while len(done) < len(jobs):
            kind, micro_batch, chunk = jobs[len(done)]
            is_gradient = kind != "forward"
            passes_on = kind != "backward_weight"
            source = chunk + 1 if is_gradient else chunk - 1
            if passes_on and 0 <= source <= last_chunk:
                needed = (is_gradient, micro_batch, source)
                if needed not in ready_at:
                    waiting[needed] = rank
                    break
                now = max(now, ready_at.pop(needed) + by_chunk[source].transfer * (rank_of[source] != rank))
            done.append((now, now := now + getattr(by_chunk[chunk], kind)))
            if passes_on:
                ready_at[produced := (is_gradient, micro_batch, chunk)] = now
                if produced in waiting:
                    runnable.append(waiting.pop(produced))
    if waiting:
        waits_for = {rank: rank_of[source] for (_, _, source), rank in waiting.items()}
        pending: dict[int, Job] = {rank: schedule[rank][len(times[rank])] for rank in sorted(waits_for)}
        raise deadlock(pending, waits_for)
    return times
