"""The matrix products that only CUDA has, and the operators whose CUDA kernels have other rules than the CPU's.

The rules are from ATen's cuda/Blas.cpp, GroupedMMUtils.h and cuda/GroupMMCommon.cuh.
"""

import torch

from pretend_gpu.memory import is_on_gpu
from pretend_gpu.streams import current_stream

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install():
    _library.impl("mm.dtype", _mm, "CPU")
    _library.impl("mm.dtype_out", _mm_out, "CPU")
    _library.impl("addmm.dtype", _addmm, "CPU")
    _library.impl("addmm.dtype_out", _addmm_out, "CPU")


def cuda_variant(operator, args):
    """What to run for `operator`. The CPU has these as well, so they change only for tensors on the device."""
    variant = _VARIANTS.get(operator)
    return variant if variant and is_on_gpu(args[0]) else operator


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


@torch.autocast("cpu", enabled=False)
def _mm(left, right, out_dtype):
    _require(left.ndim == right.ndim == 2, "both inputs must be matrices")
    _require(left.dtype == right.dtype, "input dtypes must be the same")
    widens = out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    _require(widens or out_dtype == left.dtype, "out_dtype must be the inputs' dtype, or fp32 for 16-bit inputs")
    return left.to(out_dtype) @ right.to(out_dtype)


def _addmm(total, left, right, out_dtype, *, beta=1, alpha=1):
    _require(total.dtype in (out_dtype, left.dtype), "self must have out_dtype or the inputs' dtype")
    product = alpha * _mm(left, right, out_dtype)
    return product + beta * total if beta else product  # with beta=0, even NaN is ignored


def _into(out, result):
    _require(out.dtype == result.dtype, "out must have out_dtype")
    return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)


def _mm_out(*args, out):
    return _into(out, _mm(*args))


def _addmm_out(*args, out, **factors):
    return _into(out, _addmm(*args, **factors))


def _grouped_mm(left, right, offs=None, *others, **settings):
    """The CPU's kernel shares CUDA's checks of strides and dtypes, and so makes them below. These are CUDA's alone."""
    _require(left.data_ptr() % 16 == right.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    result = aten._grouped_mm.default(left, right, offs, *others, **settings)
    if offs is None:
        return result
    sizes = offs.diff(prepend=offs.new_zeros(1))
    _require(sizes.min() >= 0, "a group has a negative size")
    if left.dtype != torch.bfloat16:
        current_stream().synchronize()  # only bf16 has a kernel; the loop for the others reads `offs` on the host
    elif _groups_start_within_rows(left, right):
        _require(not (sizes[:-1] * left.itemsize % 16).any(), "each group must start at a multiple of 16 bytes")
    if (left.ndim, right.ndim) == (2, 3):
        _require(offs[-1] <= len(left), "the last group ends beyond the rows")
        result[int(offs[-1]) :] = torch.nan  # no kernel writes the rows after the last group
    return result


def _groups_start_within_rows(left, right):
    """Whether the groups cut some matrix along the dimension that is contiguous in memory."""
    if left.ndim == right.ndim == 2:
        return left.stride(1) == 1 or right.stride(0) == 1
    return left.stride(0) == 1 if left.ndim == 2 else True  # the last case cuts the output's columns


def _histc(values, *args, **kwargs):
    """CUDA's takes integers too."""
    return aten.histc.default(values.double(), *args, **kwargs).to(values.dtype)


_VARIANTS = {aten._grouped_mm.default: _grouped_mm, aten.histc.default: _histc}
