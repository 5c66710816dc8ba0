"""The axes of parallelism, their degrees, and where each rank sits among them. Pure arithmetic."""

import functools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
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
    expert: int = 1  # adds no ranks, so it is an axis only in `of_experts`

    @classmethod
    @functools.cache
    def declared_axes(cls) -> dict[str, Axis]:
        return {each.name: each.metadata["axis"] for each in fields(cls) if "axis" in each.metadata}

    @functools.cached_property
    def axes(self) -> tuple[str, ...]:
        """Outermost first."""
        axes = self.declared_axes()
        is_batch_first = self.order == "sharding_first"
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
        """Their ranks compute the same loss and sum their gradients, so the sum is divided by their number."""
        return [name for name in self.model_axes if name in self.gradient_axes]

    @property
    def stage_axes(self) -> list[str]:
        """Their ranks hold the same layers. Innermost first."""
        return [name for name in reversed(self.axes) if name != "pipeline"]

    @functools.cached_property
    def expert_factors(self) -> dict[str, int]:
        """How many neighbours along each axis share a layer's experts. The innermost axes give all that they can."""
        factors = {}
        left = self.expert
        for name in self.stage_axes:
            factors[name] = math.gcd(left, getattr(self, name))
            left //= factors[name]
        return factors

    @property
    def experts_span_replicas(self) -> bool:
        """Then a replica's forward needs other replicas, as it does at stage 3."""
        return any(self.expert_factors[name] > 1 for name in self.batch_axes)

    def of_experts(self) -> "ExpertLayout":
        left = {name: getattr(self, name) // factor for name, factor in self.expert_factors.items()}
        return ExpertLayout(**asdict(self) | left, dense=self)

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
        return self.world_size > self.data or self.on_host or self.expert > 1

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


@dataclass(frozen=True)
class ExpertLayout(Layout):
    """The same ranks as the experts' weights see them. Each axis keeps what the expert axis has not taken from it."""

    tensor: int = axis(4, sums_gradients=True)  # tensor ranks send different tokens to the experts
    expert: int = axis(5)
    dense: Layout = Layout()

    def coordinates(self, rank: int) -> dict[str, int]:
        coordinates = self.dense.coordinates(rank) | {"expert": 0}
        for name, factor in reversed(self.dense.expert_factors.items()):
            coordinates[name], place = divmod(coordinates[name], factor)
            coordinates["expert"] = coordinates["expert"] * factor + place
        return coordinates

    def rank_at(self, within: Iterable[str] | None = None, **coordinates: int) -> int:
        if within is not None:
            return super().rank_at(within, **coordinates)
        left = coordinates.pop("expert", 0)
        dense = self.dense
        for name, factor in dense.expert_factors.items():
            left, place = divmod(left, factor)
            coordinates[name] = coordinates.get(name, 0) * factor + place
        return dense.rank_at(None, **coordinates)


def split_evenly(count: int, num_parts: int) -> list[range]:
    """Consecutive ranges that cover `count`, differ in length by one at most, and put the longer first."""
    size, extra = divmod(count, num_parts)
    edges = [part * size + min(part, extra) for part in range(num_parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(num_parts)]
