"""Data parallelism, sharded or not: each of this rank's chunks is wrapped in a registered policy."""

from collections import Counter

from strategies import registry
from strategies.aliases import rejoin
from strategies.layout import Layout
from strategies.placements import Placement
from strategies.sharding.base import SHARD_AXES, DataParallel, Part, Reduction
from strategies.sharding.parts import divide, trainable_dtype
from strategies.sharding.unsharded import Unsharded
from strategies.stack import ModelStructure
from strategies.strategy import Chunk, SplitModel, Strategy


class ShardedDataParallel(Strategy):
    axis = "sharding"

    def __init__(self, structure: ModelStructure, layout: Layout, stage: str | None, reduction: Reduction) -> None:
        super().__init__()
        self.stage, self.reduction = stage, reduction
        # Weights on the host are gathered for each use as at stage 3, if need be from a group of one.
        self.is_sharded = layout.sharding > 1 or (stage is not None and layout.size(SHARD_AXES) > 1) or layout.on_host
        name = (stage or "stage3") if self.is_sharded else "none"
        self.policy: type[DataParallel] = registry.lookup("sharding", name)
        self.wrappers: dict[Chunk, list[DataParallel]] = {}  # of weights that it shares on this rank, then its own
        self.problems = [
            f"{name} is a scalar, which cannot be sharded. Give it the shape (1,), or leave "
            + ("parameters out of `offload`." if layout.on_host else "`sharding` out.")
            for name, parameter in structure.model.named_parameters()
            if self.is_sharded and parameter.ndim == 0
        ]

    def apply(self, split: SplitModel) -> None:
        chunks = [chunk for chunk in split.chunks if chunk.stage == split.placements.topology.pipeline.rank]
        uses = Counter(p for chunk in chunks for p in chunk.placements if p.is_parameter)
        for placement in uses:
            if placement is next(iter(placement.aliases), None):
                tensors, views = [each.tensor for each in placement.aliases], list(placement.aliases.values())
                rejoin(tensors, views, split.placements.topology.device)
        # Wrapped with each of its chunks, a tied weight would become two weights.
        shared = [placement for placement, count in uses.items() if count > 1]
        shared_wrappers = self._wrap(shared, split) if shared else []
        for chunk in chunks:
            own = self._wrap([p for p in chunk.placements if uses[p] == 1], split)
            # Backward ends with the last one first, and that must be the one with the layers.
            self.wrappers[chunk] = shared_wrappers * any(uses[p] > 1 for p in chunk.placements) + own

    def _wrap(self, placements: list[Placement], split: SplitModel) -> list[DataParallel]:
        topology, is_sharded = split.placements.topology, self.policy.shards_parameters
        whole = [placement for placement in placements if placement.aliases and is_sharded]
        placements = [placement for placement in placements if placement not in whole]
        wrappers: list[DataParallel] = []
        if whole:
            wrappers.append(Unsharded(Part([slot for p in whole for slot in p.slots]), topology, self.reduction))
        for placement in placements:
            placement.sharded_over = SHARD_AXES if is_sharded else ()
        parts = divide(placements, split.structure, trainable_dtype if is_sharded else None, split.autocast)
        return wrappers + [self.policy(part, topology, self.reduction) for part in parts]

    def describe(self) -> str | None:
        return self.stage
