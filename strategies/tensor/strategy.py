"""Tensor parallelism, with or without sequence parallelism."""

import dataclasses
from collections.abc import Mapping

from strategies.ops.own_dropout import OwnDropout
from strategies.refusal import Refusal
from strategies.stack import ModelStructure
from strategies.strategy import SplitModel, Strategy
from strategies.tensor.plan import find_styles, read_plan, sequence_problems
from strategies.tensor.split import AXIS, split_blocks
from strategies.tensor.vocabulary import split_vocabulary


class TensorParallel(Strategy):
    axis = AXIS

    def __init__(
        self,
        structure: ModelStructure,
        degree: int,
        styles: Mapping[str, str] | None,
        *,
        splits_tokens: bool,
        splits_forward: bool,
        overlaps: bool,
    ) -> None:
        super().__init__()
        self.splits_tokens, self.splits_forward, self.overlaps = splits_tokens, splits_forward, overlaps
        self.stack = structure.stacks[0] if len(structure.stacks) == 1 else None
        self.partial_outputs = {"output_attentions": "sharding"}
        if splits_tokens:
            self.partial_outputs["output_hidden_states"] = "sharding, or tensor parallelism alone"
        try:
            self.plan = read_plan(structure.base, find_styles(structure.base, styles), degree)
        except Refusal as refusal:
            self.problems = [str(refusal)]
            return
        self.problems = self.plan.problems
        if splits_tokens and not self.problems:
            self.problems = sequence_problems(self.plan, structure.base, self.stack)

    def apply(self, split: SplitModel) -> None:
        placements, topology = split.placements, split.placements.topology
        state = dataclasses.replace(
            split.state,
            group=topology.tensor,
            overlaps=self.overlaps,
            splits_tokens=self.splits_tokens,
            splits_forward=self.splits_forward,
        )
        dropout = OwnDropout(topology.tensor, topology.device, split.dropouts)
        split_blocks(self.plan, self.stack, state, placements, dropout)
        split.head, reader = split_vocabulary(*split.structure.embedding_and_head, state, placements)
        split.call_contexts.append(reader.active)

    def describe(self) -> str | None:
        return "sequence parallel" if self.splits_tokens else None
