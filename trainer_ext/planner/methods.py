"""What TRL's training methods add to a step: rows, passes without gradients, and frozen models."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from strategies.refusal import refuse
from trainer_ext.planner.models import build, read_config
from trainer_ext.planner.usage import Method
from trainer_ext.upstream.trl_rules import TrlRules
from trainer_ext.weights.state import has_adapters

METHODS = ("sft", "dpo", "grpo")
_ON_PAIRS = {"DPOTrainer", "ORPOTrainer", "RewardTrainer"}
_ON_FULL_LOGITS = {"ORPOTrainer", "GKDTrainer"}


def method_named(name: str, model: nn.Module) -> Method:
    """With a reference. A model with adapters is its own, once they are off."""
    refuse([f"method={name!r} is not one of {', '.join(METHODS)}."] * (name not in METHODS))
    if name == "sft":
        return Method()
    return Method(
        rows_per_example=2 if name == "dpo" else 1,
        scoring_passes=1,
        frozen_share=0 if has_adapters(model) else 1,
        generates=name == "grpo",
        has_fused_head=True,
    )


def method_of(trainer: Any, model: nn.Module, inputs: Mapping[str, Any]) -> Method:
    """Of a trainer that is being built from `inputs`."""
    trl = TrlRules(trainer)
    args = trainer.args
    if trl.config_class is None:
        return Method()
    is_precomputed = getattr(args, "precompute_ref_log_probs", False)
    has_penalty = trl.names & {"GRPOTrainer", "RLOOTrainer"} and args.beta != 0
    uses_reference = bool(trl.names & {"DPOTrainer", "KTOTrainer"} or has_penalty) and not is_precomputed
    given = inputs.get("ref_model")
    reference = given if given is not None else model if uses_reference and not has_adapters(model) else None
    teachers = inputs.get("teacher_model")
    teachers = teachers.values() if isinstance(teachers, Mapping) else [teachers]
    scorers = [*teachers, *vars(trainer).get("reward_funcs", ())]
    scorers_share = sum(map(_bytes_of, scorers)) / _bytes_of(model)
    passes = uses_reference + scorers_share + ("RLOOTrainer" in trl.names)  # RLOO scores with the old policy too
    return Method(
        rows_per_example=2 if trl.names & _ON_PAIRS else 1,
        scoring_passes=passes * 2 + 1 if "KTOTrainer" in trl.names else passes,  # both models, on its rows for the KL
        frozen_share=_bytes_of(reference) / _bytes_of(model) + scorers_share,
        generates=trl.is_online,
        has_fused_head=not trl.names & _ON_FULL_LOGITS,
    )


def _bytes_of(model: Any) -> int:
    """One that is still a name counts in fp32, which is TRL's default. A reward function has no weights."""
    if isinstance(model, str):
        with torch.device("meta"):
            model = build(read_config(model))
    return sum(weight.nbytes for weight in model.parameters()) if isinstance(model, nn.Module) else 0
