"""A kernel that only GPUs have is used once it has given the plain path's result on the device at hand."""

import functools
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from strategies.refusal import Refusal
from strategies.trials.harness import Failure, is_close, run_trial

# Takes a function that makes random tensors. Returns pairs of the kernel's result and the plain path's.
# The lines that call the kernel are marked `calls_foreign_code`, since an old GPU or a missing compiler raises there.
Comparison = Callable[[Callable[..., Tensor]], Iterable[tuple[Tensor, Tensor]]]


def kernel_trial(kernel: str, tolerance: float) -> Callable[[Comparison], Callable[[torch.device, torch.dtype], bool]]:
    """Turns a comparison into the question whether to use `kernel`. It runs once for each device and 16-bit dtype."""

    def decorate(compare: Comparison) -> Callable[[torch.device, torch.dtype], bool]:
        @functools.cache
        def passes(device: torch.device, dtype: torch.dtype) -> bool:
            if device.type != "cuda" or dtype.itemsize != 2:
                return False
            failure = run_trial(functools.partial(_require_alike, compare, tolerance, device, dtype), device)
            if isinstance(failure, Failure):
                warnings.warn(f"trainer-ext takes a slower path in place of {kernel}: {failure.reason}", stacklevel=1)
            return failure is None

        return passes

    return decorate


def _require_alike(compare: Comparison, tolerance: float, device: torch.device, dtype: torch.dtype) -> None:
    with torch.autocast(device.type, enabled=False):
        pairs = compare(lambda *shape: torch.randn(shape, device=device).to(dtype))
    if not all(is_close(got, want, tolerance) for got, want in pairs):
        raise Refusal("its results differ")
