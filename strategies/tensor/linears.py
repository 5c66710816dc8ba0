"""Which linear layers can be split: those that only multiply, alone or under LoRA or DoRA."""

import copy
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strategies.layers.dora import other_variants
from strategies.layers.linear import is_plain_linear
from strategies.modules.stack import ModelStructure
from strategies.ops.quantized import planned_packing
from strategies.parameters.placements import is_plain_parameter
from strategies.tensor.plan import base_of
from strategies.trials.harness import is_close, run_trial


def splittable_linears(structure: ModelStructure) -> list[nn.Module]:
    """Those in the stack's layers. A tied one is left out, since one split would have to suit all of its uses."""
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
        if isinstance(base, nn.Linear) and "weight" not in base._parameters:
            return "those that are pruned or parametrized"
        if "forward" in vars(base):
            return "those whose forward has been replaced"
        return f"those of the class {type(base).__module__}.{type(base).__name__}"
    if module is base:
        return None
    is_lora = type(module).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")
    if not is_lora or hasattr(module, "parameter_name"):
        return f"those adapted by {type(module).__module__}.{type(module).__name__}"
    if not all("weight" in each._parameters for each in (*module.lora_A.values(), *module.lora_B.values())):
        return "those whose adapter is pruned or parametrized"
    if variants := other_variants(module):
        return f"those with {variants[0]}"
    return "those whose adapter is merged" if module.merged else None


def _only_multiplies(module: nn.Module) -> bool:
    """Falcon writes the product out. A class of the user's may do more than any trial shows."""
    is_models_own = isinstance(module, nn.Linear) and type(module).__module__.startswith("transformers.models.")
    if not is_models_own or "forward" in vars(module) or not is_plain_parameter(module._parameters["weight"]):
        return False
    return bool(run_trial(lambda: _matches_linear(module), has_gradients=False))


def _matches_linear(module: nn.Module) -> bool:
    def noise(*shape: int) -> Tensor:
        return 30 * torch.randn(shape, device="cpu")  # large, so that a clamp or a soft cap would show

    weight = noise(5, 3)
    bias = None if module.bias is None else noise(5)
    inputs = noise(2, 4, 3)
    small = copy.copy(module)
    small._parameters = {"weight": weight, "bias": bias}  # type: ignore[dict-item]
    output = small.forward(inputs)  # a router returns a tuple
    return isinstance(output, Tensor) and is_close(output, F.linear(inputs, weight, bias), 1e-5)
