"""The axes of parallelism, their degrees, and where each rank sits among them. Pure arithmetic."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

RANK_ORDERS = ("pp_first", "sharding_first")


class Axis(NamedTuple):
    depth: int  # in the rank order. The ranks that talk the most are innermost, and so neighbours.
    splits_batch: bool  # its ranks read different rows
    sums_gradients: bool  # its ranks hold the same parameters, and data parallelism sums over them


def axis(depth: int, *, splits_batch: bool = False, sums_gradients: bool = False) -> Any:
    return field(default=1, metadata={"axis": Axis(depth, splits_batch, sums_gradients)})


@dataclass(frozen=True)
class Layout:
    """The one list of the axes. All but the first have an option named `<axis>_parallel_degree`."""

    data: int = axis(0, splits_batch=True, sums_gradients=True)
    sharding: int = axis(2, splits_batch=True, sums_gradients=True)
    tensor: int = axis(4)
    pipeline: int = axis(1)
    order: str = "pp_first"
    context: int = axis(3, sums_gradients=True)
    on_host: bool = False  # the layers' weights wait in host memory, so that not even one rank has an ordinary model

    @classmethod
    @functools.cache
    def declared_axes(cls) -> dict[str, Axis]:
        return {each.name: each.metadata["axis"] for each in fields(cls) if "axis" in each.metadata}

    @functools.cached_property
    def axes(self) -> tuple[str, ...]:
        """Outermost first."""
        axes, is_batch_first = self.declared_axes(), self.order == "sharding_first"
        return tuple(sorted(axes, key=lambda name: (is_batch_first and not axes[name].splits_batch, axes[name].depth)))

    @property
    def batch_axes(self) -> list[str]:
        return [name for name, each in self.declared_axes().items() if each.splits_batch]

    @property
    def gradient_axes(self) -> list[str]:
        return [name for name, each in self.declared_axes().items() if each.sums_gradients]

    @property
    def model_axes(self) -> list[str]:
        """Their ranks read the same rows, and run one replica between them."""
        return [name for name, each in self.declared_axes().items() if not each.splits_batch]

    @property
    def loss_sharing_axes(self) -> list[str]:
        """Their ranks compute the same loss and sum their gradients, so each takes a share of it."""
        return [name for name in self.model_axes if name in self.gradient_axes]

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(getattr(self, name) for name in axes)

    @property
    def world_size(self) -> int:
        return self.size(self.axes)

    @property
    def num_replicas(self) -> int:
        """How many different micro-batches are in work at once."""
        return self.size(self.batch_axes)

    @property
    def splits_model(self) -> bool:
        return self.world_size > self.data or self.on_host

    @property
    def is_plain(self) -> bool:
        """One process, whose gradients are autograd's own."""
        return self.world_size == 1 and not self.on_host

    def coordinates(self, rank: int) -> dict[str, int]:
        coordinates = {}
        for name in reversed(self.axes):
            rank, coordinates[name] = divmod(rank, getattr(self, name))
        return coordinates

    def rank_at(self, within: Iterable[str] | None = None, **coordinates: int) -> int:
        """In the world, or in the group that spans the axes `within`. An axis that is left out is at 0."""
        rank = 0
        for name in self.axes if within is None else filter(set(within).__contains__, self.axes):
            rank = rank * getattr(self, name) + coordinates.get(name, 0)
        return rank

    def replica_of(self, rank: int) -> int:
        return self.rank_at(self.batch_axes, **self.coordinates(rank))


def split_evenly(count: int, num_parts: int) -> list[range]:
    """Consecutive ranges that cover `count`, differ in length by one at most, and put the longer first."""
    size, extra = divmod(count, num_parts)
    edges = [part * size + min(part, extra) for part in range(num_parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(num_parts)]
