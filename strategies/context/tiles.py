"""Runs a token-wise block, such as an MLP, on a few tokens at a time, to lower the peak of its activations."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

TILE_TOKENS = 2**14


class TiledForward:
    """While a checkpointed layer is recomputed, its MLP's activations are the peak. Tiles cost one more forward."""

    def __init__(self, module: nn.Module, layer: Any, whole: set[nn.Module]) -> None:
        self.module = module
        self.layer = layer
        self.whole = whole

    def __call__(self, hidden: Tensor) -> Tensor:
        num_tiles = min(hidden.shape[0] * hidden.shape[1] // TILE_TOKENS, hidden.shape[1])
        is_recomputed = getattr(self.layer, "gradient_checkpointing", False) and torch.is_grad_enabled()
        if num_tiles < 2 or not is_recomputed or self.layer in self.whole:
            return self._forward(hidden)
        tiles = hidden.tensor_split(int(num_tiles), 1)
        return torch.cat([checkpoint(self._forward, tile, use_reentrant=False) for tile in tiles], 1)

    def _forward(self, hidden: Tensor) -> Tensor:
        return type(self.module).forward(self.module, hidden)
