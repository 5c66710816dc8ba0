"""Sorts a model's modules for a pipeline, and says which of them each chunk runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from strategies.parameters.placements import Slot
from strategies.pipeline.record import Origin
from strategies.pipeline.remote_tensor import RemoteTensor

# Gives the lists to which hooks add the running model's hidden states, router logits and the like.
CollectedOutputs = Callable[[], Mapping[str, list[Any]]]


@dataclass(frozen=True)
class PipelineModules:
    """A model as a pipeline sees it.

    *Parents* contain a stack of layers, and their own code runs on every chunk. *Units* are the layers, and all other
    modules with weights or dropout; each call of a unit runs on one chunk. A *cut layer* has a chunk's edge after its
    attention: its own code runs on every chunk, and its submodules are units.
    """

    parents: list[nn.Module]
    units: dict[nn.Module, str]  # with their names
    stacks: list[list[nn.Module]]  # in the order in which they run
    cut_layers: set[nn.Module]
    root_slots: dict[Slot, str]  # the *root weights*, which are in no uncut layer, with their names
    output_lengths: dict[nn.Module, int | None]  # of the tuple that a layer returns; None for a bare tensor
    collected: CollectedOutputs

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for stack in self.stacks for layer in stack]


@dataclass
class ChunkModules:
    """One chunk's part of the model."""

    pipeline_modules: PipelineModules
    chunk: int
    last_chunk: int
    layers: list[nn.Module]  # that begin in it
    slots: set[Slot]  # the root weights that it holds
    readers: Mapping[Origin, frozenset[int]]  # the chunks that read each activation, as the probe found
    device: torch.device
    own: set[nn.Module] = field(init=False)  # the units that it can run
    watched: list[nn.Module] = field(default_factory=list)  # the model's modules that have a user's code
    names: dict[nn.Module, str] = field(default_factory=dict)  # of all its modules, while some are watched
    has_later_chunk_here: bool = False  # on the same stage

    def __post_init__(self) -> None:
        self.is_last = self.chunk == self.last_chunk
        self.first_layers = {stack[0] for stack in self.pipeline_modules.stacks}
        self._foreign = [slot for slot in self.pipeline_modules.root_slots if slot not in self.slots]
        self._stand_ins: dict[tuple[Slot, torch.dtype], RemoteTensor] = {}
        holders = {slot.module for slot in self._foreign} | set(self.pipeline_modules.layers)
        self.own = {unit for unit in self.pipeline_modules.units if holders.isdisjoint(unit.modules())}
        self.own |= set(self.layers) - self.pipeline_modules.cut_layers

    @contextlib.contextmanager
    def without_foreign_weights(self) -> Iterator[None]:
        """Inside, other chunks' root weights are placeholders, whose origin is their name."""
        originals = [slot.get() for slot in self._foreign]
        for slot, tensor in zip(self._foreign, originals, strict=True):
            key = (slot, tensor.dtype)
            if key not in self._stand_ins:
                name = self.pipeline_modules.root_slots[slot]
                self._stand_ins[key] = RemoteTensor.of(name, tensor.shape, tensor.dtype, self.device)
                self._stand_ins[key].is_weight = True
            slot.set(self._stand_ins[key])
        try:
            yield
        finally:
            for slot, tensor in zip(self._foreign, originals, strict=True):
                slot.set(tensor)
