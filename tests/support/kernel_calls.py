"""Counts the calls of the kernels that only a GPU has, on a real GPU or on the pretend one."""

import collections
import contextlib
import functools
from unittest import mock

import torch
from instruments import count_as_known

FAST_KERNELS = {"attention", "attention backward", "fused loss", "wide product"}


@contextlib.contextmanager
def counting_kernel_calls():
    """Enter it once the trainer is built, or the kernels' own trials would count."""
    from triton.runtime import JITFunction

    count_as_known(__name__)
    calls = collections.Counter()

    def counting(owner, attribute, name, applies=lambda *_, **__: True):
        function = getattr(owner, attribute)

        def counted(*args, **kwargs):
            if applies(*args, **kwargs):
                calls[name] += 1
            return function(*args, **kwargs)

        functools.update_wrapper(counted, function)
        return mock.patch.object(owner, attribute, counted)

    def names_dtype(*args, **kwargs):
        return any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))

    def is_loss_kernel(kernel, *_, **__):
        return kernel.fn.__module__ == "strategies.ops.softmax_kernels"

    with (
        counting(torch.ops.aten, "_flash_attention_forward", "attention"),
        counting(torch.ops.aten, "_flash_attention_backward", "attention backward"),
        counting(JITFunction, "run", "fused loss", is_loss_kernel),
        counting(torch, "mm", "wide product", names_dtype),
        counting(torch, "addmm", "wide product", names_dtype),
        counting(torch.nn.functional, "grouped_mm", "grouped product"),
    ):
        yield calls
