"""Triton kernels for cross-entropy. A program takes one row of logits, in fp32 registers. Only GPUs import this."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from strategies.ops.logits import Transform

_LAUNCH = {"BLOCK": 8192, "num_warps": 16}


@triton.jit
def _log_sum_exp(logits, results, width, inner, outer, IS_CAPPED: tl.constexpr, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * width
    peak, total = float("-inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, 0.0).to(tl.float32) * inner
        if IS_CAPPED:
            values = libdevice.tanh(values) * outer
        values = tl.where(columns < width, values, float("-inf"))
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
        values, slopes = capped * outer, slopes * outer * (1 - capped * capped)
    probabilities = tl.exp(values - tl.load(normalizers + tl.program_id(0)))
    errors = probabilities - (columns == tl.load(targets + tl.program_id(0))).to(tl.float32)
    tl.store(row + columns, (errors * slopes).to(logits.dtype.element_ty), columns < width)


def log_sum_exp(logits: Tensor, transform: Transform) -> Tensor:
    results = logits[:, :1].float().contiguous()
    inner, outer = float(transform.inner), float(transform.outer or 0)
    _log_sum_exp[(len(logits),)](logits, results, logits.shape[1], inner, outer, transform.outer is not None, **_LAUNCH)
    return results


def to_gradient_(logits: Tensor, normalizers: Tensor, targets: Tensor, transform: Transform, scale: float) -> Tensor:
    """`targets` are columns, and may lie outside these."""
    numbers = float(transform.inner), float(transform.outer or 0), scale
    grid = len(logits), triton.cdiv(logits.shape[1], _LAUNCH["BLOCK"])
    _to_gradient[grid](logits, normalizers, targets, logits.shape[1], *numbers, transform.outer is not None, **_LAUNCH)
    return logits
