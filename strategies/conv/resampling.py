"""Padding, pooling and upsampling of a strip. A rank fetches the columns that its share of the result reads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.conv.convolution import Sizes, per_dim
from strategies.conv.geometry import SlidingKernel, overlap
from strategies.conv.strip import Strip, rule

_MAX_POOLS = {F.max_pool1d: 1, F.max_pool2d: 2, F.max_pool3d: 3}
_AVERAGE_POOLS = {F.avg_pool1d: 1, F.avg_pool2d: 2, F.avg_pool3d: 3}
_GLOBAL_AVERAGE_POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
_GLOBAL_MAX_POOLS = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
# How many columns on each side an upsampled column may read.
_REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


@rule(F.pad)
def _pad(func: Any, strip: Strip, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if not strip.is_split_last or len(pad) < 2:
        return NotImplemented
    left, right, *others = pad
    ranks = strip.ranks
    width = left + strip.width + right
    is_plain = mode == "constant" or (min(left, right) >= 0 and max(left, right) < strip.width)
    if not is_plain or not ranks.can_split(width):
        return NotImplemented
    wanted = [range(columns.start - left, columns.stop - left) for columns in ranks.columns(width)]
    local = ranks.fetch(strip.local, strip.width, wanted, mode, value or 0)
    return strip.beside(func(local, [0, 0, *others], mode, value) if any(others) else local, width=width)


def _pool_kernel(
    num_dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> SlidingKernel:
    size, step, gap, pad = (
        per_dim(each, num_dims)[-1] for each in (kernel_size, stride or kernel_size, dilation, padding)
    )
    return SlidingKernel(size, step, gap, pad, pad)


def _fetch_windows(strip: Strip, kernel: SlidingKernel, width: int, fill: float) -> Tensor:
    wanted = [kernel.inputs(outputs) for outputs in strip.ranks.columns(width)]
    return strip.ranks.fetch(strip.local, strip.width, wanted, fill=fill)


@rule(*_MAX_POOLS)
def _max_pool(
    func: Any,
    strip: Strip,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices or not strip.is_split_last or not strip.is_floating_point():
        return NotImplemented
    kernel = _pool_kernel(_MAX_POOLS[func], kernel_size, stride, padding, dilation)
    width = kernel.output_width(strip.width, ceil_mode)
    if not strip.ranks.can_split(width):
        return func(strip.full(), kernel_size, stride, padding, dilation, ceil_mode)
    local = _fetch_windows(strip, kernel, width, -torch.inf)
    paddings = per_dim(padding, _MAX_POOLS[func])
    return strip.beside(func(local, kernel_size, stride, [*paddings[:-1], 0], dilation, ceil_mode), width=width)


@rule(*_AVERAGE_POOLS)
def _average_pool(
    func: Any,
    strip: Strip,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if not strip.is_split_last or not strip.is_floating_point():
        return NotImplemented
    kernel = _pool_kernel(_AVERAGE_POOLS[func], kernel_size, stride, padding, 1)
    width = kernel.output_width(strip.width, ceil_mode)
    steps = stride or kernel_size
    rest = [ceil_mode, count_include_pad, *([] if divisor_override is None else [divisor_override])]
    if not strip.ranks.can_split(width):
        return func(strip.full(), kernel_size, steps, padding, *rest)
    paddings = per_dim(padding, _AVERAGE_POOLS[func])
    local = func(_fetch_windows(strip, kernel, width, 0.0), kernel_size, steps, [*paddings[:-1], 0], *rest)
    # The pooling took our zeros for columns. At the map's ends, torch counts fewer.
    margin = kernel.left if count_include_pad else 0

    def correction(output: int) -> float:
        counted = overlap(kernel.inputs(range(output, output + 1)), range(-margin, strip.width + margin))
        return kernel.size / len(counted)

    if divisor_override is None and max(correction(0), correction(width - 1)) > 1:
        local = local * local.new_tensor([correction(output) for output in strip.ranks.own(width)])
    return strip.beside(local, width=width)


@rule(*_GLOBAL_AVERAGE_POOLS, *_GLOBAL_MAX_POOLS)
def _global_pool(func: Any, strip: Strip, output_size: Any, return_indices: bool = False) -> Any:
    """Pool each strip to one column, gather those, and pool them."""
    columns = output_size if isinstance(output_size, int) else output_size[-1]
    if columns != 1 or return_indices or not strip.is_split_last:
        return NotImplemented
    ranks = strip.ranks
    local = func(strip.local, output_size)
    if func in _GLOBAL_AVERAGE_POOLS:
        local = local * (len(ranks.own(strip.width)) * ranks.group.size / strip.width)
    return func(ranks.gather(local, -1, ranks.group.size), output_size)


@rule(F.interpolate)
def _upsample(
    func: Any,
    strip: Strip,
    size: Sizes | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Only a power of two puts the samples at exactly the same places in a strip as in the whole."""
    if not strip.is_split_last or mode not in _REACH or align_corners or antialias:
        return NotImplemented
    sizes = None if size is None else per_dim(size, strip.ndim - 2)
    factor = scale_factor if sizes is None else sizes[-1] / strip.width
    factor = factor[-1] if isinstance(factor, Sequence) else factor
    if factor not in (1, 2, 4, 8, 16, 32, 64):
        return NotImplemented
    ranks = strip.ranks
    factor = int(factor)
    reach = _REACH[mode]
    wanted = [
        overlap(range(outputs.start // factor - reach, outputs[-1] // factor + reach + 1), range(strip.width))
        for outputs in ranks.columns(strip.width * factor)
    ]
    held = wanted[ranks.group.rank]
    outputs = ranks.own(strip.width * factor)
    sizes = sizes and [*sizes[:-1], len(held) * factor]
    local = ranks.fetch(strip.local, strip.width, wanted)
    local = func(local, sizes, scale_factor, mode, align_corners, recompute_scale_factor)
    local = local.narrow(-1, outputs.start - held.start * factor, len(outputs)).clone()
    return strip.beside(local, width=strip.width * factor)
