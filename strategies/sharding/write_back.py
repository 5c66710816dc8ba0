"""Keeps the changes that a user's code makes to a weight during forward, as a constraint on its norm does.

That code sees a gathered copy, which is dropped afterwards. A write through `.data` leaves no trace, so wherever such
code has run, the copy is compared with this rank's shard.
"""

import functools
from typing import Any

import torch
from torch import nn

from strategies.modules.layer_hooks import Party, after_layer
from strategies.modules.patches import Patches
from strategies.parameters.placements import Placement, local_part
from strategies.strategy import SplitModel


class WriteBack:
    def __init__(self, split: SplitModel) -> None:
        """While the weights are sharded."""
        self.structure = split.structure
        self.placements = placements = split.placements
        held = [each for each in placements.parameters if placements.is_held(each) and each.unit is None]
        self._shards = {each: each.tensor for each in held if each.sharded_over}
        self._hooks = Patches()

    def watch(self, modules: list[nn.Module]) -> None:
        self._hooks.undo()
        outside_layers = set(modules)
        for layer in self.structure.layers if modules else ():
            if not outside_layers.isdisjoint(layer.modules()):
                outside_layers -= set(layer.modules())
                self._after(layer, self.placements.within(layer))
        if outside_layers:
            self._after(self.structure.model, list(self._shards))

    def _after(self, module: nn.Module, placements: list[Placement]) -> None:
        hook = functools.partial(self._write_back, [each for each in placements if each in self._shards])
        self._hooks.keep(after_layer(module, Party.WRITE_BACK, hook), "a user's code may change a gathered weight")

    @torch.compiler.disable
    def _write_back(self, placements: list[Placement], *_: Any) -> None:
        topology = self.placements.topology
        layout = topology.layout
        for placement in placements:
            gathered = placement.tensor
            if gathered is self._shards[placement] or type(gathered) is not nn.Parameter:  # or it is another stage's
                continue
            shard = local_part(self._shards[placement])
            block = -(-len(gathered) // layout.size(placement.sharded_over))  # as FSDP2 cuts it
            start = block * layout.rank_at(placement.sharded_over, **layout.coordinates(topology.rank))
            own = gathered.data[start : start + len(shard)].to(shard.device)
            # The copy may be rounded to 16 bits, so only what differs is taken.
            shard.data.copy_(torch.where(own == shard.to(own.dtype), shard, own))
