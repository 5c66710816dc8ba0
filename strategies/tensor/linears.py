"""Which linear layers can be split: those that only multiply, alone or under LoRA or DoRA."""

import contextlib
import copy
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from strategies.layers.dora import other_variants
from strategies.layers.linear import is_plain_linear
from strategies.modules.stack import ModelStructure
from strategies.ops.quantized import planned_packing
from strategies.parameters.placements import is_plain_parameter
from strategies.tensor.plan import base_of
from strategies.trials.harness import is_close


def splittable_linears(structure: ModelStructure) -> list[nn.Module]:
    """Of the layers. A tied one would have to suit all of its places."""
    uses = Counter(id(weight) for _, weight in structure.model.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> list[nn.Module]:
        if "base_layer" not in module._modules and list(module.children()):
            return [linear for child in module.children() for linear in search(child)]
        is_linear = base_of(module)._parameters.get("weight") is not None and why_not_plain(module) is None
        return [module] if is_linear and all(uses[id(weight)] == 1 for weight in module.parameters()) else []

    return [linear for layer in structure.layers for linear in search(layer)]


def why_not_plain(module: Any) -> str | None:
    base = base_of(module)
    if not (is_plain_linear(base) or planned_packing(base) or _only_multiplies(base)):
        if "forward" in vars(base):
            return "those whose forward has been replaced"
        return f"those of the class {type(base).__module__}.{type(base).__name__}"
    if module is base:
        return None
    if type(module).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb") or hasattr(
        module, "parameter_name"
    ):
        return f"those adapted by {type(module).__module__}.{type(module).__name__}"
    if variants := other_variants(module):
        return f"those with {variants[0]}"
    return "those whose adapter is merged" if module.merged else None


@torch.no_grad()
def _only_multiplies(module: nn.Module) -> bool:
    """Falcon writes the product out. A class of the user's may do more than any trial shows."""
    is_models_own = isinstance(module, nn.Linear) and type(module).__module__.startswith("transformers.models.")
    if not is_models_own or "forward" in vars(module) or not is_plain_parameter(module._parameters["weight"]):
        return False
    small = copy.copy(module)
    generator = torch.Generator().manual_seed(0)
    weight, bias, inputs = (
        30 * torch.randn(size, generator=generator, device="cpu") for size in ((5, 3), 5, (2, 4, 3))
    )
    small._parameters = {"weight": weight, "bias": None if module.bias is None else bias}  # type: ignore[dict-item]
    with contextlib.suppress(Exception):
        return is_close(small.forward(inputs), F.linear(inputs, weight, small._parameters["bias"]), 1e-5)
    return False
