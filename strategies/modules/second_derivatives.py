"""Refuses `create_graph=True` through layers whose backward sends tensors or frees weights."""

from typing import Any

import torch
from torch import Tensor, nn

from strategies.modules.patches import Patches
from strategies.modules.stack import hidden_output
from strategies.refusal import Refusal


def refuse_second_derivatives(layers: list[nn.Module], patches: Patches) -> None:
    """A backward from the loss passes the last layer, and one to the embeddings passes the first."""
    for layer in dict.fromkeys([*layers[:1], *layers[-1:]]):
        patches.keep(layer.register_forward_hook(_watch, prepend=True), "refuses second derivatives")


def _watch(_: nn.Module, __: Any, output: Any) -> None:
    if hidden_output(output).requires_grad:
        hidden_output(output).register_hook(_refuse_if_recorded)


def _refuse_if_recorded(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise Refusal(
            "A backward with create_graph=True cannot pass through layers that are split, sharded or offloaded. For "
            "a gradient penalty, use plain data parallelism."
        )
