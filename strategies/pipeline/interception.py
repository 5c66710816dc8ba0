"""Routes the calls of some modules through a function of ours, which may skip a module along with its hooks."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from strategies import compat
from strategies.modules.patches import Patches


def intercept_calls(patches: Patches, modules: Iterable[nn.Module], wrapper: Callable[..., Any], why: str) -> None:
    """Until `patches` are undone, `module(...)` calls `wrapper(module, call, ...)`. Only `call` runs its hooks."""
    for module, wrapped in compat.wrapped_calls(modules, wrapper).items():
        patches.set(module, compat.MODULE_CALL, wrapped, why)
