"""The built-in schedules. Each returns every rank's compute jobs, for any number of micro-batches.

`num_chunks` counts the chunks on one rank. Unless a schedule says otherwise, rank r holds the chunks
r, r + num_stages, r + 2 * num_stages and so on.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from strategies.mesh.layout import split_evenly
from strategies.pipeline.schedule.jobs import Job, Schedule, ScheduleError
from strategies.registry import register


@register("schedule", "GPipe")
@register("schedule", "FThenB")
def forward_then_backward(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """All forwards, then all backwards. Every micro-batch's activations are alive at once."""
    everything = num_micro_batches * num_chunks
    return [_alternate(rank, num_stages, num_micro_batches, num_chunks, everything) for rank in range(num_stages)]


@register("schedule", "1F1B")
def one_forward_one_backward(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """Just enough forwards to fill the pipeline, then one of each in turn."""
    _require_chunks("1F1B", num_chunks, 1, instead="VPP")
    return [_alternate(rank, num_stages, num_micro_batches, 1, num_stages - 1 - rank) for rank in range(num_stages)]


@register("schedule", "Eager1F1B")
def eager_one_forward_one_backward(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """1F1B with twice the warm-up, so that a transfer has a whole job to hide behind."""
    _require_chunks("Eager1F1B", num_chunks, 1, instead="VPP")
    return interleaved(num_stages, num_micro_batches, 1)


@register("schedule", "VPP")
def interleaved(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """Rounds of micro-batches visit a rank's chunks in turn, which divides the bubble by their number."""
    lap = (num_chunks - 1) * len(_rounds(num_stages, num_micro_batches)[0])
    return [
        _alternate(rank, num_stages, num_micro_batches, num_chunks, lap + 2 * (num_stages - 1 - rank))
        for rank in range(num_stages)
    ]


@register("schedule", "ZBH1")
def zero_bubble(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """1F1B whose weight gradients wait, to fill the idle time at the end."""
    _require_chunks("ZBH1", num_chunks, 1, instead="ZBVPP")
    return _defer_weights(one_forward_one_backward(num_stages, num_micro_batches, 1))


@register("schedule", "ZBVPP")
def zero_bubble_interleaved(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """VPP whose weight gradients wait, to fill the idle time at the end."""
    lap = (num_chunks - 1) * len(_rounds(num_stages, num_micro_batches)[0])
    return _defer_weights(
        [
            _alternate(rank, num_stages, num_micro_batches, num_chunks, lap + num_stages - 1 - rank)
            for rank in range(num_stages)
        ]
    )


@register("schedule", "ZBV")
def zero_bubble_v(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """The model runs down the ranks and back up, so rank 0 holds both the embedding and the head."""
    _require_chunks("ZBV", num_chunks, 2, instead="ZBVPP")
    # The pattern needs a full pipeline. Leaving jobs out of an order that finishes keeps it finishing.
    count = max(num_micro_batches, 2 * num_stages - 1)
    schedule = []
    for rank in range(num_stages):
        down = rank
        up = 2 * num_stages - 1 - rank
        below = num_stages - rank
        f_down = ("forward", down)
        b_down = ("backward_input", down)
        w_down = ("backward_weight", down)
        f_up = ("forward", up)
        b_up = ("backward_input", up)
        w_up = ("backward_weight", up)
        pattern = (
            [f_down] * (2 * below - 1)
            + [f_up, f_down] * rank
            + [f_up, b_up, w_up] * below
            + [f_down, b_down, w_down, f_up, b_up, w_up] * (count - num_stages)
            + [b_down, b_up] * rank
            + [b_down, w_down] * below
            + [w_up, w_down] * rank
        )
        numbers = {step: iter(range(len(pattern))) for step in set(pattern)}
        jobs = (Job(kind, next(numbers[kind, chunk]), chunk) for kind, chunk in pattern)
        schedule.append([job for job in jobs if job.micro_batch < num_micro_batches])
    return schedule


@register("schedule", "DualPipeV")
def dual_pipe_v(num_stages: int, num_micro_batches: int, num_chunks: int) -> Schedule:
    """ZBV's placement. Backwards are split only while the pipeline fills and drains."""
    _require_chunks("DualPipeV", num_chunks, 2, instead="ZBVPP")
    count = max(num_micro_batches, 2 * num_stages)
    schedule = []
    for rank in range(num_stages):
        down = rank
        up = 2 * num_stages - 1 - rank
        below = num_stages - 1 - rank
        f_down = ("forward", down)
        b_down = ("backward", down)
        i_down = ("backward_input", down)
        f_up = ("forward", up)
        b_up = ("backward", up)
        i_up = ("backward_input", up)
        weights = ("backward_weight", -1)
        pattern = (
            [f_down] * (2 * below)
            + [f_down, f_up] * (rank + 1)
            + [i_up, weights, f_up] * below
            + [f_down, b_up, f_up, b_down] * (count - num_stages - below)
            + [b_up, f_up, b_down] * below
            + ([b_up, b_down] * (rank + 1))[: rank + 1]
            + ([i_up, i_down] * (rank + 1))[rank + 1 :]
            + [weights, i_down] * below
            + [weights] * (rank + 1)
        )
        schedule.append([job for job in _numbered(pattern) if job.micro_batch < num_micro_batches])
    return schedule


def _numbered(pattern: list[tuple[str, int]]) -> Iterator[Job]:
    """Each chunk's forwards count up, and so do its backwards. A `backward_weight` completes the oldest open one."""
    numbers: dict[tuple[bool, int], Iterator[int]] = defaultdict(itertools.count)
    waiting: deque[Job] = deque()
    for kind, chunk in pattern:
        if kind == "backward_weight":
            yield waiting.popleft()._replace(kind=kind)
            continue
        yield (job := Job(kind, next(numbers[kind == "forward", chunk]), chunk))
        if kind == "backward_input":
            waiting.append(job)


def _rounds(num_stages: int, num_micro_batches: int) -> list[range]:
    """A short last round can deadlock, so the remainder is spread over the full ones."""
    return split_evenly(num_micro_batches, max(1, num_micro_batches // num_stages))


def _alternate(rank: int, num_stages: int, num_micro_batches: int, num_chunks: int, num_warmup: int) -> list[Job]:
    """`num_warmup` forwards, then a forward and a backward in turn, then the remaining backwards."""
    chunks = range(rank, num_stages * num_chunks, num_stages)
    batch_infos = _rounds(num_stages, num_micro_batches)
    forwards = [Job("forward", index, chunk) for info in batch_infos for chunk in chunks for index in info]
    backwards = [Job("backward", index, chunk) for info in batch_infos for chunk in chunks[::-1] for index in info]
    steady = list(zip(forwards[num_warmup:], backwards, strict=False))
    return forwards[:num_warmup] + [job for pair in steady for job in pair] + backwards[len(steady) :]


def _defer_weights(schedule: Schedule) -> Schedule:
    """Split each backward. Rank r lets r weight gradients wait: it has that much idle time at the end."""
    result = []
    for rank, jobs in enumerate(schedule):
        split: list[Job] = []
        waiting: deque[Job] = deque()
        for job in jobs:
            if job.kind == "forward":
                split.append(job)
                continue
            split.append(Job("backward_input", job.micro_batch, job.chunk))
            waiting.append(Job("backward_weight", job.micro_batch, job.chunk))
            if len(waiting) > rank:
                split.append(waiting.popleft())
        result.append([*split, *waiting])
    return result


def _require_chunks(name: str, num_chunks: int, required: int, instead: str) -> None:
    if num_chunks != required:
        raise ScheduleError(
            f"{name} runs {required} chunk{'s' * (required > 1)} on each rank, not {num_chunks}. "
            f"Set virtual_pp_degree={required}, or use {instead}, which takes any number."
        )
