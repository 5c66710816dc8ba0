"""Chooses the strategies for a model and a layout, and refuses what cannot be. Changes nothing and sends nothing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from strategies.conv.layers import is_convolutional
from strategies.conv.strategy import WidthParallel
from strategies.layout import Layout
from strategies.pipeline.strategy import PipelineParallel
from strategies.refusal import refuse
from strategies.sharding.base import Reduction
from strategies.sharding.strategy import ShardedDataParallel
from strategies.stack import ModelStructure
from strategies.strategy import Strategy
from strategies.tensor.plan import known_styles
from strategies.tensor.strategy import TensorParallel
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.trial import trial_forward


@dataclass
class ParallelPlan:
    structure: ModelStructure
    options: ParallelOptions
    model_parallel: list[Strategy]  # in the order in which they are applied
    data_parallel: ShardedDataParallel

    @property
    def strategies(self) -> list[Strategy]:
        return [*self.model_parallel, self.data_parallel]

    @property
    def pipeline(self) -> PipelineParallel | None:
        return next((each for each in self.model_parallel if isinstance(each, PipelineParallel)), None)

    @property
    def partial_outputs(self) -> dict[str, str]:
        return {name: instead for each in self.strategies for name, instead in each.partial_outputs.items()}


def plan_model(
    model: nn.Module,
    options: ParallelOptions,
    layout: Layout,
    styles: Mapping[str, str] | None = None,
    other_problems: Sequence[str] = (),
    args: Any = None,
) -> ParallelPlan:
    """`args` are the training arguments, where there are any."""
    structure = ModelStructure.of(model)
    planners: dict[str, Callable[..., Strategy]] = {
        "pipeline": _pipeline,
        "tensor": functools.partial(_tensor, styles=styles),
    }
    plan = ParallelPlan(
        structure,
        options,
        [planner(structure, options, layout, args) for axis, planner in planners.items() if layout.size([axis]) > 1],
        ShardedDataParallel(structure, layout, options.sharding, _reduction(model, options, args)),
    )
    problems = [*other_problems, *_general_problems(model, structure.config, layout)]
    if styles is not None and layout.tensor == 1:
        problems.append("tensor_plan needs tensor_parallel_degree above 1. Set that too, or leave it out.")
    refuse(problems + [problem for strategy in plan.strategies for problem in strategy.problems])
    return plan


def _pipeline(structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any) -> Strategy:
    return PipelineParallel(
        structure,
        layout.pipeline,
        functools.partial(trial_forward, structure),
        schedule=options.pipeline_schedule_mode or "1F1B",
        chunks_per_stage=options.virtual_pp_degree,
        layer_counts=options.pipeline_layers,
        min_last=int(bool(options.sequence_parallel)),
        num_micro_batches=getattr(args, "gradient_accumulation_steps", 1),
    )


def _tensor(
    structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any, styles: Mapping[str, str] | None
) -> Strategy:
    shared = {"splits_tokens": bool(options.sequence_parallel), "overlaps": options.tensor_parallel_overlap}
    if not known_styles(structure.base, styles) and is_convolutional(structure.core):
        return WidthParallel(structure, layout, compiles=getattr(args, "torch_compile", False), **shared)
    return TensorParallel(
        structure, layout.tensor, styles, splits_forward=options.tensor_parallel_split_forward, **shared
    )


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
    if getattr(model, "is_distributed_loading_by_transformers", False):
        problems.append("The model was split by transformers as it loaded. Load it unsplit; the trainer splits it.")
    if not layout.splits_model:
        return problems
    if getattr(model, "is_quantized", False):
        problems.append("Quantized weights cannot be split. Load the model unquantized, or use data parallelism alone.")
    settings = vars(config) if config is not None else {}
    if layout.sharding * layout.pipeline > 1:
        problems += [
            f"With {name}={value}, ranks would skip different layers and wait for each other. Set it to 0."
            for name, value in settings.items()
            if name.endswith("layerdrop") and value
        ]
    return problems
