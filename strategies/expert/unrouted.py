"""Experts that are not told their routes, as Llama 4's are not.

They get a block of all tokens for each expert, in which a token that chose another is a row of zeros. The trial shows
that such a row gives zeros and gets no gradient, so only the others travel and are multiplied.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.expert.dispatch import Dispatch
from strategies.expert.shares import LayerExperts


class UnroutedDispatch(Dispatch):
    """Finding the rows and the longest block costs two more waits for the device."""

    def __init__(self, experts: LayerExperts, *args: Any) -> None:
        """Before the experts are cut."""
        super().__init__(experts, *args)
        self._num_experts = experts.module.num_experts
        self.unit.run = functools.partial(_run_in_blocks, experts.module, self.unit.run)

    def _chosen_experts(self, *inputs: Tensor) -> Tensor:
        is_used = inputs[0].flatten(0, -2).any(1)
        return is_used.view(self._num_experts, -1).nonzero()[:, 0]

    def route(self, blocks: Tensor, *_: Tensor) -> Tensor:  # type: ignore[override]
        rows = blocks.flatten(0, -2)
        chosen = rows.any(1).nonzero()[:, 0]
        index = (chosen // (len(rows) // self._num_experts))[:, None]
        output = super().route(rows.index_select(0, chosen), index, torch.ones_like(index, dtype=rows.dtype))
        return output.new_zeros(len(rows), output.shape[1]).index_copy(0, chosen, output)


def _run_in_blocks(module: Any, forward: Callable[[Tensor], Tensor], rows: Tensor, ids: Tensor, _: Tensor) -> Tensor:
    """Each of this rank's experts gets a block as long as the busiest one's."""
    place_in_block = F.one_hot(ids[:, 0], module.num_experts).cumsum(0).gather(1, ids)[:, 0] - 1
    length = int(place_in_block.max()) + 1
    places = ids[:, 0] * length + place_in_block
    blocks = rows.new_zeros(module.num_experts * length, rows.shape[1]).index_copy(0, places, rows)
    return forward(blocks).flatten(0, -2).index_select(0, places)
