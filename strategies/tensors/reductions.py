"""Norms, sums and extremes of tensors whose elements lie on several ranks. Each rank sends one number for each."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group

_NORMS = ("norm", "vector_norm", "linalg_vector_norm")


@dataclass(frozen=True)
class Reduction:
    """One whose result for all elements is its result for the results of any division of them."""

    name: str
    of: Callable[..., Tensor]  # takes a tensor, and perhaps `dim`
    empty: float  # its result for no elements
    dtype: torch.dtype | None = None  # if the caller asked for one

    def over_ranks(self, tensors: Sequence[Sequence[Tensor]], group: Group, device: torch.device) -> Tensor:
        """For each tensor, given as this rank's pieces of it. Collective."""
        nothing = torch.full((), self.empty, dtype=torch.float64, device=device)
        own = []
        for pieces in tensors:
            results = [self._of_piece(piece).to(device, torch.float64) for piece in pieces if piece.numel()]
            own.append(results[0] if len(results) == 1 else self.of(torch.stack([nothing, *results])))
        return self.of(group.all_gather(torch.stack(own)[None]).wait(), dim=0)

    def finish(self, total: Tensor, dtype: torch.dtype, num_elements: int) -> Tensor:
        """With the dtype that torch gives for a tensor of `dtype`."""
        if self.name in ("any", "all"):
            return total.bool()
        is_count = self.name == "count_nonzero" or (self.name == "sum" and not dtype.is_floating_point)
        total = total / num_elements if self.name == "mean" else total
        return total.to(self.dtype or (torch.int64 if is_count else dtype))

    def _of_piece(self, piece: Tensor) -> Tensor:
        if self.name in ("any", "all", "count_nonzero"):
            return getattr(piece, self.name)()
        if self.name in ("norm", "sum", "mean") and piece.is_floating_point():  # rounded to 16 bits once, at the end
            return self.of(piece, dtype=torch.promote_types(piece.dtype, torch.float32))
        return self.of(piece)


def recognize(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reduction | None:
    """Of a call on a tensor with these further arguments, if it reduces all elements to one."""
    given = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    dtype = given.pop("dtype", None)
    if name in _NORMS and len(args) <= 1:
        order = args[0] if args else given.pop("p", given.pop("ord", 2))
        order = 2 if order == "fro" else order
        if given or not isinstance(order, int | float) or order <= 0:
            return None
        return Reduction("norm", functools.partial(torch.linalg.vector_norm, ord=order), 0.0, dtype)
    if args or given:
        return None
    if name in ("sum", "mean", "count_nonzero"):
        return Reduction(name, torch.sum, 0.0, dtype)
    if name in ("max", "amax", "any"):
        return Reduction(name, torch.amax, -math.inf)
    if name in ("min", "amin", "all"):
        return Reduction(name, torch.amin, math.inf)
    return None
