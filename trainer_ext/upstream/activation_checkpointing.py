"""Makes activation checkpointing the same on all versions of transformers.

Older ones call it gradient checkpointing, and recompute a layer's hooks along with its `forward`.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, TrainingArguments

from strategies.modules.patches import Patches

_HAS_NEW_NAME = hasattr(TrainingArguments, "activation_checkpointing")
_NAME = "activation_checkpointing" if _HAS_NEW_NAME else "gradient_checkpointing"


def is_asked_for(args: Any) -> bool:
    return bool(getattr(args, _NAME, False))


def is_on(model: Any) -> bool:
    return getattr(model, f"is_{_NAME}", False)


def turn_on(model: Any, **checkpoint_kwargs: Any) -> None:
    getattr(model, f"{_NAME}_enable")(checkpoint_kwargs)


def keep_hooks_outside(model: nn.Module, patches: Patches) -> None:
    """Our hooks and FSDP2's must run once for each forward. Call this before anything wraps a layer's `forward`."""
    if "__call__" not in vars(GradientCheckpointingLayer):
        return
    for module in model.modules():
        if type(module).__call__ is GradientCheckpointingLayer.__call__:
            subclass = _checkpointing_forward(type(module))  # type: ignore[arg-type]  # a class is hashable
            patches.set(module, "__class__", subclass, "its hooks are not recomputed")


@functools.cache
def _checkpointing_forward(original: Any) -> type:
    """A subclass whose calls run in this order: the hooks, upstream's checkpointing, the original `forward`."""

    class CallsForward(nn.Module):
        """Comes after `GradientCheckpointingLayer` among the bases, so that one checkpoints this `__call__`."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return original.forward(self, *args, **kwargs)  # looked up each time, since a user may patch it

    class Layer(original, CallsForward):
        __call__ = nn.Module.__call__

        @functools.wraps(original.forward)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                return GradientCheckpointingLayer.__call__(self, *args, **kwargs)
            return original.forward(self, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            """A copy or a pickle is of the original class."""
            return object.__new__, (original,), self.__getstate__()

    Layer.__name__ = original.__name__
    Layer.__qualname__ = original.__qualname__
    Layer.__module__ = original.__module__
    return Layer


def _flag(description: str) -> Any:
    """None means "not given", and a bare `--flag` means True."""
    return dataclasses.field(default=None, metadata={"help": description, "nargs": "?", "const": True})


if TYPE_CHECKING or _HAS_NEW_NAME:
    ArgumentsWithBothNames = TrainingArguments
else:

    @dataclasses.dataclass
    class ArgumentsWithBothNames(TrainingArguments):
        """Takes both names, as newer versions do. The new one wins, and afterwards they are equal."""

        activation_checkpointing: bool | None = _flag("Recompute activations during backward, to save memory.")
        activation_checkpointing_kwargs: dict[str, Any] | str | None = dataclasses.field(
            default=None, metadata={"help": "Keyword arguments for torch.utils.checkpoint."}
        )
        gradient_checkpointing: bool | None = _flag("The older name of activation_checkpointing.")

        def __post_init__(self) -> None:
            if self.activation_checkpointing is not None:
                self.gradient_checkpointing = self.activation_checkpointing
            if self.activation_checkpointing_kwargs is not None:
                self.gradient_checkpointing_kwargs = self.activation_checkpointing_kwargs
            super().__post_init__()  # parses JSON, and in TRL fills in another default
            self.activation_checkpointing = self.gradient_checkpointing = bool(self.gradient_checkpointing)
            self.activation_checkpointing_kwargs = self.gradient_checkpointing_kwargs
