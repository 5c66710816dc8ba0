"""Notices when a user has changed which modules and weights a model has."""

from typing import Any

from torch import nn


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, in another order. It runs in every step, where a generator for each module would show."""
    modules = [model]
    for module in modules:  # the list grows on the way
        for child in module._modules.values():
            if child is not None:
                modules.append(child)
    return modules


def outline_of(model: nn.Module) -> list[Any]:
    """Stays equal until a module, a parameter or a saved buffer is added, removed, replaced or resized."""
    outline: list[Any] = []
    for module in all_modules(model):
        outline += id(module), module._buffers.keys() - module._non_persistent_buffers_set
        for name, parameter in module._parameters.items():
            if parameter is not None:
                outline += name, id(parameter), parameter.shape
    return outline
