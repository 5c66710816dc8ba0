"""Finds the modules that hold a mixture's experts.

transformers' mixtures share one call, `experts(hidden, top_k_index, top_k_weights)`, on weights that are stacked
along dim 0.
"""

import inspect

from torch import nn


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """By name. Where peft has wrapped one, this is the module inside."""
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def is_experts(module: nn.Module) -> bool:
    count = getattr(module, "num_experts", None)
    if not isinstance(count, int) or count < 1 or hasattr(module, "get_base_layer"):
        return False
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    is_routed = len(arguments) == 3 and all(each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments)
    has_layers = any(isinstance(each, nn.Linear | nn.ModuleList | nn.ModuleDict) for each in module.modules())
    return is_routed and not has_layers and bool(stacked_parameters(module))


def stacked_parameters(experts: nn.Module) -> dict[str, nn.Parameter]:
    """Those with a run of dim 0 for each expert. Any other, such as a norm's scale, serves them all."""
    count = getattr(experts, "num_experts")  # noqa: B009
    return {name: each for name, each in experts.named_parameters() if each.ndim > 1 and len(each) % count == 0}


def wrappers_of(experts: nn.Module, model: nn.Module) -> list[nn.Module]:
    """peft's, one for each parameter that it adapts. The first is the outermost, which the model calls."""
    wrappers = (module for module in model.modules() if hasattr(module, "base_layer"))
    return [wrapper for wrapper in wrappers if any(inner is experts for inner in wrapper.modules())]
