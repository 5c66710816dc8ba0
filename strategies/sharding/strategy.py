"""Data parallelism, sharded or not: each of this rank's chunks is wrapped in a registered policy."""

from collections import Counter

from torch import nn

from strategies import registry
from strategies.layout import Layout
from strategies.placements import Placement, Slot, named_slots
from strategies.sharding.base import SHARD_AXES, DataParallel, Part, Reduction
from strategies.stack import ModelStructure
from strategies.strategy import Chunk, SplitModel, Strategy


class ShardedDataParallel(Strategy):
    axis = "sharding"

    def __init__(self, structure: ModelStructure, layout: Layout, stage: str | None, reduction: Reduction) -> None:
        super().__init__()
        self.stage, self.reduction, self.is_sharded = stage, reduction, layout.size(SHARD_AXES) > 1
        self.policy: type[DataParallel] = registry.lookup("sharding", str(stage) if self.is_sharded else "none")
        self.wrappers: dict[Chunk, list[DataParallel]] = {}  # its own, and that of weights it shares on this rank
        self.problems = [
            f"{name} is a scalar, which cannot be sharded. Give it the shape (1,), or leave `sharding` out."
            for name, parameter in structure.model.named_parameters()
            if self.is_sharded and parameter.ndim == 0
        ]

    def apply(self, split: SplitModel) -> None:
        topology, policy = split.placements.topology, self.policy
        chunks = [chunk for chunk in split.chunks if chunk.stage == topology.pipeline.rank]
        uses = Counter(p for chunk in chunks for p in chunk.placements if p.is_parameter)
        layer_of = {slot: layer for layer in split.structure.layers for _, slot in named_slots(layer)}

        def wrap(placements: list[Placement]) -> DataParallel:
            members: list[nn.Module | Slot] = []
            for placement in placements:
                layer, *others = {layer_of.get(slot) for slot in placement.slots}
                members += placement.slots if layer is None or others else [layer]
                placement.sharded_over = SHARD_AXES if policy.shards_parameters else ()
            return policy(Part(list(dict.fromkeys(members))), topology, self.reduction)

        def wrap_own(placements: list[Placement]) -> list[DataParallel]:
            """In one unit, a sharded embedding and head would need collective buffers of twice the size."""
            ends = split.structure.embedding_and_head
            embedding, head = ([p for p in placements if any(s.module is end for s in p.slots)] for end in ends)
            if not (policy.shards_parameters and embedding and head) or set(embedding) & set(head):
                return [wrap(placements)]
            return [wrap([p for p in placements if p not in head]), wrap(head)]

        # Wrapped with each of its chunks, a tied weight would become two weights.
        shared = [placement for placement, count in uses.items() if count > 1]
        shared_wrappers = [wrap(shared)] if shared else []
        for chunk in chunks:
            self.wrappers[chunk] = wrap_own([p for p in chunk.placements if uses[p] == 1])
            self.wrappers[chunk] += shared_wrappers * any(uses[p] > 1 for p in chunk.placements)

    def describe(self) -> str | None:
        return self.stage
