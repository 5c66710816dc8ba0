"""Runs a split layer as one process would, for the sake of a user's code in it.

Each call gathers the layer's weights and takes our patches off, so every rank computes all heads and features with the
model's own code. Gradients and the optimizer's state stay split.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from strategies import compat
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches, Suspendable
from strategies.modules.stack import hidden_input, hidden_output, may_take_mask, with_hidden_input, with_hidden_output
from strategies.ops.quantized import packing_of
from strategies.parameters.placements import Placements, Slot
from strategies.parameters.whole_weights import whole_weights
from strategies.refusal import Refusal
from strategies.tensor.plan import LayerPlan
from strategies.tensor.split import AXIS


def modules_with_parts(layer: nn.Module, plan: LayerPlan) -> set[nn.Module]:
    """Those that get or give some heads, features or tokens only. An attention may return its heads' weights."""
    if plan.tokens:
        return set(layer.modules())
    modules = {inner for linear in plan.linears for inner in linear.module.modules()}
    for owner in [*(block.owner for block in plan.blocks), *(experts.module for experts in plan.experts)]:
        modules.update(each for each in owner.modules() if each is not owner or may_take_mask(owner))
    return modules


class WholeLayer:
    def __init__(
        self, layer: nn.Module, split: Suspendable, placements: Placements, buffers: dict[Slot, Tensor]
    ) -> None:
        """`split` has the patches that split it. `buffers` are the originals of those that have no placement."""
        self.layer = layer
        self.split = split
        self.group = placements.topology.tensor
        self.placements = [each for each in placements.within(layer) if AXIS in {*each.splits, *each.partial_over}]
        inside = set(layer.modules())
        self.buffers = {slot: whole for slot, whole in buffers.items() if slot.module in inside}
        self._unsplit = contextlib.ExitStack()  # open during a forward, and again during its backward

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if any(packing_of(slot.module) for placement in self.placements for slot in placement.slots):
            raise Refusal(
                f"Your code in a {type(self.layer).__name__} needs whole values, and its quantized weights are split. "
                "Use sharding in place of tensor parallelism."
            )
        why = "a user's code in it needs whole values"
        # torch lists a module's hooks before it runs the first, so the layer's own cannot be stopped call by call.
        with Patches() as patches, self.split.without_hooks(self._is_layers_own), self._unsplit:
            patches.keep(before_layer(self.layer, Party.WHOLE_WEIGHTS, self._before, with_kwargs=True), why)
            patches.keep(after_layer(self.layer, Party.WHOLE_WEIGHTS, self._after, always_call=True), why)
            yield

    def _is_layers_own(self, table: dict[int, Any]) -> bool:
        return table is self.layer._forward_pre_hooks or table is self.layer._forward_hooks

    def _unsplit_now(self) -> None:
        stack = self._unsplit
        stack.close()
        stack.enter_context(self.split.without_attributes())
        stack.enter_context(self.split.without_hooks(lambda table: not self._is_layers_own(table)))
        stack.enter_context(whole_weights(self.placements, AXIS, self.group))
        for slot, whole in self.buffers.items():
            own = slot.get()
            stack.callback(slot.set, own)
            slot.set(whole.to(own))

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._unsplit_now()
        hidden = hidden_input(args, kwargs)
        if not hidden.requires_grad:
            return None
        # Autograd runs later nodes first, so it comes to this copy once the layer's backward is done.
        hidden = hidden.clone()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._unsplit.close())
        return with_hidden_input(args, kwargs, hidden)

    def _after(self, _: nn.Module, __: Any, output: Any) -> Any:
        self._unsplit.close()
        if output is None or not hidden_output(output).requires_grad:  # None after an error
            return None
        hidden_output(output).register_hook(self._before_backward)
        # Sharding hooks the copy, and so gathers its weights before we do.
        return with_hidden_output(output, hidden_output(output).clone())

    def _before_backward(self, _: Tensor) -> None:
        """Checkpointing may run any part of the layer again."""
        self._unsplit_now()
        compat.after_this_backward(self._unsplit.close)
