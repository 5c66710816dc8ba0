"""Triton kernels for cross-entropy. A program takes one row of logits, in fp32 registers. Only GPUs import this.

A row has `width` entries in memory, of which the first `num_logits` count. Triton loads 16 bytes at a time only if
`width` is a multiple of 16, so the caller pads the rows of an odd vocabulary.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from strategies.ops.logits import Transform
from strategies.trials.harness import calls_foreign_code

_LAUNCH = {"BLOCK": 8192, "num_warps": 16}


@triton.jit
def _log_sum_exp(logits, results, width, num_logits, inner, outer, IS_CAPPED: tl.constexpr, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * width
    peak = -3.0e38  # finite, since a whole block may be -inf, and -inf - -inf is NaN
    total = 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, 0.0).to(tl.float32) * inner
        if IS_CAPPED:
            values = libdevice.tanh(values) * outer
        values = tl.where(columns < num_logits, values, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
        peak = new_peak
    tl.store(results + tl.program_id(0), peak + tl.log(total))


@triton.jit
def _to_gradient(
    logits, normalizers, targets, width, inner, outer, scale, IS_CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    row = logits + tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(row + columns, columns < width, 0.0).to(tl.float32) * inner
    slopes = tl.full((BLOCK,), 1.0, tl.float32) * inner * scale
    if IS_CAPPED:
        capped = libdevice.tanh(values)
        values = capped * outer
        slopes = slopes * outer * (1 - capped * capped)
    probabilities = tl.exp(values - tl.load(normalizers + tl.program_id(0)))
    errors = probabilities - (columns == tl.load(targets + tl.program_id(0))).to(tl.float32)
    # A row's padding is overwritten too, and nothing reads it.
    tl.store(row + columns, (errors * slopes).to(logits.dtype.element_ty), columns < width)


def _width(logits: Tensor) -> int:
    return logits.stride(0) if len(logits) > 1 else logits.shape[1]  # a lone row may have any stride


@calls_foreign_code
def log_sum_exp(logits: Tensor, transform: Transform) -> Tensor:
    results = logits.new_empty(len(logits), 1, dtype=torch.float32)
    sizes = _width(logits), logits.shape[1]
    numbers = float(transform.inner), float(transform.outer or 0)
    _log_sum_exp[(len(logits),)](logits, results, *sizes, *numbers, transform.outer is not None, **_LAUNCH)
    return results


@calls_foreign_code
def to_gradient_(logits: Tensor, normalizers: Tensor, targets: Tensor, transform: Transform, scale: float) -> Tensor:
    """`targets` are columns, and may lie outside these."""
    width = _width(logits)
    numbers = float(transform.inner), float(transform.outer or 0), scale
    grid = len(logits), triton.cdiv(width, _LAUNCH["BLOCK"])
    _to_gradient[grid](logits, normalizers, targets, width, *numbers, transform.outer is not None, **_LAUNCH)
    return logits
