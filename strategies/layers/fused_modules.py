"""Puts torch's fused kernels in place of norms and activations that models write out in several operations."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.layers.linear import SplitLayer
from strategies.modules.known_code import has_known_forward
from strategies.modules.patches import Patches
from strategies.ops.products import LayerState
from strategies.trials.harness import is_close, run_trial


class _RMSNormOnCPU(torch.autograd.Function):
    """There torch has no kernel, and its formula keeps two copies of the input and takes twice the passes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(inputs, weight, scale := _inverse_rms(inputs, epsilon))
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            scale = _inverse_rms(inputs, ctx.epsilon)
        scaled = grad * scale
        terms = scaled * inputs
        along = (terms * weight).mean(-1, keepdim=True) * scale.square()
        return (scaled * weight).addcmul_(inputs, along, value=-1), terms.sum_to_size(weight.shape), None


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    return (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt()


_rms_norm_on_cpu = compat.eager_apply(_RMSNormOnCPU)


class FusedRMSNorm(SplitLayer):
    offset = 0.0

    def __call__(self, inputs: Tensor) -> Tensor:
        module: Any = self.module
        weight = module._parameters["weight"]
        is_wide = inputs.dtype.itemsize > 2
        # Models differ in the dtype that they return for a mix, and 16 bits would lose a weight beside its offset.
        if inputs.dtype != weight.dtype or (self.offset and not is_wide) or not compat.is_plain_tensor(inputs):
            return type(module).forward(module, inputs)
        epsilon = getattr(module, "variance_epsilon", None) or module.eps
        weight = weight + self.offset if self.offset else weight
        if is_wide and inputs.is_cpu and weight.ndim == 1 and not torch.compiler.is_compiling():
            return _rms_norm_on_cpu(inputs, weight, epsilon)
        if is_wide:
            return torch.rms_norm(inputs, weight.shape, weight, epsilon)
        is_compiling = torch.compiler.is_compiling()
        with torch.autocast(inputs.device.type, enabled=False) if is_compiling else compat.without_autocast():
            return torch.rms_norm(inputs, weight.shape, weight, epsilon)


class FusedOffsetRMSNorm(FusedRMSNorm):
    offset = 1.0


class FusedTanhGELU(SplitLayer):
    def __call__(self, inputs: Tensor) -> Tensor:
        return compat.gelu(inputs, approximate="tanh")


_CANDIDATES: dict[str, tuple[type[SplitLayer], ...]] = {
    "RMSNorm": (FusedRMSNorm, FusedOffsetRMSNorm),
    "GELU": (FusedTanhGELU,),
}


def use_fused_modules(model: nn.Module, state: LayerState, patches: Patches) -> None:
    """A name only suggests a kernel. A trial decides, once for each kind of module."""
    chosen: dict[Any, type[SplitLayer] | None] = {}
    for module in model.modules():
        candidates = [each for word, some in _CANDIDATES.items() if word in type(module).__name__ for each in some]
        if not candidates or "forward" in vars(module) or not type(module).__module__.startswith("transformers."):
            continue
        if not has_known_forward(module):  # a user's code may do more than any trial shows
            continue
        if (kind := kind_of(module)) not in chosen:
            chosen[kind] = next((each for each in candidates if _computes_alike(module, each, state)), None)
        if (fused := chosen[kind]) is not None:
            patches.set(module, "forward", fused(module, state), "torch has a fused kernel")


def is_plain_rms_norm(module: nn.Module) -> bool:
    is_named = "RMSNorm" in type(module).__name__ and type(module).__module__.startswith(("transformers.", "torch."))
    return is_named and has_known_forward(module) and _computes_alike(module, FusedRMSNorm, None)


def kind_of(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that differ only in their weights' values and their place in the model."""
    return tuple(
        (
            type(each),
            *((name, value) for name, value in vars(each).items() if _is_setting(name, value)),
            *((name, parameter.shape) for name, parameter in each.named_parameters(recurse=False)),
        )
        for each in module.modules()
    )


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | None) and name not in ("layer_idx", "training")


def _computes_alike(module: nn.Module, candidate: Callable[..., Any], state: LayerState | None) -> bool:
    parameters = dict(module.named_parameters())
    takes_one_tensor = len(inspect.signature(type(module).forward).parameters) == 2
    if not takes_one_tensor or parameters.keys() - {"weight"} or list(module.buffers()):
        return False
    is_norm = candidate is not FusedTanhGELU
    has_epsilon = hasattr(module, "variance_epsilon") or hasattr(module, "eps")
    if is_norm and not (has_epsilon and "weight" in parameters and parameters["weight"].ndim == 1):
        return False

    def trial() -> bool:
        twin = copy.copy(module)
        twin._parameters = {
            name: nn.Parameter(torch.randn(each.shape, device="cpu")) for name, each in parameters.items()
        }
        width = parameters["weight"].shape[-1] if parameters else 64
        # Small inputs show the epsilon, and large ones a clamp.
        inputs = [size * torch.randn(2, 3, width, device="cpu") for size in (1e-3, 1, 1e3)]
        wanted = [type(module).forward(twin, each) for each in inputs]
        fused = candidate(twin, state)
        return all(
            isinstance(want, Tensor) and is_close(fused(each), want, 1e-5)
            for each, want in zip(inputs, wanted, strict=True)
        )

    return bool(run_trial(trial, has_gradients=False))
