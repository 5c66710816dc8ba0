"""Dropout masks that differ between the ranks of a replica where their activations do."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.modules.dropouts import Dropouts
from strategies.tensors.checksum import tensor_checksum
from strategies.trials import randomness


class OwnDropout:
    """Gives a rank an RNG state of its own while it works on its own heads or tokens.

    Elsewhere activations are replicated, and the group's common state keeps the masks alike. The own
    state is a function of the common one, so activation checkpointing replays both.
    """

    def __init__(self, group: Group, device: torch.device, dropouts: Dropouts) -> None:
        self.group = group
        self.device = device
        self.dropouts = dropouts
        self._states: tuple[Tensor, Tensor] | None = None

    def hook(self, action: Callable[[], None]) -> Callable[..., None]:
        """Runs `action` only while the model has dropout, since it costs host time and breaks a compiled graph."""
        dropouts = self.dropouts
        eagerly = torch.compiler.disable(action)
        return lambda *_: eagerly() if dropouts.are_on else None

    def enter(self) -> None:
        common = randomness.get_state(self.device)
        own = randomness.seeded_state(self.device, tensor_checksum(common, self.group.rank))
        randomness.set_state(self.device, own)
        self._states = common, own

    def stay_in(self) -> None:
        if self._states is None:
            self.enter()

    def bookmark(self) -> Callable[[], None]:
        """For a recomputation that begins inside the present region. Checkpointing restores the generator itself."""
        return functools.partial(setattr, self, "_states", self._states)

    def leave(self) -> None:
        """Does nothing where the own state is not in use."""
        if self._states is None:
            return
        common, own = self._states
        self._states = None
        current = randomness.get_state(self.device)
        randomness.set_state(self.device, common)
        if not torch.equal(current, own):
            torch.rand((), device=self.device)  # so that the next region gets other masks

    def forget(self) -> None:
        """Checkpointing may break a recomputation off inside a region, and then restores the state itself."""
        self._states = None
