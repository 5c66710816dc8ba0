"""The matrix products of our layers."""

import torch
from torch import Tensor


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for two matrices."""
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias.to(left.dtype), left, right, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, in one pass where the dtypes allow."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(matmul(left, right))
