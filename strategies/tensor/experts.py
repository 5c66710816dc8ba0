"""Tensor parallelism for a mixture's experts: a rank keeps some inner features of each, and the outputs are summed."""

import copy
import functools
import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.layers.linear import SplitLayer
from strategies.mesh.layout import split_evenly
from strategies.modules.experts import is_experts, wrappers_of
from strategies.modules.overlay import Overlay
from strategies.ops.functions import SumGradient, SumOverGroup
from strategies.ops.products import LayerState, Products
from strategies.parameters.placements import Slot, Span, is_plain_parameter
from strategies.tensor.plan import ExpertsSplit, SpansByRank, WeightSplit
from strategies.trials.harness import attempt, calls_foreign_code, is_close

_ALIGNMENT = 8  # grouped products need rows of whole 16 bytes
_UP = re.compile("(gate_up|gate|up)_proj")
_DOWN = "down_proj"
_OUTPUT_BIAS = "down_proj_bias"


class SplitExperts(SplitLayer):
    """Runs the module's own forward. The hidden state and the routing weights each get a term of their gradient."""

    def __init__(self, module: nn.Module, state: LayerState, output_bias: str | None) -> None:
        super().__init__(module, state)
        self.products = Products(state, [], state.group)
        self.muted = output_bias if state.group.rank else None  # the sum must hold the bias once

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module
        products = self.products

        def enter(value: Any) -> Any:
            return SumGradient.apply(products, value) if isinstance(value, Tensor) and value.requires_grad else value

        own = Overlay(module, **{self.muted: 0 * getattr(module, self.muted)}) if self.muted else module
        term = type(module).forward(own, *map(enter, args), **{name: enter(each) for name, each in kwargs.items()})
        return SumOverGroup.apply(products, term)


def has_stacked_experts(module: nn.Module) -> bool:
    return is_experts(module) or getattr(module._parameters.get(_DOWN), "ndim", 0) == 3


def plan_experts(
    module: nn.Module, layer: nn.Module, light: nn.Module, arguments: Any, degree: int
) -> ExpertsSplit | None:
    """For `light`, its twin in a light copy, which was called with `arguments`. None where no cut is proved."""
    weights = dict(module.named_parameters(recurse=False))
    is_plain = all(map(is_plain_parameter, weights.values())) and "forward" not in vars(module)
    if _DOWN not in weights or weights[_DOWN].ndim != 3 or not is_plain:
        return None
    if not all(_is_lora(each, weights) for each in wrappers_of(light, layer)):
        return None
    # Families differ in which dim of the down projection has the inner features, and in how gate and up are fused.
    for inner_dim, is_interleaved in itertools.product((2, 1), (False, True)):
        width = weights[_DOWN].shape[inner_dim]
        dims = {name: -1 if each.ndim == 2 else 3 - inner_dim for name, each in weights.items() if _UP.match(name)}
        dims = {name: dim % weights[name].ndim for name, dim in dims.items()} | {_DOWN: inner_dim}
        repeats = {name: weights[name].shape[dim] // width for name, dim in dims.items()}  # 2 for gate and up in one
        unit = math.gcd(width, _ALIGNMENT)
        if width // unit < degree or 0 in repeats.values():
            continue
        if not attempt(functools.partial(_is_proved, light, arguments, dims, repeats, is_interleaved)):
            continue
        runs = [range(run.start * unit, run.stop * unit) for run in split_evenly(width // unit, degree)]
        cuts = [
            WeightSplit(Slot(light, name), dims[name], _shares(runs, repeats[name], is_interleaved)) for name in dims
        ]
        cuts += [WeightSplit(Slot(light, name)) for name in weights if name not in dims]
        cuts += _adapter_cuts(light, layer, cuts)
        return ExpertsSplit(light, cuts, _OUTPUT_BIAS if _OUTPUT_BIAS in weights else None)
    return None


def _shares(runs: list[range], repeats: int, is_interleaved: bool) -> SpansByRank:
    """Of a gate and an up projection that lie feature by feature, or one after the other."""
    if is_interleaved:
        return tuple((Span(run.start * repeats, len(run) * repeats),) for run in runs)
    return tuple(tuple(Span(part * runs[-1].stop + run.start, len(run)) for part in range(repeats)) for run in runs)


@torch.no_grad()
def _is_proved(light: Any, arguments: Any, dims: dict[str, int], repeats: dict[str, int], is_interleaved: bool) -> bool:
    """On experts with four inner features. The sum holds for any weights and inputs, so the gradients' does too."""
    runs = [range(1), range(1, 4)]  # of two ranks
    whole = {}
    for name, weight in light.named_parameters(recurse=False):
        shape = [4 * repeats[name] if dim == dims.get(name) else size for dim, size in enumerate(weight.shape)]
        noise = torch.randn(shape[1:]) / max(shape[1:], default=1) ** 0.5
        whole[name] = noise.expand(shape)

    @calls_foreign_code
    def run(weights: dict[str, Tensor]) -> Tensor:
        small = copy.copy(light)
        small._parameters = weights
        args, kwargs = compat.tree_map_only(Tensor, Tensor.clone, arguments)
        return type(light).forward(small, *args, **kwargs)

    def share(rank: int) -> dict[str, Tensor]:
        own = dict(whole)
        if rank and _OUTPUT_BIAS in own:
            own[_OUTPUT_BIAS] = torch.zeros_like(own[_OUTPUT_BIAS])
        for name, dim in dims.items():
            spans = _shares(runs, repeats[name], is_interleaved)[rank]
            own[name] = torch.cat([whole[name].narrow(dim, span.start, span.length) for span in spans], dim)
        return own

    want = run(whole)
    return isinstance(want, Tensor) and is_close(run(share(0)) + run(share(1)), want, 2e-3)


def _is_lora(wrapper: nn.Module, weights: dict[str, Any]) -> bool:
    """Whether it is peft's wrapper for `target_parameters`, around one of `weights`."""
    return getattr(wrapper, "parameter_name", None) in weights and hasattr(wrapper, "_did_swap_in_out_features")


def _adapter_cuts(experts: nn.Module, layer: nn.Module, cuts: list[WeightSplit]) -> list[WeightSplit]:
    """Of LoRA's two factors, one has the features that are cut, and the other gets a term of its gradient."""
    found = []
    wrapper: Any
    for wrapper in wrappers_of(experts, layer):
        cut = next(each for each in cuts if each.slot.name == wrapper.parameter_name)
        has_outputs = (cut.dim == 1) == wrapper._did_swap_in_out_features
        for factors, dim, is_cut in ((wrapper.lora_A, 1, not has_outputs), (wrapper.lora_B, 0, has_outputs)):
            found += [
                WeightSplit(Slot(each, "weight"), dim, cut.shares if is_cut else None) for each in factors.values()
            ]
    return found
