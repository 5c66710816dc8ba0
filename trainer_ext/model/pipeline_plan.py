"""Plans a pipeline for a transformers model."""

import functools
from typing import Any

from transformers.utils import output_capturing

from strategies.layout import Layout
from strategies.pipeline.strategy import PipelineParallel
from strategies.stack import ModelStructure
from strategies.strategy import Strategy
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.trial import trial_forward


def _collected() -> dict[str, list[Any]]:
    """Where transformers' hooks collect hidden states, router logits and the like for the running model."""
    collected = output_capturing._active_collector.get() or {}
    return {name: each for name, each in collected.items() if isinstance(each, list)}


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
        collected=_collected,
    )
