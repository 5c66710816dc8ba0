"""The process groups that one rank belongs to: one for each axis of a layout, and some over several axes."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.mesh.process_groups import Partition, group_of_one, join_group

CPU = torch.device("cpu")


class Topology:
    """Every rank must build this at the same point, since it creates process groups."""

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta | None = None) -> None:
        self.layout = layout
        self.device = device
        self._timeout = timeout
        self.world = self.along(layout.axes)
        self.rank = self.world.rank
        self.axis = {name: self.along([name]) for name in layout.axes}
        self.batch = self.along(layout.batch_axes)  # one rank of each replica
        self.gradient = self.along(layout.gradient_axes)  # the ranks whose gradients are summed
        self.num_loss_copies = layout.size(layout.loss_sharing_axes)  # of those, how many have the same loss
        # Flags and shapes go over gloo on the CPU, so that reading one never waits for a GPU.
        self.cpu_world = self.along(layout.axes, CPU)
        self.cpu_model = self.along(layout.model_axes, CPU)  # the ranks of one replica

    def __getattr__(self, name: str) -> Group:
        """An axis's group, such as `topology.tensor`."""
        if name not in vars(self).get("axis", ()):
            raise AttributeError(name)
        return self.axis[name]

    def of_experts(self) -> "Topology":
        """The same ranks as the experts' weights see them. Collective."""
        return Topology(self.layout.of_experts(), self.device, self._timeout)

    def rank_beside(self, **coordinates: int) -> int:
        """The world rank that differs from this one in these coordinates alone."""
        return self.layout.rank_at(None, **self.layout.coordinates(self.rank) | coordinates)

    def ranks_along(self, axes: Sequence[str]) -> tuple[int, ...]:
        """The world ranks that differ from this one on `axes` alone."""
        return next(each for each in self._partition(axes) if self.rank in each)

    def mesh_over(self, **dims: Sequence[str]) -> DeviceMesh:
        """A mesh through this rank, each of whose dims spans some axes. Collective."""
        layout = self.layout
        spans = list(dims.values())
        ranks = torch.empty([layout.size(axes) for axes in spans], dtype=torch.int, device=CPU)
        for rank in self.ranks_along([*itertools.chain(*spans)]):
            ranks[tuple(layout.rank_at(axes, **layout.coordinates(rank)) for axes in spans)] = rank
        groups: list[Any] = [self.along(axes).process_group or group_of_one(self.device) for axes in spans]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(dims))

    def along(self, axes: Sequence[str], device: torch.device | None = None, thread: str = "main") -> Group:
        """The ranks that differ from this one on `axes` alone. Collective."""
        if self.layout.world_size == 1:
            return Group()
        return join_group(self._partition(axes), device or self.device, self._timeout, thread)

    def _partition(self, axes: Sequence[str]) -> Partition:
        members = defaultdict(list)
        for rank in range(self.layout.world_size):
            on_other_axes = tuple(at for name, at in self.layout.coordinates(rank).items() if name not in axes)
            members[on_other_axes].append(rank)
        return tuple(map(tuple, members.values()))
