"""Plans a pipeline for a transformers model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from strategies.layout import Layout
from strategies.pipeline.strategy import PipelineParallel
from strategies.refusal import Refusal
from strategies.stack import ModelStructure
from strategies.strategy import Strategy
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.trial import trial_forward


@contextlib.contextmanager
def _pipeline_trial(structure: ModelStructure) -> Iterator[Callable[[], Any]]:
    """Names a model's own use of hidden states, of which the trial would see only the effect."""

    def check(module: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("output_hidden_states"):
            raise Refusal("its own forward asks for output_hidden_states, and a stage has only its own layers'")

    if getattr(structure.config, "output_hidden_states", False):
        raise Refusal("its configuration sets output_hidden_states, and a stage has only its own layers'")
    with contextlib.ExitStack() as hooks, trial_forward(structure) as forward:
        for module in structure.model.modules():
            if isinstance(module, PreTrainedModel) and structure.stacks[0] in module.modules():
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        yield forward


def plan_pipeline(structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any) -> Strategy:
    return PipelineParallel(
        structure,
        layout.pipeline,
        functools.partial(_pipeline_trial, structure),
        schedule=options.pipeline_schedule_mode or "1F1B",
        chunks_per_stage=options.virtual_pp_degree,
        layer_counts=options.pipeline_layers,
        min_last=int(bool(options.sequence_parallel) or layout.context > 1),
        num_micro_batches=getattr(args, "gradient_accumulation_steps", 1),
    )
