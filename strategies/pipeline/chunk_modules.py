"""Which of a model's modules a chunk runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from strategies.parameters.placements import Slot
from strategies.pipeline.record import Origin
from strategies.pipeline.remote_tensor import RemoteTensor


@dataclass(frozen=True)
class PipelineModules:
    """A model as a pipeline sees it. *Hosts* hold a stack that is cut, and their code runs on every chunk. *Units* are
    the layers and all other modules with weights, or with dropout, and each call of one runs on one chunk. A
    *halved* layer is cut after its attention: its own code runs on every chunk, and its modules are units."""

    parents: list[nn.Module]
    units: dict[nn.Module, str]
    stacks: list[list[nn.Module]]  # in the order in which they run
    cut_layers: set[nn.Module]
    root_slots: dict[Slot, str]  # of the parameters outside the whole layers
    output_lengths: dict[nn.Module, int | None]  # of the tuple that a layer returns; None for a bare tensor
    collected: Callable[[], Mapping[str, list[Any]]]  # the lists to which hooks add the running model's outputs

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for stack in self.stacks for layer in stack]


@dataclass
class ChunkModules:
    pipeline_modules: PipelineModules
    chunk: int
    last_chunk: int
    layers: list[nn.Module]  # that begin in it
    slots: set[Slot]  # the root weights that it holds
    readers: Mapping[Origin, frozenset[int]]  # as the trial found them
    device: torch.device
    own: set[nn.Module] = field(init=False)  # the units that it can run

    def __post_init__(self) -> None:
        self._foreign = [slot for slot in self.pipeline_modules.root_slots if slot not in self.slots]
        self._stand_ins: dict[tuple[Slot, torch.dtype], RemoteTensor] = {}
        holders = {slot.module for slot in self._foreign} | set(self.pipeline_modules.layers)
        self.own = {unit for unit in self.pipeline_modules.units if holders.isdisjoint(unit.modules())}
        self.own |= set(self.layers) - self.pipeline_modules.cut_layers

    @property
    def is_last(self) -> bool:
        return self.chunk == self.last_chunk

    @contextlib.contextmanager
    def without_foreign_weights(self) -> Iterator[None]:
        """Other chunks' root weights give way to stand-ins, whose origin is their name."""
        originals = [slot.get() for slot in self._foreign]
        for slot, tensor in zip(self._foreign, originals, strict=True):
            if (key := (slot, tensor.dtype)) not in self._stand_ins:
                self._stand_ins[key] = RemoteTensor.of(
                    self.pipeline_modules.root_slots[slot], tensor.shape, tensor.dtype, self.device
                )
                self._stand_ins[key].is_weight = True
            slot.set(self._stand_ins[key])
        try:
            yield
        finally:
            for slot, tensor in zip(self._foreign, originals, strict=True):
                slot.set(tensor)
