"""Learns from one tiny forward whether a model can be cut, and which end needs which weights.

Autograd's graph shows what depends on what, for any family. The graph is cut at every layer boundary,
so whatever still connects two layers went around the hidden state, and a pipeline would lose it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from strategies.compat import tree_leaves
from strategies.pipeline.window import Window
from strategies.placements import Slot, named_slots
from strategies.refusal import Refusal
from strategies.stack import hidden_input, hidden_output, with_hidden_input, with_hidden_output


@dataclass(frozen=True)
class StackStructure:
    """The weights outside the layers, by the end that needs them. One that the probe missed is at both."""

    stack: nn.ModuleList
    first: list[Slot]
    last: list[Slot]
    output_length: int | None

    def window(self, layers: range, is_last: bool, device: torch.device) -> Window:
        own = {*(self.first if layers.start == 0 else ()), *(self.last if is_last else ())}
        foreign = [slot for slot in dict.fromkeys([*self.first, *self.last]) if slot not in own]
        return Window(self.stack, layers, is_last, foreign, self.output_length, device)


def probe(model: nn.Module, stack: nn.ModuleList, forward: Callable[[], Any]) -> StackStructure:
    """`forward` runs the full model on a tiny input. Raises `Refusal` with the cause, for the caller to frame."""
    with _as_leaves(model) as leaves, torch.enable_grad():
        with _cut_at_layers(stack) as calls:
            outputs = _tensors(forward())
        if [call.layer for call in calls] != list(stack):
            raise Refusal("its layers don't each run once, in order")
        for index, call in enumerate(calls):
            if index and call.given is not calls[index - 1].passed_on:
                raise Refusal(f"it changes the hidden state between its layers {index - 1} and {index}")
            own = {leaves.get(slot) for _, slot in named_slots(call.layer)}
            if not _leaves_behind([hidden_output(call.output)]) <= own | {call.hidden}:
                raise Refusal(f"its layer {index} takes state from elsewhere in the model, beside the hidden state")
        in_layers = {slot for _, slot in named_slots(stack)}
        root_slots = {slot: leaf for slot, leaf in leaves.items() if slot not in in_layers}
        before, after = _leaves_behind([calls[0].given]), _leaves_behind(outputs)
        if not after <= {*root_slots.values(), calls[-1].passed_on}:
            raise Refusal("its outputs draw on earlier layers than the last, as a router's auxiliary loss does")
        structure = StackStructure(
            stack,
            first=[slot for slot, leaf in root_slots.items() if leaf in before or leaf not in after],
            last=[slot for slot, leaf in root_slots.items() if leaf in after or leaf not in before],
            output_length=None if isinstance(calls[0].output, Tensor) else len(calls[0].output),
        )
    return structure


def verify_chunks(
    model: nn.Module, structure: StackStructure, cut: Sequence[range], forward: Callable[[], Any]
) -> None:
    """Run the chunks one after another, which also catches state that carries no gradient."""
    with _as_leaves(model), torch.no_grad():
        expected, result = _tensors(forward()), None
        for index, layers in enumerate(cut):
            result = structure.window(layers, index == len(cut) - 1, expected[0].device).run(forward, result)
    actual = _tensors(result)
    if len(actual) != len(expected) or not all(
        got.shape == want.shape and torch.allclose(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)
        for got, want in zip(actual, expected, strict=True)
    ):
        raise Refusal("its chunks, run in turn, don't give its outputs, so state crosses its layers")


@dataclass
class _Call:
    layer: nn.Module
    given: Tensor
    hidden: Tensor  # `given`, cut from its history
    output: Any = None
    passed_on: Tensor | None = None  # the output's hidden state, cut likewise


@contextlib.contextmanager
def _cut_at_layers(stack: nn.ModuleList) -> Iterator[list[_Call]]:
    calls: list[_Call] = []

    def before(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = hidden_input(args, kwargs)
        calls.append(_Call(layer, given, given.detach().requires_grad_()))
        return with_hidden_input(args, kwargs, calls[-1].hidden.clone())

    def after(layer: nn.Module, _: Any, output: Any) -> Any:
        passed_on = hidden_output(output).detach().requires_grad_()
        calls[-1].output, calls[-1].passed_on = output, passed_on
        return with_hidden_output(output, passed_on)

    with contextlib.ExitStack() as hooks:
        for layer in stack.children():
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        yield calls


@contextlib.contextmanager
def _as_leaves(model: nn.Module) -> Iterator[dict[Slot, Tensor]]:
    """Eval mode, with a leaf of its own in every parameter's slot, so that frozen and tied ones show too."""
    originals = {slot: slot.get() for _, slot in named_slots(model)}
    leaves = {
        slot: tensor.detach().requires_grad_()
        for slot, tensor in originals.items()
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    }
    modes = {module: module.training for module in model.modules()}
    try:
        for slot, leaf in leaves.items():
            slot.set(leaf)
        for module in modes:
            module.training = False  # `eval()` would also make transformers swap kernels
        with torch.random.fork_rng(devices=[]):
            yield leaves
    finally:
        for slot in leaves:
            slot.set(originals[slot])
        for module, is_training in modes.items():
            module.training = is_training


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _leaves_behind(tensors: list[Tensor]) -> set[Tensor]:
    found = {tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.add(node.variable)
    return found
