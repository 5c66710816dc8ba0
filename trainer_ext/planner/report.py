"""The planner's answer: a list that prints as a table, in a terminal and in Jupyter."""

import html
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from strategies.refusal import Refusal
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.profile import Profile, first_sentence
from trainer_ext.planner.search import Estimate, Search
from trainer_ext.planner.usage import Method

_COLUMNS = (
    *("data", "sharding", "context", "tensor", "expert", "pipeline", "batches", "checkpointing"),
    *("weights", "gradients", "optimizer", "activations", "buffers", "GiB", "step", "idle"),
)
_ENGINES = {
    "model": "by the model as it is split",
    "continuous_batching": "by continuous batching on a whole copy on each rank",
    "vllm_colocate": "by vLLM on each rank, which keeps its memory during training",
    "vllm_sleep": "by vLLM on each rank, which sleeps during training",
    "vllm_server": "by a vLLM server that is as fast as one of these devices",
}


@dataclass(frozen=True)
class Plan:
    """One layout and what is predicted of it. Memory is the fullest rank's, in GiB.

    Attributes:
        arguments: Fields of `AutoParallelArguments`, to pass on as keywords.
        data_parallel_degree: The ranks that the other degrees leave over.
        memory_gb: The predicted peak.
        memory_parts_gb: That peak by kind. `buffers` are those of collectives, and temporary tensors.
        step_seconds: The predicted time of a step, which is a lower bound.
        idle_share: The share of a step in which the average rank waits for another pipeline stage.
    """

    arguments: dict[str, Any]  # fields of `AutoParallelArguments`
    data_parallel_degree: int
    memory_gb: float
    memory_parts_gb: dict[str, float]
    step_seconds: float
    idle_share: float

    @classmethod
    def of(cls, estimate: Estimate, other_arguments: dict[str, Any]) -> "Plan":
        choice, memory, timing = estimate
        parts = {name: size / GIB for name, size in memory._asdict().items()}
        return cls(choice.arguments | other_arguments, choice.layout.data, memory.total / GIB, parts, *timing)

    @property
    def flags(self) -> str:
        """All of them, so that they also override a recipe's own layout."""
        words = {name: value for name, value in self.arguments.items() if value is not None}
        words = {"sharding": "none"} | words
        return " ".join(
            f"--{name} {str(value).lower() if isinstance(value, bool) else value}" for name, value in words.items()
        )

    def cells(self) -> list[str]:
        settings = self.arguments
        chunks = f" x{settings['virtual_pp_degree']}" * (settings["virtual_pp_degree"] > 1)
        return [
            str(self.data_parallel_degree),
            f"{settings['sharding_parallel_degree']} {settings['sharding'] or ''}".strip(),
            str(settings["context_parallel_degree"]),
            f"{settings['tensor_parallel_degree']}{' sequence' * settings['sequence_parallel']}",
            str(settings["expert_parallel_degree"]),
            f"{settings['pipeline_parallel_degree']} {settings['pipeline_schedule_mode'] or ''}{chunks}".strip(),
            f"{settings['gradient_accumulation_steps']} of {settings['per_device_train_batch_size']}",
            "yes" if settings["activation_checkpointing"] else "no",
            *(
                f"{size:.{1 if self.memory_gb >= 10 else 2}f}"
                for size in (*self.memory_parts_gb.values(), self.memory_gb)
            ),
            duration(self.step_seconds),
            f"{self.idle_share:.0%}",
        ]


class Plans(list[Plan]):
    """Best first. `stage3` is plain stage 3, to compare with. The table has it whether or not it is among them."""

    def __init__(
        self, plans: Iterable[Plan], title: str, notes: list[str], stage3: Plan | None, limit_gb: float
    ) -> None:
        super().__init__(plans)
        self.stage3 = stage3
        self.limit_gb = limit_gb
        self.title = title
        self.notes = notes

    def _rows(self) -> list[list[str]]:
        """Most models have no experts, and their table no such column."""
        has_experts = any(plan.arguments["expert_parallel_degree"] > 1 for plan in self)
        shown = [name != "expert" or has_experts for name in _COLUMNS]
        plans = [*self, self.stage3] if self.stage3 and self.stage3 not in self else self
        rows = [[*_COLUMNS, ""], *([*plan.cells(), self._remark(plan)] for plan in plans)]
        return [list(itertools.compress(row, [*shown, self.stage3])) for row in rows]

    def _remark(self, plan: Plan) -> str:
        if plan != self.stage3:
            return ""
        return "plain stage 3" + ", won't fit" * (plan.memory_gb > self.limit_gb)

    def __repr__(self) -> str:
        table = text_table(self._rows())
        return "\n".join([self.title, "", *table, "", *self.notes, "", *(plan.flags for plan in self[:1])])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        rows = [tagged("td" if index else "th", row) for index, row in enumerate(self._rows())]
        table = f"<table>{tagged('caption', [self.title])}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        return table + tagged("p", self.notes) + tagged("code", (plan.flags for plan in self[:1]))


