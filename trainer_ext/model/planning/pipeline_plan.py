"""Plans a pipeline for a transformers model."""

import functools
import math
from typing import Any

import torch

from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.pipeline.strategy import PipelineParallel
from strategies.strategy import Strategy
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.trials.tiny_forward import trial_forward
from trainer_ext.upstream import activation_checkpointing, modeling

_STATE_SHARE = 0.6


def _may_halve(options: ParallelOptions, layout: Layout, args: Any) -> bool:
    """Whatever splits, gathers, compiles or recomputes a layer takes it as one thing, and so does the planner."""
    is_wrapped = options.sharding or options.offloaded or options.recompute or options.auto_parallel
    is_wrapped = is_wrapped or getattr(args, "torch_compile", False) or activation_checkpointing.is_asked_for(args)
    return not is_wrapped and layout.size(layout.model_axes) == layout.pipeline and layout.sharding * layout.expert == 1


def _max_bytes(options: ParallelOptions, layout: Layout, args: Any) -> float:
    """For a stage's state, before it is split further. The rest of a GPU is left for activations."""
    device = getattr(args, "device", torch.device("cpu"))
    if device.type != "cuda" or options.offloaded:
        return math.inf
    num_sharing = layout.tensor * max(layout.sharding, layout.expert)
    return _STATE_SHARE * torch.cuda.get_device_properties(device).total_memory * num_sharing


def plan_pipeline(structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any) -> Strategy:
    return PipelineParallel(
        structure,
        layout.pipeline,
        functools.partial(trial_forward, structure),
        schedule=options.pipeline_schedule_mode or "1F1B",
        chunks_per_stage=options.virtual_pp_degree,
        layer_counts=options.pipeline_layers,
        min_last=int(bool(options.sequence_parallel) or layout.context > 1),
        num_micro_batches=getattr(args, "gradient_accumulation_steps", 1),
        collected=modeling.collected_outputs,
        may_halve=_may_halve(options, layout, args) and not activation_checkpointing.is_on(structure.core),
        max_bytes=_max_bytes(options, layout, args),
    )
