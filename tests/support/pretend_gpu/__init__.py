"""A pretend GPU. Tensors stay on the CPU and keep their values, but say "cuda", so that the real CUDA branches run.

docs/testing.md says what a run on it proves, and what it does not.
"""

import functools

from instruments import count_as_known

from pretend_gpu import attention, cuda_api, nccl, operators, products, tensors, triton_interpreter
from pretend_gpu.deadlocks import Call, deadlock
from pretend_gpu.nccl import nccl_calls
from pretend_gpu.records import findings, waits

__all__ = ["Call", "deadlock", "findings", "install", "nccl_calls", "waits"]


@functools.cache
def install():
    """For the rest of this process. Call it before the training arguments are built, with LOCAL_RANK=0 on all ranks."""
    for part in (triton_interpreter, attention, products, tensors, cuda_api, nccl, operators):
        part.install()
    count_as_known(__name__)
