"""What TRL's training methods add to a step: rows, passes without gradients, and frozen models."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from strategies.costs import Device
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal, refuse
from trainer_ext.model.kv_cache import numbers_per_token
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.models import build, read_config
from trainer_ext.planner.usage import AUTOCAST, ENGINES, Generation, Method
from trainer_ext.upstream.trl_rules import TrlRules
from trainer_ext.weights.state import has_adapters

METHODS = ("sft", "dpo", "grpo")
ASSUMED_COMPLETION = 2048  # tokens, where nothing limits one
_BATCHING_SHARE, _VLLM_SHARE = 0.5, 0.3  # TRL's defaults
_ON_PAIRS = {"DPOTrainer", "ORPOTrainer", "RewardTrainer"}
_ON_FULL_LOGITS = {"ORPOTrainer", "GKDTrainer"}


def method_named(name: str, model: nn.Module, generation: Generation | None = None) -> Method:
    """With a reference. A model with adapters is its own, once they are off."""
    refuse([f"method={name!r} is not one of {', '.join(METHODS)}."] * (name not in METHODS))
    if name == "sft":
        return Method()
    return Method(
        rows_per_example=2 if name == "dpo" else 1,
        scoring_passes=1,
        frozen_share=0 if has_adapters(model) else 1,
        generation=generation,
        has_fused_head=True,
    )


def method_of(trainer: Any, model: nn.Module, inputs: Mapping[str, Any], device: Device) -> Method:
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
        generation=_generation_of(args, model, device) if trl.is_online else None,
        has_fused_head=not trl.names & _ON_FULL_LOGITS,
    )


def generation_by(
    engine: str,
    num_new_tokens: int,
    model: nn.Module,
    autocast: torch.dtype | None,
    device: Device,
    memory_share: float | None = None,
) -> Generation:
    refuse([f"engine={engine!r} is not one of {', '.join(ENGINES)}."] * (engine not in ENGINES))
    stored = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    is_vllm = engine.startswith("vllm")
    itemsize = 2 if is_vllm else (autocast or stored).itemsize
    packed = {layer.weight: math.prod(packing.shape) for layer, packing in quantized_layers(model).items()}
    weight_bytes = itemsize * sum(packed.get(weight, weight.numel()) for weight in model.parameters())
    share = memory_share or (_VLLM_SHARE if is_vllm else _BATCHING_SHARE)
    if engine in ("vllm_colocate", "vllm_sleep") and weight_bytes >= share * device.memory_bytes:
        raise Refusal(
            f"A colocated engine gets {share * device.memory_bytes / GIB:.3g} GiB, and the weights alone take "
            f"{weight_bytes / GIB:.3g}. Raise vllm_gpu_memory_utilization from {share}, or use a vLLM server."
        )
    cache_bytes = itemsize * numbers_per_token(ModelStructure.of(model).config)
    needs_cast = bool(packed) or autocast not in (None, stored)
    return Generation(engine, num_new_tokens, weight_bytes, cache_bytes, needs_cast, device.memory_bytes, share)


def _generation_of(args: Any, model: nn.Module, device: Device) -> Generation:
    engine, share = "model", None
    if args.use_vllm:
        colocated = "vllm_sleep" if args.vllm_enable_sleep_mode else "vllm_colocate"
        engine = "vllm_server" if args.vllm_mode == "server" else colocated
        share = args.vllm_gpu_memory_utilization
    elif getattr(args, "use_transformers_continuous_batching", False):
        engine = "continuous_batching"
        share = (args.transformers_continuous_batching_config or {}).get("max_memory_percent")
    num_new_tokens = args.max_completion_length or ASSUMED_COMPLETION
    generation = generation_by(engine, num_new_tokens, model, AUTOCAST.get(args.mixed_precision), device, share)
    num_micro_batches = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    return generation._replace(
        steps_at_once=num_micro_batches / args.gradient_accumulation_steps, num_uses=getattr(args, "num_iterations", 1)
    )


def _bytes_of(model: Any) -> int:
    """One that is still a name counts in fp32, which is TRL's default. A reward function has no weights."""
    if isinstance(model, str):
        with torch.device("meta"):
            model = build(read_config(model))
    return sum(weight.nbytes for weight in model.parameters()) if isinstance(model, nn.Module) else 0
