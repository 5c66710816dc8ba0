"""Tells a sharded layer that backward has come, where it doesn't come through the layer's output.

FSDP2 gathers a layer when the gradient of its output arrives. A tensor can also leave a layer in a key-value cache,
or through a hook. If the loss uses only that one, backward would run the layer's operators without its weights.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from strategies import compat
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.sharding.base import Part


class SideDoors:
    def __init__(self, part: Part, enter: Callable[[nn.Module], None]) -> None:
        self.is_watching = False
        self._part = part
        self._enter = enter
        self._has_hooks = False
        self._first_node = 0  # autograd's number for the first node of the running layer
        self._calls: list[tuple[nn.Module, int, list[Any]]] = []  # each with that number, and its outputs' nodes

    def start_watching(self) -> None:
        """The hooks come only now, so that a model without a user's code pays nothing."""
        self.is_watching = True
        self._calls = []
        why = "backward may enter a layer through a cache or a hook"
        for layer in () if self._has_hooks else self._part.layers:
            self._part.patches.keep(before_layer(layer, Party.FSDP2, self._before_forward), why)
            self._part.patches.keep(after_layer(layer, Party.FSDP2, self._after_forward), why)
        self._has_hooks = True

    def before_backward(self) -> None:
        """From inside the pass. Hooks every node of the layers whose outputs it will not reach."""
        while self._calls:
            layer, first_node, outputs = self._calls.pop()
            if not any(map(compat.will_backward_run, outputs)):
                enter = functools.partial(self._before_node, layer)
                for node in _nodes_from(outputs, first_node):
                    node.register_prehook(enter)

    def _before_forward(self, *_: Any) -> None:
        self._first_node = compat.next_node_number()

    def _after_forward(self, layer: nn.Module, _: Any, output: Any) -> None:
        nodes = [leaf.grad_fn for leaf in compat.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
        if nodes and self.is_watching:
            self._calls.append((layer, self._first_node, nodes))

    def _before_node(self, layer: nn.Module, _: Any) -> None:
        self._enter(layer)


def _nodes_from(outputs: list[Any], first_node: int) -> set[Any]:
    """Those that lead to `outputs`, and were made since `first_node`. A leaf's node is shared with other calls."""
    found = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node.next_functions and compat.number_of(node) >= first_node:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
