"""Takes the place of an experts module's `forward`. No token is dropped.

    1. Sort the (token, expert) pairs by expert, and tell the group how many each expert gets.
    2. An all-to-all carries each pair's row to the rank that holds its expert.
    3. The module's own forward runs on what arrived, as if each row had chosen one expert with weight 1.
    4. An all-to-all carries the results back, where they are weighted and summed.

So the experts compute in their own way and dtype, and the router gets its gradient where it ran.
"""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.expert.all_to_all_plan import AllToAllPlan
from strategies.expert.exchange import OwnTokens, Permute
from strategies.expert.grouped import GroupedProducts
from strategies.expert.shares import LayerExperts
from strategies.layers.linear import SplitLayer
from strategies.mesh.collectives import Group
from strategies.mesh.layout import split_evenly
from strategies.ops.functions import JoinAlong
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients


class ExpertsUnit(nn.Module):
    """Holds one layer's experts for sharding to gather. It is no part of the model, where a layer would claim it."""

    def __init__(self, experts: nn.Module, gradients: WeightGradients) -> None:
        super().__init__()
        self.experts = experts
        self.run = experts.forward
        self.gradients = gradients

    def forward(self, *inputs: Tensor, instead: Callable[..., Tensor] | None = None) -> Tensor:
        if instead is not None:
            return instead(*inputs)
        rows, ids, weights = inputs
        stacks = (each for each in self.parameters() if type(each) is nn.Parameter and each.ndim == 3)
        trained = [each for each in stacks if each.requires_grad and torch.is_grad_enabled()]
        with GroupedProducts(trained, self.gradients) if trained else contextlib.nullcontext():
            output = self.run(rows, ids, weights)
        return compat.reshape_as_new(output, (len(rows), -1))


class Dispatch(SplitLayer):
    """The ranks of `tensor` hold the same tokens, so each sends a run of them."""

    def __init__(
        self,
        experts: LayerExperts,
        state: LayerState,
        tensor: Group,
        plan_all_to_all: Callable[[Tensor, bool], AllToAllPlan],
    ) -> None:
        super().__init__(experts.called, state)
        self.unit = ExpertsUnit(experts.called, state.gradients)
        self.own_forward = experts.called.forward
        self.with_all_experts: Callable[[], AbstractContextManager[Any]]  # set once they are cut
        self.tensor = tensor
        self.plan_all_to_all = plan_all_to_all
        self._names = list(inspect.signature(type(experts.module).forward).parameters)[1:]

    @torch.compiler.disable
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        inputs = (*args, *(kwargs[name] for name in self._names[len(args) :]))
        if self.module in self.state.whole:
            return self.unit(*inputs, instead=self._run_whole)
        return self.route(*inputs)

    def _run_whole(self, *inputs: Tensor) -> Tensor:
        """The weights travel in place of the tokens, so a user's code sees this replica's tokens and no others."""
        # Its plan goes unused. It notes the load, and refuses ranks that would gather different layers' weights.
        self.plan_all_to_all(self._chosen_experts(*inputs), False)
        with self.with_all_experts():
            return self.own_forward(*inputs)

    def _chosen_experts(self, *inputs: Tensor) -> Tensor:
        return inputs[1].flatten()

    def route(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        tokens, index, weights = (each.flatten(0, -2) for each in (hidden, index, weights))
        if self.tensor.size == 1:
            output = self._mix(tokens, index, weights)
        else:
            own = (OwnTokens.apply(self.tensor, each) for each in (tokens, index, weights))
            output = JoinAlong.apply(self.tensor, self._mix(*own), 0, split_evenly(len(tokens), self.tensor.size))
        return compat.reshape_as_new(output, (*hidden.shape[:-1], output.shape[-1]))

    def _mix(self, tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Takes (tokens, width), and the experts and their weights as (tokens, top_k)."""
        order = index.flatten().argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        transfer = self.plan_all_to_all(index.flatten(), tokens.requires_grad and torch.is_grad_enabled())
        # Another rank's rows may need a gradient, say for an image. Its backward would then wait for ours.
        if transfer.needs_gradient and not tokens.requires_grad:
            tokens = tokens.detach().requires_grad_()
        rows = transfer.send(Permute.apply(tokens, order, inverse, index.shape[1]))
        rows = run_as_top_1(self.unit, rows, transfer.ids, weights.dtype)
        rows = Permute.apply(transfer.send_back(rows), inverse, order, 1)
        return (rows.unflatten(0, index.shape) * weights[..., None]).sum(1).to(rows.dtype)


def run_as_top_1(experts: Callable[..., Any], rows: Tensor, ids: Tensor, weight_dtype: torch.dtype) -> Tensor:
    """Runs each row through its one expert, with weight 1.

    Given no rows, it runs one of zeros. So backward still comes here, and the weights' gradient is zero, not None.
    """
    if len(rows):
        return experts(rows, ids[:, None], rows.new_ones((len(rows), 1), dtype=weight_dtype))
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return run_as_top_1(experts, padded, ids.new_zeros(1), weight_dtype)[:0]
