"""The parallel settings, and the layout that they and a world size give."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from strategies import registry
from strategies.mesh.layout import RANK_ORDERS, Layout
from strategies.pipeline.schedule.program import build_program, default_schedule
from strategies.refusal import Refusal, refuse
from trainer_ext.config.numbers import schedule_size_problems
from trainer_ext.config.offload import offload_problems, read_offload, words_of

# What the planner chooses or, where it is set, works around.
PLANNED = (
    *("tensor_parallel_degree", "sequence_parallel", "sharding", "sharding_parallel_degree"),
    *("pipeline_parallel_degree", "virtual_pp_degree", "pipeline_schedule_mode", "pipeline_layers"),
    *("context_parallel_degree", "expert_parallel_degree", "hybrid_parallel_topo_order"),
)
_FSDP_STRATEGIES = {
    **dict.fromkeys(("full_shard", "fsdp", "fsdp2"), 'sharding="stage3"'),
    "shard_grad_op": 'sharding="stage2"',
    "no_shard": 'sharding="none"',
    "hybrid_shard": 'sharding="stage3", with the GPUs of one machine as sharding_parallel_degree',
    "hybrid_shard_zero2": 'sharding="stage2", with the GPUs of one machine as sharding_parallel_degree',
}


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class ParallelOptions:
    tensor_parallel_degree: int = _option(-1, "Ranks that split each layer's weights. -1 means 1.")
    pipeline_parallel_degree: int = _option(-1, "Ranks that each hold some of the layers. -1 means 1.")
    sharding: str | None = _option(
        None,
        "What the sharding group splits: stage1 (optimizer state), stage2 (gradients too), stage3 (weights "
        "too) or none. 2 and zero2 also mean stage2.",
    )
    sharding_parallel_degree: int = _option(
        -1, "Ranks in a sharding group. -1 means all that are left where `sharding` is set, else 1."
    )
    virtual_pp_degree: int = _option(-1, "Chunks of layers on each pipeline rank. -1 means 1.")
    pipeline_schedule_mode: str | None = _option(
        None, "A registered schedule. The default is 1F1B, or VPP with several chunks."
    )
    pipeline_layers: list[int] | None = _option(
        None, "The number of layers in each chunk. The default balances them by cost, head included."
    )
    sequence_parallel: bool | None = _option(None, "Split activations by token within the tensor group.")
    tensor_parallel_overlap: bool = _option(
        True, "Run tensor and sequence collectives beside the matrix products. Results keep their bits."
    )
    tensor_parallel_split_forward: bool = _option(
        False,
        "With sequence_parallel, multiply a rank's own tokens while the others' are in transit. Hides more "
        "communication, and may change rounding.",
    )
    skip_padding: bool | None = _option(
        None, "Compute the layers on real tokens alone. None does so where the result is provably the same."
    )
    share_prefixes: bool | None = _option(
        None, "Compute a beginning that rows of a micro-batch share once. None does so where padding is skipped."
    )
    recompute: str | None = _option(
        None, "selective keeps the results of products and attention for backward, and recomputes the rest."
    )
    offload: str | None = _option(
        None, "What waits in host memory: any of optimizer, parameters and activations, joined by commas."
    )
    fused_grad_accumulation: bool = _option(True, "Add each weight gradient straight into its buffer.")
    amp_master_grad: bool = _option(True, "Under bf16 or fp16, accumulate and reduce gradients in fp32.")
    hybrid_parallel_topo_order: str = _option(
        "pp_first",
        "Rank order, outermost first: pp_first is (data, pipeline, sharding, context, tensor) and sharding_first is "
        "(data, sharding, pipeline, context, tensor).",
    )
    auto_parallel: bool = _option(False, "Let the planner choose whatever is left at -1 or None.")
    global_batch_size: int | None = _option(
        None, "Rows in one optimizer step, on any number of ranks. It sets gradient_accumulation_steps."
    )
    async_save: bool = _option(
        False, "Write checkpoints beside the next steps, from a copy of this rank's share in host memory."
    )
    checkpoint_dir: str | None = _option(
        None, "A folder or an fsspec URL, such as s3://bucket/run, for the checkpoints. The default is output_dir."
    )
    absent_rank_timeout: float = _option(
        30.0, "Seconds that rank 0 waits for the others to call a method that needs them all, such as save_model."
    )
    sep_parallel_degree: int = _option(-1, "Another name for context_parallel_degree.")
    context_parallel_degree: int = _option(-1, "Ranks that each hold a run of every row's tokens. -1 means 1.")
    expert_parallel_degree: int = _option(
        -1, "Ranks that each hold some of a layer's experts. It adds none: it divides those of a stage. -1 means 1."
    )

    @classmethod
    def of(cls, args: object) -> Self:
        """The settings that `args` has, and the defaults for the rest."""
        return cls(**{f.name: getattr(args, f.name) for f in fields(ParallelOptions) if hasattr(args, f.name)})

    def resolve(self, world_size: int, num_micro_batches: int = 1, other_problems: list[str] | None = None) -> Layout:
        """Fill in what was left open, unless the planner is to. Raises one error for all that is wrong."""
        if self.auto_parallel:
            return self._with_needs_met(world_size).resolve(world_size, num_micro_batches, other_problems)
        problems = list(other_problems or [])
        degrees = [f.name for f in fields(ParallelOptions) if f.name.endswith("_degree")]
        for name in degrees:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or not (value == -1 or value >= 1):
                problems.append(f"{name}={value!r} is not a degree. Give a whole number from 1 up, or -1.")
                setattr(self, name, -1)
        offloaded = self.offloaded
        try:
            self.sharding = sharding_stage(self.sharding)
        except ValueError as error:
            problems.append(str(error))
            self.sharding = "stage3"  # so that the degrees are still checked as the user meant them
        problems += offload_problems(self.offload, self.sharding)
        self.offload = ",".join(offloaded) or None
        if min(self.sep_parallel_degree, self.context_parallel_degree) > 1 and (
            self.sep_parallel_degree != self.context_parallel_degree
        ):
            problems.append(
                "sep_parallel_degree is another name for context_parallel_degree, and they differ. Give one."
            )
        self.context_parallel_degree = self.degrees(["context"])["context"]
        for name in degrees:
            if name != "sharding_parallel_degree":
                setattr(self, name, max(getattr(self, name), 1))
        if not isinstance(self.absent_rank_timeout, int | float) or not 0 < self.absent_rank_timeout <= 10**6:
            problems.append(f"absent_rank_timeout={self.absent_rank_timeout!r} must be above 0 and at most 10**6 s.")
        self.sequence_parallel = bool(self.sequence_parallel)
        problems += (
            self._fit(world_size) + self._unused_settings() + self._schedule_problems(num_micro_batches, world_size)
        )
        refuse(problems)
        return self.layout_for(world_size)

    def given(self) -> dict[str, Any]:
        """The settings that the planner must keep."""
        values = {name: value for name in PLANNED if (value := getattr(self, name)) not in (-1, None)}
        if self.sep_parallel_degree > 1:
            values["context_parallel_degree"] = self.sep_parallel_degree
        if self.tensor_parallel_split_forward:
            values["sequence_parallel"] = True
        if self.offloaded:
            values["offload"] = self.offloaded
        return values | ({"sharding": sharding_stage(self.sharding)} if "sharding" in values else {})

    def _with_needs_met(self, world_size: int) -> "ParallelOptions":
        """A copy to check for mistakes, in which the open settings are the least that the given ones need."""
        trial = ParallelOptions.of(self)
        least = [*divisors(world_size), 2][1]
        trial.auto_parallel = False
        if trial.tensor_parallel_split_forward and trial.sequence_parallel is None:
            trial.sequence_parallel = True
        if trial.sequence_parallel and trial.tensor_parallel_degree == -1:
            trial.tensor_parallel_degree = least
        if trial.sharding is None and trial.sharding_parallel_degree != -1:
            trial.sharding = "stage3"
        if trial.virtual_pp_degree == -1 and str(trial.pipeline_schedule_mode).lower() == "zbv":
            trial.virtual_pp_degree = 2
        needs_pipeline = trial.pipeline_schedule_mode or trial.pipeline_layers or trial.virtual_pp_degree not in (-1, 1)
        if needs_pipeline and trial.pipeline_parallel_degree == -1:
            trial.pipeline_parallel_degree = least
        trial.pipeline_layers = None  # its length depends on two degrees, so it is checked once they are chosen
        return trial

    def layout_for(self, world_size: int) -> Layout:
        if self.auto_parallel:
            raise Refusal("With auto_parallel=True, the layout is known once the trainer is built. Ask then.")
        degrees: dict[str, Any] = self.degrees(axis for axis in Layout.declared_axes() if axis != "data")
        order = self.hybrid_parallel_topo_order
        on_host = "parameters" in self.offloaded
        data = world_size // math.prod(degrees.values())
        return Layout(data, order=order, on_host=on_host, **degrees, **self.degrees(["expert"]))

    def degrees(self, axes: Iterable[str]) -> dict[str, int]:
        """As far as they are given; any other counts as 1."""
        given = {axis: getattr(self, f"{axis}_parallel_degree") for axis in axes}
        if given.get("context") in (-1, 1):
            given["context"] = self.sep_parallel_degree
        return {axis: degree if isinstance(degree, int) and degree > 1 else 1 for axis, degree in given.items()}

    @property
    def offloaded(self) -> tuple[str, ...]:
        return read_offload(self.offload, self.sharding)

    @property
    def shards(self) -> bool:
        """Also before `resolve`, which reports a `sharding` that means nothing."""
        with contextlib.suppress(ValueError):
            has_ranks = self.sharding_parallel_degree != 1 or self.degrees(["context"])["context"] > 1
            return sharding_stage(self.sharding) is not None and has_ranks
        return True

    def _fit(self, world_size: int) -> list[str]:
        degrees = self.degrees(Layout().model_axes)
        if degrees["context"] == 1:  # most runs have none, and the choices read better without it
            del degrees["context"]
        num_replicas, remainder = divmod(world_size, math.prod(degrees.values()))
        given = " and ".join(f"{axis}_parallel_degree={degree}" for axis, degree in degrees.items())
        if remainder:
            choices = itertools.product(divisors(world_size), repeat=len(degrees))
            fitting = [each for each in choices if world_size % math.prod(each) == 0]
            fitting.sort(key=lambda each: math.dist(each, list(degrees.values())))
            return [
                f"{given} need a multiple of {math.prod(degrees.values())} processes, and there "
                f"{'are' if world_size > 1 else 'is'} {world_size}. "
                f"With {world_size}, ({', '.join(degrees)}) can be {_either(sorted(fitting[:12]))}."
                + (" Start more with torchrun, or with trainer_ext.launch." if world_size == 1 else "")
            ]
        if self.sharding_parallel_degree == -1:
            self.sharding_parallel_degree = num_replicas if self.sharding else 1
        if num_replicas % self.sharding_parallel_degree:
            return [
                f"sharding_parallel_degree={self.sharding_parallel_degree} doesn't divide the {num_replicas} "
                f"replicas that {world_size} processes give with {given}. It can be {_either(divisors(num_replicas))}."
            ]
        if (stage_size := world_size // degrees["pipeline"]) % self.expert_parallel_degree:
            where = " in a pipeline stage" * (degrees["pipeline"] > 1)
            return [
                f"expert_parallel_degree={self.expert_parallel_degree} must divide the number of processes{where}, "
                f"which is {stage_size}. It can be {_either(divisors(stage_size))}."
                + (" Start more with torchrun, or with trainer_ext.launch." if world_size == 1 else "")
            ]
        return []

    def _unused_settings(self) -> list[str]:
        """Settings that would have no effect are mistakes worth hearing of."""
        problems = []
        has_pipeline = self.pipeline_parallel_degree > 1
        pipeline = "pipeline_parallel_degree above 1"
        for name, is_set, is_met, requirement in (
            (
                "sharding_parallel_degree",
                self.sharding_parallel_degree > 1,
                self.sharding,
                'sharding, such as "stage2"',
            ),
            ("virtual_pp_degree", self.virtual_pp_degree > 1, has_pipeline, pipeline),
            ("pipeline_schedule_mode", self.pipeline_schedule_mode, has_pipeline, pipeline),
            ("pipeline_layers", self.pipeline_layers, has_pipeline, pipeline),
            (
                "sequence_parallel",
                self.sequence_parallel,
                self.tensor_parallel_degree > 1,
                "tensor_parallel_degree above 1",
            ),
            (
                "tensor_parallel_split_forward",
                self.tensor_parallel_split_forward,
                self.sequence_parallel,
                "sequence_parallel=True",
            ),
        ):
            if is_set and not is_met:
                problems.append(f"{name}={getattr(self, name)!r} needs {requirement}. Set that too, or leave it out.")
        if self.recompute not in (None, "selective"):
            problems.append(
                f'recompute={self.recompute!r} is unknown. It can be "selective"; activation_checkpointing=True '
                "recomputes everything."
            )
        for name in ("skip_padding", "share_prefixes"):
            if getattr(self, name) not in (None, True, False):
                problems.append(f"{name}={getattr(self, name)!r} must be True, False or None.")
        if self.hybrid_parallel_topo_order not in RANK_ORDERS:
            problems.append(
                f"hybrid_parallel_topo_order={self.hybrid_parallel_topo_order!r} is unknown. "
                f"It can be {_either(list(RANK_ORDERS))}."
            )
        return problems

    def _schedule_problems(self, num_micro_batches: int, world_size: int) -> list[str]:
        stages = self.pipeline_parallel_degree
        chunks = self.virtual_pp_degree
        if stages == 1:
            return []
        num_micro_batches = max(num_micro_batches, 1) if isinstance(num_micro_batches, int) else 1  # refused by name
        if too_large := schedule_size_problems(stages, chunks, num_micro_batches):
            return too_large if stages <= world_size else []  # `_fit` has said what is wrong
        problems = []
        counts = self.pipeline_layers
        if counts is not None and not (
            isinstance(counts, list | tuple)
            and len(counts) == stages * chunks
            and all(isinstance(count, int) for count in counts)
            and min(counts[:-1]) >= 1
            and counts[-1] >= 0
        ):
            problems.append(
                f"pipeline_layers={counts!r} must list {stages * chunks} layer counts, one for each chunk. Each is at "
                "least 1, but for the last, which may hold the head alone."
            )
        self.pipeline_schedule_mode = self.pipeline_schedule_mode or default_schedule(chunks)
        try:
            build_program(self.pipeline_schedule_mode, stages, num_micro_batches, chunks)
        except ValueError as error:
            problems.append(f"pipeline_schedule_mode={self.pipeline_schedule_mode!r}: {error}")
        return problems


def sharding_stage(given: object) -> str | None:
    words = [re.sub(r"^(?:stage|zero)?[-_]?(\d)$", r"stage\1", word) for word in words_of(given) if word != "offload"]
    if not words:
        raise ValueError(f'sharding={given!r} names no stage. Give one, as in "stage3 offload", or set `offload`.')
    if len(set(words)) > 1:
        raise ValueError(f"sharding={given!r} names several stages. Give one; each includes those below it.")
    if words[0] in ("none", "stage0", ""):
        return None
    if words[0] in _FSDP_STRATEGIES:
        raise ValueError(f"sharding={given!r} is FSDP's name. Use {_FSDP_STRATEGIES[words[0]]}.")
    registry.lookup("sharding", words[0])
    return words[0]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _either(choices: list[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
