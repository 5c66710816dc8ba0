"""The groups that one rank belongs to, for a layout."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from strategies.collectives import Group
from strategies.layout import Layout
from strategies.process_groups import join_group

CPU = torch.device("cpu")


class Topology:
    """Every rank must build this at the same point, since it creates process groups."""

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta | None = None) -> None:
        self.layout, self.device, self._timeout = layout, device, timeout
        self.world = self.along(*layout.axes)
        self.rank = self.world.rank
        self.data, self.sharding = self.along("data"), self.along("sharding")
        self.tensor, self.pipeline = self.along("tensor"), self.along("pipeline")
        # The ranks that hold the same part of the model and see different data.
        self.replicas = self.along("data", "sharding")
        # Decisions and shapes travel between CPUs, so that reading one never waits for a GPU.
        self.host = self.along(*layout.axes, device=CPU)
        # The ranks that see the same data, and hold one model between them.
        self.replica_host = self.along("pipeline", "tensor", device=CPU)
        self.mesh: DeviceMesh | None = None
        if layout.world_size > 1:
            groups: list[Any] = [getattr(self, axis).process_group for axis in layout.axes]
            ranks = torch.arange(layout.world_size, device=CPU).view(layout.shape)
            self.mesh = DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=layout.axes)

    def rank_of_stage(self, stage: int) -> int:
        """The world rank that differs from this one in its pipeline stage alone."""
        return self.layout.rank_at(**self.layout.coordinates(self.rank) | {"pipeline": stage})

    def along(self, *axes: str, device: torch.device | None = None, thread: str = "main") -> Group:
        """The ranks that differ from this one on `axes` alone. Collective."""
        if self.layout.world_size == 1:
            return Group()
        members = defaultdict(list)
        for rank in range(self.layout.world_size):
            members[tuple(at for axis, at in self.layout.coordinates(rank).items() if axis not in axes)].append(rank)
        return join_group(tuple(map(tuple, members.values())), device or self.device, self._timeout, thread)
