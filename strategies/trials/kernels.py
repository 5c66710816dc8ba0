"""A kernel that only GPUs have is used once it has given the plain path's result on the device at hand."""

import functools
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from strategies.trials.harness import is_close

# Takes a function that makes random tensors. Returns pairs of the kernel's result and the plain path's.
Comparison = Callable[[Callable[..., Tensor]], Iterable[tuple[Tensor, Tensor]]]


def kernel_trial(kernel: str, tolerance: float) -> Callable[[Comparison], Callable[[torch.device, torch.dtype], bool]]:
    """Turns a comparison into the question whether to use `kernel`. It runs once for each device and 16-bit dtype."""

    def decorate(compare: Comparison) -> Callable[[torch.device, torch.dtype], bool]:
        @functools.cache
        def passes(device: torch.device, dtype: torch.dtype) -> bool:
            if device.type != "cuda" or dtype.itemsize != 2:
                return False
            generator = torch.Generator(device).manual_seed(0)
            try:
                with torch.autocast(device.type, enabled=False):
                    pairs = compare(lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype))
                    problem = None if all(is_close(*pair, tolerance) for pair in pairs) else "its results differ"
            except Exception as error:  # an old GPU, or no compiler
                problem = repr(error)
            if problem:
                warnings.warn(f"trainer-ext takes a slower path in place of {kernel}: {problem}", stacklevel=1)
            return problem is None

        return passes

    return decorate
