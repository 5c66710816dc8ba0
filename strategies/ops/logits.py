"""Logits that are computed only if something other than the model's own loss reads them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from strategies.compat import tree_map_only
from strategies.parameters.placements import placeholder
from strategies.tensors.recomputed import gradients_through
from strategies.tensors.stand_in import StandIn


class Transform(NamedTuple):
    """What models do to logits on the way to the loss: `x * inner`, and then `tanh(x) * outer` if they cap them."""

    inner: float = 1.0
    outer: float | None = None

    def then(self, name: str, numbers: Sequence[float]) -> "Transform | None":
        """None where that call doesn't fit this form."""
        match name.strip("_") if name.endswith("__") else name, numbers:
            case "mul" | "rmul", [factor] if self.outer is None:
                return Transform(self.inner * factor)
            case "mul" | "rmul", [factor] if self.outer is not None:
                return Transform(self.inner, self.outer * factor)
            case "div" | "truediv", [divisor] if divisor:
                return self.then("mul", [1 / divisor])
            case "tanh", [] if self.outer is None:
                return Transform(self.inner, 1.0)
            case "float", []:
                return self
        return None


@dataclasses.dataclass
class LogitsSpec:
    """How to get the logits: a head's inputs, and what was done to its output since."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # gives the head's full output
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()
    summary: Transform = dataclasses.field(default_factory=Transform)  # of `transforms`
    result: Tensor | None = None
    share: Any = None  # says which tokens `hidden` has, if it hasn't all

    def compute(self) -> Tensor:
        if self.result is None:
            with torch.enable_grad():  # the first reader may be a metric under no_grad, and the next a loss
                output = self.multiply(self.hidden, self.weight, self.bias)
                self.result = functools.reduce(lambda logits, apply: apply(logits), self.transforms, output)
        return self.result


class _Shell(torch.autograd.Function):
    """A custom autograd function takes its arguments as they are, so the shell needs a real gradient."""

    @staticmethod
    def forward(ctx: Any, spec: LogitsSpec, shape: tuple[int, ...], dtype: torch.dtype, *inputs: Any) -> Tensor:
        ctx.spec = spec
        return placeholder(shape, dtype, spec.hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        spec = ctx.spec

        def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return LogitsSpec(hidden, weight, bias, spec.multiply, spec.transforms).compute()

        inputs = spec.hidden, spec.weight, spec.bias
        return None, None, None, *gradients_through(logits, inputs, ctx.needs_input_grad[3:], grad)


class LazyLogits(StandIn):
    spec: LogitsSpec

    @classmethod
    def of(cls, spec: LogitsSpec, shape: tuple[int, ...], dtype: torch.dtype) -> "LazyLogits":
        logits = _Shell.apply(spec, shape, dtype, spec.hidden, spec.weight, spec.bias).as_subclass(cls)
        logits.spec = spec
        return logits

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first, rest = (args[0], args[1:]) if args else (None, ())
        if (
            isinstance(first, cls)
            and first.spec.result is None
            and (torch.is_grad_enabled() or not first.requires_grad)
            and not kwargs
            and all(isinstance(argument, int | float) for argument in rest)
            and (summary := first.spec.summary.then(name, rest))
        ):
            transforms = (*first.spec.transforms, lambda x: func(x, *rest))
            spec = dataclasses.replace(first.spec, transforms=transforms, summary=summary)
            return cls.of(spec, first.shape, torch.float32 if name == "float" else first.dtype)
        args, kwargs = tree_map_only(cls, lambda logits: logits.spec.compute(), (args, kwargs))
        return func(*args, **kwargs)
