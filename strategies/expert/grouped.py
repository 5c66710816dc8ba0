"""Lets the experts' grouped products add their weight gradients in place, or defer them, as linear layers do.

Autograd would build a gradient as large as all of a rank's experts for each micro-batch, and at once.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies import compat
from strategies.ops.matmul import add_matmul
from strategies.ops.weight_gradients import WeightGradients


class GroupedProducts(TorchFunctionMode):
    """Around the module's own forward. It takes over the products with `weights`, and leaves all else alone."""

    def __init__(self, weights: list[nn.Parameter], gradients: WeightGradients) -> None:
        super().__init__()
        self.weights = weights
        self.gradients = gradients

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        settings = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if compat.called_name(func).lstrip("_") == "grouped_mm" and len(args) == 2 and settings.keys() == {"offs"}:
            rows, matrices = args
            for weight, is_flipped in itertools.product(self.weights if rows.ndim == 2 else (), (False, True)):
                if matrices.requires_grad and matrices.is_set_to(weight.mT if is_flipped else weight):
                    return _Grouped.apply(self.gradients, rows, weight, settings["offs"], is_flipped)
        return func(*args, **kwargs or {})


class _Grouped(torch.autograd.Function):
    """`ends` has the end of each expert's run of rows. A flipped weight is (experts, out, in)."""

    @staticmethod
    def forward(
        ctx: Any, gradients: WeightGradients, rows: Tensor, weight: Tensor, ends: Tensor, is_flipped: bool
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.weight = weight
        ctx.is_flipped = is_flipped
        ctx.save_for_backward(rows, weight, ends)
        return F.grouped_mm(rows, weight.mT if is_flipped else weight, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None, None, None]:
        rows, weight, ends = ctx.saved_tensors
        grad = grad.contiguous()
        rows, matrices = (each.to(grad.dtype) for each in (rows, weight if ctx.is_flipped else weight.mT))
        rows_grad = F.grouped_mm(grad, matrices, offs=ends) if ctx.needs_input_grad[1] else None
        left, right = (grad, rows) if ctx.is_flipped else (rows, grad)
        is_taken = ctx.gradients.take(ctx.weight, functools.partial(_accumulate, ctx.weight, left, right, ends))
        return None, rows_grad, None if is_taken else F.grouped_mm(left.T, right, offs=ends), None, None


@torch.no_grad()
def _accumulate(weight: Any, left: Tensor, right: Tensor, ends: Tensor) -> None:
    if weight.grad is None:
        weight.grad = F.grouped_mm(left.T, right, offs=ends).to(weight.grad_dtype or weight.dtype)
    elif not left.is_cpu:  # its kernel cannot add, and a loop would wait for `ends`
        weight.grad.add_(F.grouped_mm(left.T, right, offs=ends))
    else:
        for total, (start, stop) in zip(weight.grad, itertools.pairwise([0, *ends.tolist()]), strict=True):
            add_matmul(total, left[start:stop].T, right[start:stop])
