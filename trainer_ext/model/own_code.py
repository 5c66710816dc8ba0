"""Finds the modules in which code may read a weight directly, unaware that a rank holds a part of it."""

from torch import nn

from strategies.modules.known_code import unknown_modules

_WITH_OWN_PRODUCTS = ("trl.", "liger_kernel.")  # their fused losses multiply by the head's weight themselves


def holders_of_own_code(model: nn.Module) -> set[nn.Module]:
    """The modules that run some, themselves or through a descendant."""
    unknown = unknown_modules(model)
    found: set[nn.Module] = set()

    def search(module: nn.Module) -> bool:
        if any([*map(search, module.children()), module in unknown, _reads_weights(module)]):
            found.add(module)
        return module in found

    search(model)
    return found


def _reads_weights(module: nn.Module) -> bool:
    """Of the code that we know."""
    forward = type(module).forward
    # A peft method overrides this one to add to the loss, as AdaLoRA does.
    if hasattr(type(module), "inject_adapter") and forward.__qualname__ != "BaseTuner.forward":
        return True
    homes = (str(getattr(each, "__module__", "")) for each in (forward, vars(module).get("forward")))
    return any(home.startswith(_WITH_OWN_PRODUCTS) for home in homes)
