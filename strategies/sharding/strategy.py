"""Data parallelism, sharded or not: each of this rank's chunks is wrapped in a registered policy."""

from collections import Counter

from torch import nn

from strategies import registry
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.parameters.aliases import rejoin
from strategies.parameters.placements import Placement
from strategies.sharding.at_rest import Wrap, resting_on
from strategies.sharding.base import SHARD_AXES, DataParallel, Part, Reduction
from strategies.sharding.parts import divide, trainable_dtype
from strategies.sharding.replicated import Replicated
from strategies.sharding.write_back import WriteBack
from strategies.strategy import Autocast, Chunk, SplitModel, Strategy


class ShardedDataParallel(Strategy):
    axis = "sharding"

    def __init__(self, structure: ModelStructure, layout: Layout, stage: str | None, reduction: Reduction) -> None:
        super().__init__()
        self.stage = stage
        self.reduction = reduction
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
        for placement in uses:  # parameters that shared their memory do so again, on the device
            if placement is next(iter(placement.aliases), None):
                tensors = [each.tensor for each in placement.aliases]
                views = list(placement.aliases.values())
                rejoin(tensors, views, split.placements.topology.device)
        # Wrapped with each of its chunks, a tied weight would become two weights.
        shared = [placement for placement, count in uses.items() if count > 1]
        shared_wrappers = self._wrap(shared, split) if shared else []
        for chunk in chunks:
            own = self._wrap([p for p in chunk.placements if uses[p] == 1], split)
            has_shared = any(uses[p] > 1 for p in chunk.placements)
            # Backward finishes the last wrapper first, and that must be the one with the layers.
            self.wrappers[chunk] = shared_wrappers + own if has_shared else own
        self._write_back = WriteBack(split)

    def policy_for_experts(self, topology: Topology, of_experts: Topology) -> tuple[Wrap, bool]:
        """The policy among the ranks that hold the same experts, and whether it shards them. Collective."""
        if not self.policy.shards_parameters:
            return self.policy, False
        shards = of_experts.layout.size(SHARD_AXES) > 1 or topology.layout.on_host
        return resting_on(topology, self.policy if shards else Replicated), shards

    def watch(self, modules: list[nn.Module]) -> None:
        self._write_back.watch(modules if self.is_sharded else [])

    def _wrap(self, placements: list[Placement], split: SplitModel) -> list[DataParallel]:
        topology = split.placements.topology
        is_sharded = self.policy.shards_parameters
        experts = [placement for placement in placements if placement.unit is not None]
        whole = [placement for placement in placements if placement.aliases and is_sharded]
        wrappers = self._wrap_experts(experts, split) if experts else []
        if whole:
            part = Part([slot for placement in whole for slot in placement.slots], patches=split.patches)
            wrappers.append(resting_on(topology, Replicated)(part, topology, self.reduction))
        others = [placement for placement in placements if placement.unit is None and placement not in whole]
        parts = _parts_of(others, split.structure, is_sharded, split.patches, split.autocast)
        return wrappers + [self.policy(part, topology, self.reduction) for part in parts]

    def _wrap_experts(self, experts: list[Placement], split: SplitModel) -> list[DataParallel]:
        """As a model of their own, whose layers are their units."""
        placements = split.placements
        topology = placements.topology_of(experts[0])
        wrap, shards = self.policy_for_experts(placements.topology, topology)
        for tensor in (placement.tensor for placement in experts if not (shards or placement.tensor.is_meta)):
            tensor.data = tensor.data.to(topology.device)
        units = nn.ModuleList(dict.fromkeys(placement.unit for placement in experts if placement.unit))
        parts = _parts_of(experts, ModelStructure(nn.Sequential(units), None, [units]), shards, split.patches, None)
        return [wrap(part, topology, self.reduction) for part in parts]

    def describe(self) -> str | None:
        return self.stage


def _parts_of(
    placements: list[Placement], structure: ModelStructure, shards: bool, patches: Patches, autocast: Autocast | None
) -> list[Part]:
    for placement in placements:
        placement.sharded_over = SHARD_AXES if shards else ()
    return divide(placements, structure, trainable_dtype if shards else None, patches, autocast)
