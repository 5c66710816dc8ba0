"""Finds the code in a model that is not known to suit a split: a user's forward or hook, or a peft method's penalty."""

from typing import Any

from torch import nn

from strategies.layers.linear import SplitLayer
from trainer_ext.upstream import modeling

_LIBRARIES = {"strategies", "trainer_ext", "torch", "transformers", "peft", "accelerate"}


def holders_of_own_code(model: nn.Module) -> set[nn.Module]:
    """The modules that run some, themselves or through a descendant."""
    found: set[nn.Module] = set()

    def search(module: nn.Module) -> bool:
        if any([*map(search, module.children()), runs_own_code(module)]):
            found.add(module)
        return module in found

    search(model)
    return found


def runs_own_code(module: nn.Module) -> bool:
    forward = type(module).forward
    own = vars(module)
    # A peft method overrides this one to add to the loss, as AdaLoRA does.
    if hasattr(type(module), "inject_adapter") and forward.__qualname__ != "BaseTuner.forward":
        return True
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(map(_is_known, (forward, own.get("forward"), own.get(modeling.LOSS_FUNCTION), *hooks)))


def _is_known(function: Any) -> bool:
    while hasattr(function, "func"):  # a partial
        function = function.func
    if function is None or isinstance(function, SplitLayer):
        return True
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES
