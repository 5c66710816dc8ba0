"""Batch, group and instance norm of a strip, with statistics over the full width.

Forward gathers each rank's mean and variance for each channel. Backward sums two numbers for each channel.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.conv.columns import refuse_second_derivative
from strategies.conv.strip import Strip, rule


def _statistics(strip: Strip, local: Tensor, per_group: int) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each run of `per_group` channels, repeated for each of them."""
    ranks = strip.ranks
    dtype = torch.promote_types(local.dtype, torch.float32)
    scratch = local.new_zeros(2, local.shape[1], dtype=dtype)  # makes the kernel answer in this dtype
    own = torch.stack(torch.batch_norm_update_stats(local.detach(), scratch[0], scratch[1], 0.0))
    means, variances = ranks.group.all_gather(own[None]).wait().unflatten(2, (-1, per_group)).unbind(1)

    def average(values: Tensor) -> Tensor:  # (ranks, groups, per_group) -> (groups, 1)
        terms = zip(values, ranks.columns(strip.width), strict=True)
        return torch.stack([value * (len(part) / strip.width) for value, part in terms]).sum(0).mean(1, True)

    mean = average(means)
    variance = average(variances + (means - mean).square())  # E[x^2] - E[x]^2 would cancel
    return mean.expand(-1, per_group).flatten().contiguous(), variance.expand(-1, per_group).flatten().contiguous()


class _Normalize(torch.autograd.Function):
    """Saves its input alone, as torch's kernel does. The weight's and the bias's gradients come out complete."""

    @staticmethod
    def forward(
        ctx: Any,
        local: Tensor,
        weight: Tensor,
        bias: Tensor,
        statistics: tuple[Tensor, Tensor],
        eps: float,
        strip: Strip,
        per_group: int,
    ) -> Tensor:
        mean, variance = statistics
        ctx.group = strip.ranks.group
        ctx.eps = eps
        ctx.per_group = per_group
        ctx.count = strip.numel() // len(mean) * per_group
        ctx.save_for_backward(local, weight, mean, variance)
        return F.batch_norm(local, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        local, weight, mean, variance = ctx.saved_tensors
        scale = (variance + ctx.eps).rsqrt()
        _, *own = torch.ops.aten.native_batch_norm_backward(
            gradient, local, weight, None, None, mean, scale, True, ctx.eps, [False, True, True]
        )
        sums = ctx.group.all_reduce(torch.stack(own)).wait()
        of_input = None
        if ctx.needs_input_grad[0]:
            # With n the normalised input and g = weight * gradient: scale * (g - mean(g) - n * mean(g * n)).
            totals = (sums * weight).unflatten(1, (-1, ctx.per_group)).sum(2, keepdim=True)
            slope, offset = totals.expand(-1, -1, ctx.per_group).flatten(1) * (-scale / ctx.count)
            of_input = F.batch_norm(local, mean, variance, slope, offset, training=False, eps=ctx.eps)
            of_input.addcmul_(gradient, (weight * scale).view(-1, *[1] * (local.ndim - 2)))
        return of_input, sums[0], sums[1], None, None, None, None


def _affine(weight: Tensor | None, bias: Tensor | None, channels: int, like: Tensor) -> tuple[Tensor, Tensor]:
    return (
        like.new_ones(channels) if weight is None else weight.to(like.dtype),
        like.new_zeros(channels) if bias is None else bias.to(like.dtype),
    )


@rule(F.batch_norm)
def _batch_norm(
    func: Any,
    strip: Strip,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if strip.split_dim == 1:
        return NotImplemented
    local = strip.local
    share = strip.ranks.share
    if not training:
        return strip.beside(func(local, running_mean, running_var, share(weight), share(bias), eps=eps))
    mean, variance = _statistics(strip, local, 1)
    count = strip.numel() // len(mean)
    for running, current in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None:
            # Through `.data`, since torch's kernel leaves the version alone too.
            running.data.copy_(running.data.to(current.dtype).lerp(current, momentum))
    affine = _affine(weight, bias, len(mean), mean)
    return strip.beside(_Normalize.apply(local, *affine, (mean, variance), eps, strip, 1))


@rule(F.group_norm)
def _group_norm(
    _: Any, strip: Strip, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    """A batch norm of one image that has all images' channels."""
    if strip.split_dim < 2 or strip.shape[1] % num_groups:
        return NotImplemented
    local = strip.local
    batch, channels = strip.shape[:2]
    if not local.is_cpu and torch.is_autocast_enabled(local.device.type) and local.dtype != torch.float64:
        local = local.float()  # as autocast does on accelerators
    merged = local.reshape(1, batch * channels, math.prod(local.shape[2:]))
    per_group = channels // num_groups
    statistics = _statistics(strip, merged, per_group)
    affine = [each.repeat(batch) for each in _affine(weight, bias, channels, statistics[0])]
    return strip.beside(_Normalize.apply(merged, *affine, statistics, eps, strip, per_group).view(local.shape))


@rule(F.instance_norm)
def _instance_norm(
    func: Any,
    strip: Strip,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats or running_mean is not None or running_var is not None:
        return NotImplemented
    result = _group_norm(func, strip, strip.shape[1], weight, bias, eps)
    return result if result is NotImplemented else result.to(strip.dtype)
