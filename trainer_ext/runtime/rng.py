"""RNG states that stay equal across the ranks of a replica, even if a callback draws numbers on one of them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from strategies.mesh.topology import Topology
from strategies.trials import randomness


class RngState(NamedTuple):
    """Python's, NumPy's and torch's global generators."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    device: torch.Tensor

    @classmethod
    def capture(cls, device: torch.device) -> "RngState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), randomness.get_state(device))

    @classmethod
    def seeded(cls, device: torch.device, *key: object) -> "RngState":
        source = random.Random(repr(key))
        numpy = np.random.RandomState(source.getrandbits(32)).get_state()
        cpu, on_device = (randomness.seeded_state(d, source.getrandbits(63)) for d in (torch.device("cpu"), device))
        return cls(source.getstate(), numpy, cpu, on_device)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        randomness.set_state(device, self.device)


class RngScope:
    """An RNG state that is swapped into the global generators while it is active. With none set, nothing is swapped."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state: RngState | None = None
        self._is_active = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self.state is None or self._is_active:
            yield
            return
        outer = RngState.capture(self.device)
        self._is_active = True
        self.state.restore(self.device)
        try:
            yield
        finally:
            self.state = RngState.capture(self.device)
            self._is_active = False
            outer.restore(self.device)


class RngTracker:
    """`common` orders the data, alike on all ranks. `replica` serves collators, the loss and dropout.

    With one replica they are one state, which gives one process's random numbers.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.common = RngScope(topology.device)
        self.replica = self.common if topology.batch.size == 1 else RngScope(topology.device)

    def start(self) -> None:
        """Go on from rank 0's global generators. Collective."""
        device = self.topology.device
        if self.topology.world.size == 1:
            return
        self.common.state = state = self.topology.cpu_world.broadcast_object(RngState.capture(device), 0)
        if self.replica is not self.common:
            self.replica.state = RngState.seeded(device, state.cpu.tolist(), self.topology.batch.rank)

    def finish(self) -> None:
        """Copy the state to the global generators, so that a second run doesn't repeat the numbers."""
        if self.common.state is not None:
            self.common.state.restore(self.topology.device)
