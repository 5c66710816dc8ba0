"""Expert parallelism: each rank holds some of a layer's experts, and an all-to-all carries tokens there and back.

It adds no ranks. The experts' weights see a stage's ranks in another arrangement, which `Layout.of_experts` gives.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn

from strategies.expert.all_to_all_plan import AllToAllPlanner
from strategies.expert.dispatch import Dispatch
from strategies.expert.shares import LayerExperts, experts_of, share_experts
from strategies.expert.trial import prove_split
from strategies.expert.unrouted import UnroutedDispatch
from strategies.layers.fused_modules import kind_of
from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.modules.experts import find_experts
from strategies.modules.patches import Suspendable
from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import Placements, is_plain_parameter
from strategies.parameters.whole_weights import whole_weights
from strategies.strategy import SplitModel, Strategy
from strategies.trials.harness import Failure, run_trial


class ExpertParallel(Strategy):
    axis = "expert"

    def __init__(self, structure: ModelStructure, layout: Layout) -> None:
        super().__init__()
        self.degree = layout.expert
        self._name = type(structure.core).__name__
        found = {each.module: each for each in map(experts_of, structure.layers) if each}
        self.layers = list(found.values())
        self._num_whole = len({*find_experts(structure.model).values()} - {*found})
        self.shares = [share_experts(module.num_experts, self.degree, index) for index, module in enumerate(found)]
        kinds = {kind_of(each.called): (each, shares) for each, shares in zip(self.layers, self.shares, strict=True)}
        self.problems = list(filter(None, (self._problem(*kind) for kind in kinds.values())))
        if not found:
            self.problems.append(
                f"expert_parallel_degree={self.degree} needs layers with a module that stacks its experts' weights and "
                f"is called as experts(hidden, top_k_index, top_k_weights) or as Llama 4's is, and {self._name} has "
                "none. Leave it out."
            )

    def apply(self, split: SplitModel) -> None:
        placements = split.placements
        topology = split.placements.topology.of_experts()
        # A communicator of its own, since gradients may be in transit among the same ranks.
        group = topology.along([self.axis], thread=self.axis)
        self._planner = AllToAllPlanner(group, split.state, self.shares)
        self._cpu_world = topology.cpu_world
        for number, (experts, shares) in enumerate(zip(self.layers, self.shares, strict=True)):
            plan_all_to_all = functools.partial(self._planner.find, number, experts.module)
            own = shares[group.rank]
            layer = Dispatch if experts.is_routed else UnroutedDispatch
            dispatch = layer(experts, split.state, placements.topology.tensor, plan_all_to_all)
            for slot, (dim, spans) in experts.splits(own).items():
                placements[slot].split(self.axis, dim, spans)
                placements[slot].topology = topology
                placements[slot].unit = dispatch.unit
            for placement in placements.within(experts.called):
                if placement.is_parameter and placement.unit is None:  # all experts use it, on the rows that arrive
                    placement.partial_over.add("tensor")
            with split.patches.noted() as counts:
                experts.recount(len(own), split.patches)
            dispatch.with_all_experts = functools.partial(_all_experts, experts, counts, placements, group)
            split.patches.set(experts.called, "forward", dispatch, "tokens travel to the ranks that hold their experts")

    def regions(self) -> dict[nn.Module, set[nn.Module]]:
        return {each.called: set(each.called.modules()) for each in self.layers}

    def describe(self) -> str:
        sizes = sorted({len(share) for shares in self.shares for share in shares})
        held = str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        whole = f"; {self._num_whole} modules that a batch may skip stay whole" if self._num_whole else ""
        return f"{held} of a layer's {self.shares[0][-1].stop} on a rank{whole}"

    def logs(self) -> dict[str, float]:
        return self._planner.load.take(self._cpu_world)

    def _problem(self, experts: LayerExperts, shares: list[range]) -> str | None:
        count = experts.module.num_experts
        kind = type(experts.module).__name__
        if count < self.degree:
            return (
                f"expert_parallel_degree={self.degree} needs an expert for each rank, and a layer of {self._name} has "
                f"{count}. Lower it; `sharding` then spreads the experts over the other ranks."
            )
        if unknown := [each for each in experts.wrappers if not hasattr(each, "get_delta_factors")]:
            cause = f"{type(unknown[0]).__name__} adapts it, and only LoRA's target_parameters can follow their experts"
        elif not all(is_plain_parameter(each) and each.dtype.itemsize > 1 for each in experts.module.parameters()):
            cause = "its weights are quantized"
        else:
            with torch.device("cpu"):
                outcome = run_trial(lambda: prove_split(experts, shares))
            if not isinstance(outcome, Failure):
                return None
            cause = outcome.reason
        return f"Expert parallelism cannot split {kind}: {cause}. Leave expert_parallel_degree out."


@contextlib.contextmanager
def _all_experts(experts: LayerExperts, counts: Suspendable, placements: Placements, group: Group) -> Iterator[None]:
    held = placements.within(experts.called)
    stacks = [each for each in held if each.unit is not None]
    shared = [each for each in held if "tensor" in each.partial_over]
    tensor = placements.topology.tensor  # its ranks hold the same tokens
    with (
        counts.without_attributes(),
        whole_weights(stacks, ExpertParallel.axis, group, sums_gradients=True, num_repeats=tensor.size),
        whole_weights(shared, "tensor", tensor),
    ):
        yield
