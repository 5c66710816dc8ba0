"""Refuses a run whose settings need a private part of transformers, accelerate, peft or TRL that has moved."""

from typing import Any

from strategies.mesh.layout import Layout
from trainer_ext.runtime.logs import logger
from trainer_ext.upstream.checks import problems, require
from trainer_ext.upstream.parts import Feature

# A run that needs one of these later is refused then.
_ASKED_FOR_LATER = (Feature.RESUMING, Feature.EXPORT)
# Without one of these a run is only slower.
_FAST_PATHS = (Feature.FUSED_LOSS, Feature.HOST_PADDING, Feature.PIPELINE_CACHE)


def check_features(trainer: Any, layout: Layout) -> None:
    args = trainer.args
    saves = args.save_strategy != "no"
    pushes = saves and args.push_to_hub
    is_needed = {
        Feature.SAVING: saves,
        Feature.PREEMPTION: args.enable_jit_checkpoint,
        Feature.BEST_MODEL: args.load_best_model_at_end,
        Feature.HUB: pushes,
        # With no checkpoint either, the run's result could never be saved.
        Feature.EXPORT: layout.splits_model and (pushes or not saves),
        Feature.LAYERS: layout.splits_model,
        Feature.PIPELINE: layout.pipeline > 1,
        Feature.EXPERT_ADAPTERS: layout.tensor > 1 and _adapts_parameters(trainer.model),
    }
    require(*(feature for feature, needed in is_needed.items() if needed))
    if args.should_log:
        for problem in problems([*_ASKED_FOR_LATER, *_FAST_PATHS]):
            logger.warning(problem)


def _adapts_parameters(model: Any) -> bool:
    """As peft does for the stacked weights of experts."""
    return any(getattr(config, "target_parameters", None) for config in getattr(model, "peft_config", {}).values())
