"""Chooses the strategies for a model and a layout, and refuses what cannot be. Changes nothing and sends nothing."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from strategies.context.strategy import ContextParallel
from strategies.expert.strategy import ExpertParallel
from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.pipeline.strategy import PipelineParallel
from strategies.refusal import Refusal, refuse
from strategies.sharding.base import Reduction
from strategies.sharding.strategy import ShardedDataParallel
from strategies.strategy import Strategy
from strategies.tensor.choice import PlanChooser
from trainer_ext.config.options import ParallelOptions, divisors
from trainer_ext.config.unsupported import refused_fields
from trainer_ext.model.planning.context_access import TransformersAccess
from trainer_ext.model.planning.pipeline_plan import plan_pipeline
from trainer_ext.model.planning.tensor_plan import plan_chooser, plan_tensor
from trainer_ext.model.quantization import quantization_problems, quantized_layers
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.model.trials.tiny_forward import portable_attention
from trainer_ext.upstream.loading import is_split_by_transformers


@dataclass
class ParallelPlan:
    structure: ModelStructure
    options: ParallelOptions
    model_parallel: list[Strategy]  # in the order in which they are applied
    data_parallel: ShardedDataParallel
    problems: list[str] = field(default_factory=list)
    # Other layouts that pass, none with a pipeline, by how a user asks for them: the outputs that are partial there.
    alternatives: dict[str, set[str]] = field(default_factory=dict)

    @property
    def strategies(self) -> list[Strategy]:
        return [*self.model_parallel, self.data_parallel]

    @property
    def pipeline(self) -> PipelineParallel | None:
        return next((each for each in self.model_parallel if isinstance(each, PipelineParallel)), None)

    @property
    def partial_outputs(self) -> dict[str, str]:
        """Flags such as `output_attentions`, and what to use instead."""
        return {name: self.instead(name) for each in self.strategies for name in each.partial_outputs}

    def instead(self, output: str | None = None) -> str:
        """For a refusal that only a step can find. The layouts named also give all of `output`."""
        return _either(
            [name for name, partial in self.alternatives.items() if output not in partial] or ["one process"]
        )


def plan_model(
    model: nn.Module,
    options: ParallelOptions,
    layout: Layout,
    styles: Mapping[str, str] | None = None,
    other_problems: Sequence[str] = (),
    args: Any = None,
    may_refuse: Callable[[Layout], bool] = lambda layout: False,
) -> ParallelPlan:
    """`args` are the training arguments, where there are any. `may_refuse` speaks for the trainer on other layouts."""
    chooser = plan_chooser(ModelStructure.of(model), styles)  # its trial runs once for all layouts
    plan = _plan(chooser, options, layout, args)
    if styles is not None and layout.tensor == 1:
        plan.problems.append("tensor_plan needs tensor_parallel_degree above 1. Set that too, or leave it out.")
    others = functools.partial(_passing_layouts, chooser, layout.world_size, args)
    try:
        refuse([*other_problems, *plan.problems])
    except Refusal as refusal:
        if not (passing := [name for name, _ in others(may_refuse)]):
            raise
        gap = "\n" if "\n" in str(refusal) else " "
        raise Refusal(f"{refusal}{gap}This model and trainer pass these checks with {_either(passing)}.") from None
    if plan.model_parallel:
        without_pipeline = others(lambda other: other.pipeline > 1 or may_refuse(other))
        plan.alternatives = {name: set(other.partial_outputs) for name, other in without_pipeline}
    return plan


def _passing_layouts(
    chooser: PlanChooser, world_size: int, args: Any, may_refuse: Callable[[Layout], bool]
) -> Iterator[tuple[str, ParallelPlan]]:
    """Of each kind of parallelism by itself, those that would not be refused, and how a user asks for them."""
    if world_size == 1:
        return
    degree = divisors(world_size)[1]
    for name, options in {
        'sharding="stage3"': ParallelOptions(sharding="stage3"),
        f"tensor_parallel_degree={degree}": ParallelOptions(tensor_parallel_degree=degree),
        f"pipeline_parallel_degree={degree}": ParallelOptions(pipeline_parallel_degree=degree),
        "plain data parallelism": ParallelOptions(),
    }.items():
        layout = options.resolve(world_size)
        other_args = copy.copy(args)
        if args is not None:
            vars(other_args).update(vars(options))
        if not (may_refuse(layout) or (args is not None and refused_fields(other_args, world_size))):
            plan = _plan(chooser, options, layout, other_args)
            if not plan.problems:
                yield f"{name} alone" if layout.size(layout.model_axes) > 1 else name, plan


def _plan(chooser: PlanChooser, options: ParallelOptions, layout: Layout, args: Any) -> ParallelPlan:
    structure = chooser.structure
    model = chooser.structure.model
    planners: dict[str, Callable[..., Strategy]] = {
        "pipeline": plan_pipeline,
        "tensor": functools.partial(plan_tensor, chooser=chooser),
        "context": _context,
        "expert": lambda structure, options, layout, args: ExpertParallel(structure, layout),
    }
    plan = ParallelPlan(
        structure,
        options,
        [planner(structure, options, layout, args) for axis, planner in planners.items() if layout.size([axis]) > 1],
        ShardedDataParallel(structure, layout, options.sharding, _reduction(model, options, args)),
    )
    plan.problems = _general_problems(model, structure.config, layout)
    if not structure.stacks and (by_layer := [kind for kind in options.offloaded if kind != "optimizer"]):
        plan.problems.append(
            f"offload moves {' and '.join(by_layer)} a layer at a time, and {type(structure.core).__name__} has no "
            "stack of layers (an nn.ModuleList of a class that `_no_split_modules` names). "
            'Use offload="optimizer" alone.'
        )
    if not plan.problems:  # the strategies would find only their symptoms
        plan.problems = [problem for strategy in plan.strategies for problem in strategy.problems]
    return plan


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _context(structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any) -> Strategy:
    def light() -> nn.Module:
        with portable_attention(structure.core):
            return light_copy(structure.core, getattr(args, "device", torch.device("cpu")))

    splits_further = bool(options.sequence_parallel)
    return ContextParallel(structure, layout, light, TransformersAccess, has_sequence_parallel=splits_further)


def _reduction(model: nn.Module, options: ParallelOptions, args: Any) -> Reduction:
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if options.amp_master_grad:
        dtype = torch.float32 if dtypes & {torch.bfloat16, torch.float16} else None
    else:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(getattr(args, "mixed_precision", "no"))
    return Reduction(dtype, int((getattr(args, "ddp_bucket_cap_mb", None) or 25) * 2**20))


def _general_problems(model: nn.Module, config: Any, layout: Layout) -> list[str]:
    problems = []
    if layout.world_size > 1 and len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        problems.append("The model was loaded across devices with device_map. Load it without; the trainer places it.")
    if is_split_by_transformers(model):
        problems.append("The model was split by transformers as it loaded. Load it unsplit; the trainer splits it.")
    if not layout.splits_model:
        return problems
    problems += quantization_problems(model)
    if layout.context > 1 and any(packing.threshold for packing in quantized_layers(model).values()):
        problems.append(
            "LLM.int8 looks for outliers among all tokens, and a context rank sees some. Quantize to 4 bits, or set "
            "llm_int8_threshold=0."
        )
    settings = vars(config) if config is not None else {}
    if layout.sharding * layout.pipeline * layout.context * layout.expert > 1:
        problems += [
            f"With {name}={value}, ranks would skip different layers and wait for each other. Set it to 0."
            for name, value in settings.items()
            if name.endswith("layerdrop") and value
        ]
    return problems
