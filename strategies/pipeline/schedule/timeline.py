"""A pipeline step laid out in time, simulated or recorded, and the ways to look at it."""

import html
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from strategies.costs import JobCosts
from strategies.pipeline.schedule.jobs import COMPUTE_KINDS, Job
from strategies.pipeline.schedule.program import build_program, without_garbage_collection
from strategies.pipeline.schedule.simulator import simulate

_LETTERS = {"forward": "F", "backward": "B", "backward_input": "I", "backward_weight": "W"}
_HUES = {"forward": 212, "backward": 145, "backward_input": 178, "backward_weight": 36}


class TimedJob(NamedTuple):
    job: Job
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class Timeline:
    """Each rank's compute jobs. Prints as text, and shows as a picture in Jupyter."""

    title: str
    ranks: list[list[TimedJob]]

    @property
    def duration(self) -> float:
        """From the first job to the end of the last."""
        return max(jobs[-1].end for jobs in self.ranks)

    @property
    def idle_share(self) -> float:
        """The share of the step in which the average rank waits: the bubble."""
        busy = sum(end - start for jobs in self.ranks for _, start, end in jobs)
        return 1 - busy / (self.duration * len(self.ranks))

    @property
    def in_flight(self) -> list[int]:
        """For each rank, the most chunk forwards whose activations it holds at once."""
        peaks = []
        for jobs in self.ranks:
            alive = peak = 0
            for job, _, _ in jobs:
                alive += {"forward": 1, "backward_input": 0}.get(job.kind, -1)
                peak = max(peak, alive)
            peaks.append(peak)
        return peaks

    @property
    def peak_in_flight(self) -> int:
        """The largest of `in_flight`. To compare schedules' memory, divide it by the chunks on a rank."""
        return max(self.in_flight)

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()

    def text(self, width: int = 100) -> str:
        """Wraps at `width` columns. A job on a rank's second, fourth... chunk is in lower case."""
        everything = [timed for jobs in self.ranks for timed in jobs]
        cell = len(str(max(job.micro_batch for job, _, _ in everything))) + 2
        typical = sorted(end - start for _, start, end in everything)[len(everything) // 4]
        scale = cell / (typical or self.duration)
        rows = []
        for jobs in self.ranks:
            row = ""
            order = self._chunk_order(jobs)
            for job, start, end in jobs:
                label = f"{_LETTERS[job.kind]}{job.micro_batch}"
                row = row.ljust(round(start * scale), ".")
                label = label.lower() if order[job.chunk] % 2 else label
                row += label.ljust(round(end * scale) - len(row) - 1, "-") + " "
            rows.append(row.ljust(round(self.duration * scale), "."))
        names = [f"rank {rank}".ljust(len(str(len(rows))) + 6) for rank in range(len(rows))]
        span = max((width - len(names[0])) // cell, 1) * cell
        pages = [
            "\n".join((name + row[left : left + span]).rstrip() for name, row in zip(names, rows, strict=True))
            for left in range(0, max(map(len, rows)), span)
        ]
        legend = ", ".join(f"{_LETTERS[kind]} {kind}" for kind in self._kinds()) + ", . idle"
        return "\n\n".join([self._caption(), *pages, legend])

    def svg(self) -> str:
        """The picture, as the text of an SVG file."""
        left = 56
        top = 34
        row = 26
        width = 940
        scale = width / self.duration
        height = top + row * len(self.ranks) + 30

        def label(x: float, y: float, text: object, anchor: str = "start") -> str:
            return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{html.escape(str(text))}</text>'

        def box(x: float, y: float, size: float, tall: float, kind: str, shade: int = 0) -> str:
            fill = f"hsl({_HUES[kind]},62%,{80 - shade}%)"
            return f'<rect x="{x:.1f}" y="{y}" width="{size:.1f}" height="{tall}" fill="{fill}" stroke="white"/>'

        shapes = ['<rect width="100%" height="100%" fill="white"/>', label(left, 20, self._caption())]
        for rank, jobs in enumerate(self.ranks):
            y = top + rank * row
            order = self._chunk_order(jobs)
            shapes.append(label(left - 8, y + 17, f"rank {rank}", "end"))
            shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="{row}" fill="#eee" stroke="white"/>')
            for job, start, end in jobs:
                x = left + start * scale
                size = (end - start) * scale
                shapes.append(box(x, y, size, row, job.kind, shade=44 * order[job.chunk] // len(order)))
                if size >= 7 * len(str(job.micro_batch)):
                    shapes.append(label(x + size / 2, y + 17, job.micro_batch, "middle"))
        for index, kind in enumerate(self._kinds()):
            x = left + 140 * index
            shapes += [box(x, height - 20, 12, 12, kind), label(x + 17, height - 10, kind)]
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 8} {height}" '
            f'width="{left + width + 8}" font-family="sans-serif" font-size="12">\n' + "\n".join(shapes) + "\n</svg>\n"
        )

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto or chrome://tracing. Times are read as seconds."""
        events = [
            {"name": str(job), "cat": job.kind, "ph": "X", "pid": 0, "tid": rank}
            | {"ts": start * 1e6, "dur": (end - start) * 1e6}
            for rank, jobs in enumerate(self.ranks)
            for job, start, end in jobs
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def _caption(self) -> str:
        return f"{self.title}: {self.idle_share:.1%} idle, at most {self.peak_in_flight} forwards in flight on a rank"

    def _kinds(self) -> list[str]:
        used = {job.kind for jobs in self.ranks for job, _, _ in jobs}
        return [kind for kind in COMPUTE_KINDS if kind in used]

    @staticmethod
    def _chunk_order(jobs: list[TimedJob]) -> dict[int, int]:
        return {chunk: index for index, chunk in enumerate(sorted({job.chunk for job, _, _ in jobs}))}


@without_garbage_collection()
def simulate_schedule(name: str, num_stages: int, num_micro_batches: int, num_chunks: int = 1) -> Timeline:
    """Prove a registered schedule free of deadlock, and time it with equal costs and free transfers.

    Raises a `ValueError` that says what is wrong with a schedule that fails the proof.

    Args:
        name: Such as `1F1B` or `ZBV`.
        num_stages: The pipeline's ranks.
        num_micro_batches: Those of one step.
        num_chunks: The chunks on each rank, which is `virtual_pp_degree`.
    """
    if min(num_stages, num_micro_batches, num_chunks) < 1:
        raise ValueError(
            f"Stages, micro-batches and chunks must each be at least 1, not {num_stages}, "
            f"{num_micro_batches} and {num_chunks}."
        )
    program = build_program(name, num_stages, num_micro_batches, num_chunks)
    schedule = [[job for job in jobs if isinstance(job, Job) and job.kind in COMPUTE_KINDS] for jobs in program]
    ranks = [
        [TimedJob(job, *span) for job, span in zip(jobs, spans, strict=True)]
        for jobs, spans in zip(schedule, simulate(schedule, JobCosts()), strict=True)
    ]
    return Timeline(name, ranks)
