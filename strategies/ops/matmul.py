"""The matrix products of our layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from strategies.trials.harness import calls_foreign_code
from strategies.trials.kernels import kernel_trial


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for two matrices."""
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias.to(left.dtype), left, right, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, in one pass where the dtypes and the device allow."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32 and has_wide_products(left.device, left.dtype):
        torch.addmm(total, left, right, torch.float32, out=total)
    else:
        total.add_(matmul(left, right))


def wide_matmul(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right` in `dtype`."""
    if dtype == torch.float32 and has_wide_products(left.device, left.dtype):
        return torch.mm(left, right, torch.float32)
    return matmul(left, right).to(dtype)


@kernel_trial("16-bit products that add up in fp32", tolerance=1e-4)
@calls_foreign_code
def has_wide_products(random: Callable[..., Tensor]) -> list[tuple[Tensor, Tensor]]:
    left = random(40, 24).T
    right = random(40, 56)
    total = torch.mm(left, right, torch.float32)
    torch.addmm(total, left, right, torch.float32, out=total)
    return [(total, 2 * left.double() @ right.double())]