def text_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"


def in_words(choice: Choice) -> str:
    layout = choice.layout
    chunks = f", {choice.num_chunks} chunks" * (choice.num_chunks > 1)
    parts = {
        f"data {layout.data}": layout.data > 1 or layout.world_size == 1,
        f"sharding {layout.sharding} ({choice.sharding or 'stage3'})": choice.num_shards > 1,
        f"context {layout.context}": layout.context > 1,
        f"tensor {layout.tensor}{' (sequence parallel)' * choice.splits_tokens}": layout.tensor > 1,
        f"pipeline {layout.pipeline} ({choice.schedule}{chunks})": layout.pipeline > 1,
    }
    extras = " with checkpointing" * choice.recomputes + f" ({', '.join(choice.offload)} offloaded)" * bool(
        choice.offload
    )
    experts = f", experts over {layout.expert}" * (layout.expert > 1)
    return " x ".join(text for text, is_used in parts.items() if is_used) + experts + extras


def method_notes(method: Method) -> list[str]:
    counted = {
        f"frozen models with {method.frozen_share:.2g} times the trained one's weights": method.frozen_share,
        f"{method.rows_per_example} rows for each example": method.rows_per_example > 1,
        "scoring without gradients": method.scoring_passes,
    }
    words = ", ".join(text for text, is_counted in counted.items() if is_counted)
    notes = [f"Counted: {words}."] * bool(words)
    if generation := method.generation:
        engine = _ENGINES[generation.engine]
        notes.append(f"Generation and its cache are counted at {generation.num_new_tokens} new tokens a row, {engine}.")
    return notes


def limit_notes(profile: Profile) -> list[str]:
    if not profile.is_traced:
        return [
            f"Only data parallelism and sharding were tried, as {profile.limits['tensor']}. "
            "Half of the memory is set aside for them, and times are rough."
        ]
    axes = [axis for axis in profile.limits if axis != "sequence" or "tensor" not in profile.limits]
    return [f"Left out: {axis} parallelism. {first_sentence(profile.limits[axis])}." for axis in axes]


def why_nothing_fits(search: Search, batch_for: Callable[[int], int], offers: Sequence[str] = ()) -> Refusal:
    """`batch_for` gives the global batch of another world size. `offers` are the settings that would make it fit."""
    leanest = search.leanest()
    if leanest is None:
        kept = "".join(f", {name}={value!r}" for name, value in search.given.items())
        problem = (
            f"No layout of {search.world_size} ranks suits this model with a global batch of {search.global_batch}"
            f"{kept}. The batch must be a multiple of the micro-batch times the replicas, which are the ranks over the "
            f"tensor, pipeline and context degrees. The first two can be at most {search.profile.max_tensor} and "
            f"{max(len(search.profile.stack), 1)}."
        )
        return Refusal(" ".join([problem, *limit_notes(search.profile)]))
    needed = leanest.memory.total / GIB
    limit = search.memory_limit / GIB
    size = search.smallest_world(batch_for)
    advice = (
        f"The smallest world that fits has {size} ranks."
        if size
        else "No larger world fits either. Shorten the sequences, raise the global batch, or use LoRA."
    )
    generation = search.profile.setting.method.generation
    if generation and generation.engine not in ("model", "vllm_server"):
        size_gib = generation.weight_bytes / GIB
        advice += f" The engine on each rank holds {size_gib:.3g} GiB of weights, which a vLLM server would spare."
    if offers:
        advice = "Each of these fits:\n" + "".join(f"  {line}\n" for line in offers) + advice
    return Refusal(
        f"Nothing fits on {search.world_size} x {search.device.name}. The leanest layout, {in_words(leanest.choice)}, "
        f"needs {needed:.3g} GiB on a rank, which is {needed - limit:.3g} GiB more than the {limit:.3g} usable "
        f"of its {search.device.memory_bytes / GIB:.3g}. {advice}"
    )
