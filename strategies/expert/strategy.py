"""Expert parallelism. It adds no ranks: the experts' weights see those of a stage as `Layout.of_experts` has them."""

import functools

import torch

from strategies.expert.dispatch import Dispatch
from strategies.expert.routes import Routes
from strategies.expert.shares import Experts, experts_of, share_experts
from strategies.expert.trial import can_be_cut
from strategies.expert.unrouted import UnroutedDispatch
from strategies.layers.fused_modules import kind_of
from strategies.mesh.layout import Layout
from strategies.modules.experts import find_experts
from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import is_plain_parameter
from strategies.strategy import SplitModel, Strategy


class ExpertParallel(Strategy):
    axis = "expert"

    def __init__(self, structure: ModelStructure, layout: Layout) -> None:
        super().__init__()
        self.degree = layout.expert
        self._name = type(structure.core).__name__
        found = {each.module: each for each in map(experts_of, structure.layers) if each}
        self.layers = list(found.values())
        self._num_whole = len({*find_experts(structure.model).values()} - {*found})
        self.shares = [share_experts(module.num_experts, self.degree, turn) for turn, module in enumerate(found)]
        kinds = {kind_of(each.called): (each, shares) for each, shares in zip(self.layers, self.shares, strict=True)}
        self.problems = [problem for kind in kinds.values() if (problem := self._problem(*kind))]
        if not found:
            self.problems.append(
                f"expert_parallel_degree={self.degree} needs layers with a module that stacks its experts' weights and "
                f"is called as experts(hidden, top_k_index, top_k_weights) or as Llama 4's is, and {self._name} has "
                "none. Leave it out."
            )

    def apply(self, split: SplitModel) -> None:
        placements = split.placements
        topology = split.placements.topology.of_experts()
        # Of its own, since gradients may be in transit among the same ranks.
        group = topology.along([self.axis], thread=self.axis)
        self._routes = Routes(group, split.state, self.shares)
        self._cpu_world = topology.cpu_world
        for number, (experts, shares) in enumerate(zip(self.layers, self.shares, strict=True)):
            find_route = functools.partial(self._routes.find, number, experts.module)
            own = shares[group.rank]
            layer = Dispatch if experts.is_routed else UnroutedDispatch
            dispatch = layer(experts, split.state, placements.topology.tensor, find_route)
            for slot, (dim, spans) in experts.splits(own).items():
                placements[slot].split(self.axis, dim, spans)
                placements[slot].topology = topology
                placements[slot].unit = dispatch.unit
            for placement in placements.within(experts.called):
                if placement.is_parameter and placement.unit is None:  # all experts use it, on the rows that arrive
                    placement.partial_over.add("tensor")
            experts.recount(len(own))
            experts.called.forward = dispatch

    def describe(self) -> str:
        sizes = sorted({len(share) for shares in self.shares for share in shares})
        held = str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        whole = f"; {self._num_whole} modules that a batch may skip stay whole" * bool(self._num_whole)
        return f"{held} of a layer's {self.shares[0][-1].stop} on a rank{whole}"

    def logs(self) -> dict[str, float]:
        return self._routes.load.take(self._cpu_world)

    def _problem(self, experts: Experts, shares: list[range]) -> str | None:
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
            try:
                with torch.random.fork_rng([]), torch.enable_grad(), torch.device("cpu"):
                    if can_be_cut(experts, shares):
                        return None
                cause = "in a trial, its result was not the weighted sum of what each expert gives each token alone"
            except Exception as error:  # the model's own code may raise anything
                cause = f"a trial raised {error!r}"
        return f"Expert parallelism cannot split {kind}: {cause}. Leave expert_parallel_degree out."
