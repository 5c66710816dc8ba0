"""Under autocast, a weight is cast once a step, and an input once for all the layers that read it in a row."""

import weakref
from typing import Any

import torch
from torch import Tensor

from strategies import compat


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    is_cast = torch.is_autocast_enabled(kind) and inputs.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else inputs.dtype


class Casts:
    """One for each model. It keeps nothing outside a step, where a weight may change without a trace."""

    def __init__(self) -> None:
        self.keeps_weights = self.keeps_inputs = False
        self._weights: dict[tuple[int, torch.dtype], tuple[Tensor, int, Tensor]] = {}
        self._last_input: tuple[weakref.ref[Tensor], Any, Tensor] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Casts":
        return Casts()

    def clear(self) -> None:
        self._weights = {}
        self._last_input = None

    def weight(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The kept copy is outside autograd's graph, so a backward for second derivatives gets a new one."""
        if weight.dtype == dtype or not self.keeps_weights or (torch.is_grad_enabled() and weight.requires_grad):
            return weight.to(dtype)
        key = (weight.data_ptr(), dtype)
        version = compat.version_of(weight)
        known = self._weights.get(key)
        if known is None or known[1] != version or known[2].shape != weight.shape:
            known = self._weights[key] = weight, version, weight.detach().to(dtype)  # the weight pins its address
        return known[2]

    def input(self, inputs: Tensor) -> Tensor:
        dtype = compute_dtype(inputs)
        if inputs.dtype == dtype:
            return inputs
        if torch.compiler.is_compiling() or not (self.keeps_inputs and inputs.requires_grad):
            return inputs.to(dtype)
        last = self._last_input
        key = (compat.version_of(inputs), dtype, torch.is_grad_enabled())
        if last is None or last[0]() is not inputs or last[1] != key:
            last = self._last_input = weakref.ref(inputs), key, inputs.to(dtype)
        return last[2]
