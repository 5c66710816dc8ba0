"""A candidate layout with its batch and its schedule, and what that schedule makes each rank hold."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from strategies.mesh.layout import ExpertLayout, Layout
from strategies.pipeline.schedule import builtin
from strategies.pipeline.schedule.jobs import Schedule, chunk_ranks
from strategies.pipeline.schedule.program import prove
from strategies.registry import lookup
from strategies.sharding.base import SHARD_AXES
from trainer_ext.config.options import ParallelOptions


@dataclass(frozen=True)
class Choice:
    layout: Layout
    num_rows: int  # of a micro-batch
    num_micro_batches: int
    sharding: str | None = None
    splits_tokens: bool = False
    recomputes: bool = False
    num_chunks: int = 1  # on each rank
    schedule: str = "1F1B"  # of one stage too, where it is a forward and a backward in turn
    layer_counts: tuple[int, ...] | None = None
    offload: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: ParallelOptions, layout: Layout, num_rows: int, count: int, recomputes: bool) -> "Choice":
        """`options` are resolved."""
        pipeline = options.virtual_pp_degree, options.pipeline_schedule_mode or cls.schedule
        counts = tuple(options.pipeline_layers or ()) or None
        splits_tokens = bool(options.sequence_parallel)
        offload = options.offloaded
        return cls(layout, num_rows, count, options.sharding, splits_tokens, recomputes, *pipeline, counts, offload)

    @property
    def arguments(self) -> dict[str, Any]:
        """As fields of `AutoParallelArguments`."""
        layout = self.layout
        return {
            "tensor_parallel_degree": layout.tensor,
            "sequence_parallel": self.splits_tokens,
            "context_parallel_degree": layout.context,
            "expert_parallel_degree": layout.expert,
            "pipeline_parallel_degree": layout.pipeline,
            "virtual_pp_degree": self.num_chunks,
            "pipeline_schedule_mode": self.schedule if layout.pipeline > 1 else None,
            "sharding": self.sharding,
            "sharding_parallel_degree": layout.sharding,
            "per_device_train_batch_size": self.num_rows,
            "gradient_accumulation_steps": self.num_micro_batches,
            "activation_checkpointing": self.recomputes,
        } | ({"offload": ",".join(self.offload)} if self.offload else {})

    @functools.cached_property
    def of_experts(self) -> "Choice | None":
        """As the experts' weights see it, where that differs."""
        is_apart = self.layout.expert > 1 and not isinstance(self.layout, ExpertLayout)
        return replace(self, layout=self.layout.of_experts()) if is_apart else None

    @property
    def num_shards(self) -> int:
        return self.layout.size(SHARD_AXES) if self.sharding or "parameters" in self.offload else 1

    @property
    def num_copies(self) -> int:
        """Of each shard. Their ranks sum its gradient once a step."""
        return self.layout.size(self.layout.gradient_axes) // self.num_shards

    @functools.cached_property
    def summary(self) -> "ScheduleSummary":
        """Once a pipeline is full its pattern repeats, so a few rounds stand for a long step."""
        num_stages = self.layout.pipeline
        count = self.num_micro_batches
        shortened = min(count, 3 * num_stages + count % num_stages)
        return _summarize(lookup("schedule", self.schedule), num_stages, shortened, self.num_chunks)

    def stride(self, axis: str) -> int:
        """How many ranks apart neighbours on `axis` are."""
        return self.layout.rank_at(None, **{axis: 1})


class Moment(NamedTuple):
    """A rank is about to run a backward. Counts are of micro-batches, for each of its chunks."""

    running: int  # the place of that backward's chunk among the rank's
    has_gradients: bool
    num_saved: tuple[int, ...]
    num_deferred: tuple[int, ...]


class ScheduleSummary:
    def __init__(self, schedule: Schedule, num_micro_batches: int) -> None:
        self.schedule = schedule
        self.num_micro_batches = num_micro_batches
        self.rank_of = chunk_ranks(schedule)
        self.chunks_of = [sorted({job.chunk for job in jobs}) for jobs in schedule]
        self.defers = any(job.kind == "backward_weight" for job in schedule[-1])
        self._moments: dict[int, set[Moment]] = {}

    def moments(self, rank: int) -> set[Moment]:
        if rank not in self._moments:
            chunks = self.chunks_of[rank]
            moments = set()
            has_gradients = False
            saved: Counter[int] = Counter()
            deferred: Counter[int] = Counter()
            for kind, _, chunk in self.schedule[rank]:
                if kind != "forward":
                    counts = (tuple(table[each] for each in chunks) for table in (saved, deferred))
                    moments.add(Moment(chunks.index(chunk), has_gradients, *counts))
                saved[chunk] += {"forward": 1, "backward_weight": 0}.get(kind, -1)
                deferred[chunk] += {"backward_input": 1, "backward_weight": -1}.get(kind, 0)
                has_gradients |= kind in ("backward", "backward_weight")
            self._moments[rank] = moments
        return self._moments[rank]


@functools.lru_cache(maxsize=1024)
def _summarize(schedule: Any, num_stages: int, num_micro_batches: int, num_chunks: int) -> ScheduleSummary:
    jobs = [list(each) for each in schedule(num_stages, num_micro_batches, num_chunks)]
    if getattr(schedule, "__module__", None) != builtin.__name__:  # the tests prove ours at every size
        prove(jobs, num_stages, num_micro_batches, num_chunks)
    return ScheduleSummary(jobs, num_micro_batches)
