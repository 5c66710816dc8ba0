"""Runs Triton kernels in Triton's interpreter, on numpy.

TRITON_INTERPRET=1 would do so only if it was set before Triton was imported, and torch's compiler imports it.
"""

import functools
import importlib.util

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu.memory import block_of, in_kernel, tensors_in, touch
from pretend_gpu.streams import current_stream


def install():
    if importlib.util.find_spec("triton") is None:
        return  # the kernels' trials then warn, as on a GPU without Triton
    from triton.language.extra import libdevice
    from triton.runtime import JITFunction, interpreter

    interpreted = functools.cache(interpreter.InterpretedFunction)

    def launch(kernel, *args, **kwargs):
        tensors = tensors_in([*args, *kwargs.values()])
        if any(block_of(each).is_on_gpu is False for each in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        touch(current_stream(), [], tensors)  # it may write any of them
        # Like a GPU, numpy must not warn of infinities.
        with in_kernel(), _disable_current_modes(), np.errstate(all="ignore"):
            return interpreted(kernel.fn).run(*args, **kwargs)

    JITFunction.run = launch
    JITFunction.__call__ = lambda kernel, *args, **kwargs: interpreted(kernel.fn)(*args, **kwargs)
    for function in (np.tanh, np.expm1, np.log1p):  # the interpreter has no libdevice
        setattr(libdevice, function.__name__, functools.partial(_elementwise, function))
    _round_to_bfloat16(interpreter)
    _allow_scalars_as_indices(interpreter)


def _elementwise(function, values):
    handle = type(values.handle)(function(values.handle.data), values.handle.dtype)
    return type(values)(handle, values.type)


def _round_to_bfloat16(interpreter):
    """The interpreter cuts the low bits off, where a GPU rounds. It keeps bf16 as uint16."""
    import triton.language as tl

    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target_type):
        kinds = source.dtype.scalar, target_type.scalar
        if kinds == (tl.float32, tl.bfloat16):
            data = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        elif kinds == (tl.bfloat16, tl.float32):
            data = torch.from_numpy(source.data.copy()).view(torch.bfloat16).float()
        else:
            return cast(builder, source, target_type)
        return interpreter.TensorHandle(data.numpy(), target_type.scalar)

    interpreter.InterpreterBuilder.cast_impl = rounding_cast


def _allow_scalars_as_indices(interpreter):
    """For `range`. The interpreter calls int() on an array of one element, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
