"""The backward of an autograd function that differentiates a plain formula in place of having one of its own."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_through(
    function: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Of `function(*inputs)`. In a backward with `create_graph`, they can be differentiated again."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Autograd stops at these aliases. With the real ones, a tied weight would be reached through `inputs` too.
        aliases = [
            (each.view_as(each) if creates_graph else each.detach().requires_grad_()) if is_needed else each
            for each, is_needed in zip(inputs, needs, strict=True)
        ]
        wanted = list(itertools.compress(aliases, needs))
        grads = iter(torch.autograd.grad(function(*aliases), wanted, grad, create_graph=creates_graph))
    return [next(grads) if is_needed else None for is_needed in needs]
