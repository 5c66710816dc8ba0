"""Attention under any mask and with any kernel, a tile of queries at a time, so that nothing is length x length."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from strategies.context.access import Kernel
from strategies.tensors.lazy_rows import takes_all

TILE_ELEMENTS = 2**22  # of one head's scores


@dataclass(eq=False)
class DeferredMask:
    """Stands for a mask that has not been built."""

    length: int
    tile_length: int
    is_seen: Callable[[range, range], Tensor]  # for those queries and keys, flags of (rows, 1, queries, keys)
    build: Callable[[range, range], Any]  # the same, as the model's kernel takes it

    def __getitem__(self, index: Any) -> Any:
        return self if isinstance(index, tuple) and takes_all(index) else self.whole[index]

    @functools.cached_property
    def whole(self) -> Any:
        return self.build(range(self.length), range(self.length))

    @functools.cached_property
    def tiles(self) -> list[tuple[range, range]]:
        """Each tile's queries, and the keys that they need. The layers share one wait for the device."""
        positions = range(self.length)
        tiles = [positions[start : start + self.tile_length] for start in positions[:: self.tile_length]]
        edges = []
        for queries in tiles:
            is_seen = self.is_seen(queries, positions)
            # A kernel may spread a query that sees nothing over all keys.
            is_needed = (is_seen.any(dim=(0, 1, 2)) | ~is_seen.any(-1).all()).byte()
            edges.append(torch.stack([is_needed.argmax(), self.length - is_needed.flip(0).argmax()]))
        return [(queries, range(*ends)) for queries, ends in zip(tiles, torch.stack(edges).tolist(), strict=True)]


def built(argument: Any) -> Any:
    return argument.whole if isinstance(argument, DeferredMask) else argument


@torch.compiler.disable
def attend_in_tiles(
    kernel: Kernel, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: DeferredMask, settings: dict[str, Any]
) -> Tensor:
    """Backward computes each tile's scores again."""

    def attend(queries: range, keys: range, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (each[:, :, keys.start : keys.stop] for each in (key, value))
        return kernel(module, query, key, value, mask.build(queries, keys), **settings)[0]

    parts = zip(mask.tiles, query.split(mask.tile_length, 2), strict=True)
    return torch.cat([checkpoint(attend, *tile, part, key, value, use_reentrant=False) for tile, part in parts], 1)
