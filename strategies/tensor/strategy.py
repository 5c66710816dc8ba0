"""Tensor parallelism, with or without sequence parallelism."""

import dataclasses
import zlib

from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.layout import Layout
from strategies.refusal import Refusal
from strategies.strategy import SplitModel, Strategy
from strategies.tensor.choice import PlanChooser
from strategies.tensor.plan import TensorPlan
from strategies.tensor.sequence import StackOnTokens
from strategies.tensor.split import AXIS, LayerSplitter
from strategies.tensor.vocabulary import split_vocabulary


class TensorParallel(Strategy):
    axis = AXIS

    def __init__(
        self, chooser: PlanChooser, layout: Layout, *, splits_tokens: bool, splits_forward: bool, overlaps: bool
    ) -> None:
        super().__init__()
        self.splits_tokens = splits_tokens
        self.splits_forward = splits_forward
        self.overlaps = overlaps
        self.structure = chooser.structure
        self.layout = layout
        self.plan: TensorPlan = {}
        self._stacks: list[StackOnTokens] = []
        self._whole_share = 0.0
        self.partial_outputs = {"output_attentions": "sharding"}
        if splits_tokens:
            self.partial_outputs["output_hidden_states"] = "sharding, or tensor parallelism alone"
        try:
            self.plan = chooser.choose(layout.tensor, splits_tokens=splits_tokens, splits_experts=layout.expert == 1)
        except Refusal as refusal:
            self.problems = [str(refusal)]

    def apply(self, split: SplitModel) -> None:
        placements = split.placements
        topology = split.placements.topology
        if len(set(topology.cpu_world.all_gather_object(self._digest()))) > 1:
            raise Refusal(
                "The ranks' trials found different ways to split the model. Check that all have the same model and "
                "the same packages, or give the trainer a tensor_plan."
            )
        state = dataclasses.replace(
            split.state,
            group=topology.tensor,
            overlaps=self.overlaps,
            splits_tokens=self.splits_tokens,
            splits_forward=self.splits_forward,
        )
        dropout = OwnDropout(topology.tensor, topology.device, split.dropouts)
        splitter = LayerSplitter(state, placements, dropout)
        for layer, plan in self.plan.items():
            splitter.split(layer, plan)
        for stack in self.structure.stacks if self.splits_tokens else ():
            self._stacks.append(StackOnTokens(self.structure.owner_of(stack), stack, self.plan, state, dropout))
        split.head, reader = split_vocabulary(*split.structure.embedding_and_head, state, placements)
        split.call_contexts.append(reader.active)

    def finish(self, split: SplitModel) -> None:
        for each in self._stacks:  # a context rank's last norm has its own tokens already
            each.close(may_wait=self.layout.context == 1)
        sizes = [(p.shape.numel(), not p.splits) for p in split.placements.parameters]
        self._whole_share = sum(size for size, is_whole in sizes if is_whole) / sum(size for size, _ in sizes)

    def describe(self) -> str | None:
        notes = ["sequence parallel"] * self.splits_tokens
        if self.splits_tokens and (count := sum(self.plan[layer].tokens is None for layer in self.structure.layers)):
            notes[0] += f" but for {count} of {len(self.structure.layers)} layers"
        if self._whole_share >= 0.005:
            notes.append(f"{self._whole_share:.0%} of the weights whole")
        return ", ".join(notes) or None

    def _digest(self) -> int:
        """Of all that decides which collectives run."""
        layers = [
            ([(each.shares, each.splits_tokens) for each in plan.linears], len(plan.experts), plan.tokens is None)
            for plan in self.plan.values()
        ]
        return zlib.crc32(repr(layers).encode())
