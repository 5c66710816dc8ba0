"""DoRA on a matrix that is split or packed.

It scales each output by a trained magnitude over the norm of that output's row in `W + scaling * B A`, a constant for
backward. A layer that is split by output has whole rows. One that is split by input sums its squares over the group.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from strategies.layers.linear import SplitLayer, parameters_of
from strategies.ops.multiply import sum_over_group
from strategies.ops.products import LayerState, Products, matrix_of


class Dora(SplitLayer):
    """Takes the place of the forward of peft's magnitude module, and returns what that adds to the layer's output."""

    def __init__(
        self, module: nn.Module, state: LayerState, multiply: Callable[[Tensor], Tensor], is_row: bool = False
    ) -> None:
        """`multiply` runs the base layer without its siblings."""
        super().__init__(module, state)
        self.multiply = multiply
        self.products = Products(state, [], state.group) if is_row else None

    def __call__(self, inputs: Tensor, *, scaling: float, base_result: Tensor | None = None, **layers: Any) -> Tensor:
        base, down, up = (layers[name] for name in ("base_layer", "lora_A", "lora_B"))
        weight, bias = parameters_of(base)
        with torch.no_grad():
            update = (parameters_of(up)[0] @ parameters_of(down)[0]).to(inputs.dtype)
            squares = (matrix_of(base, weight, inputs.dtype) + scaling * update).float().square().sum(1)
            norms = (squares if self.products is None else sum_over_group(self.products.handle, squares)).sqrt()
        scales = parameters_of(self.module)[0] / norms.to(inputs.dtype)
        product = self.multiply(inputs) if base_result is None else base_result  # dropout gives it other inputs
        product = product if bias is None else product - bias
        return (scales - 1) * product + scales * up(down(inputs)) * scaling


def magnitudes_of(module: nn.Module) -> list[nn.Module]:
    """Of a layer that peft has adapted, one for each DoRA adapter."""
    return list(getattr(module, "lora_magnitude_vector", {}).values())


def other_variants(module: Any) -> list[str]:
    """The kinds of LoRA on a layer that are neither the plain one nor DoRA."""
    return [name for each in module.lora_variant.values() if (name := type(each).__name__) != "DoraLinearVariant"]
