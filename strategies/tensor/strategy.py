"""Tensor parallelism: attention is split by heads, MLPs by inner features, and the embedding and head by vocabulary.

Each attention and MLP ends in an all-reduce. With sequence parallelism that becomes a reduce-scatter over the tokens,
and an all-gather before the next one.
"""

import dataclasses
import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.layout import Layout
from strategies.modules.layer_hooks import restore_order
from strategies.refusal import Refusal
from strategies.strategy import SplitModel, Strategy
from strategies.tensor.choice import PlanChooser
from strategies.tensor.plan import TensorPlan
from strategies.tensor.sequence import SequenceParallelStack
from strategies.tensor.split import AXIS, LayerSplitter
from strategies.tensor.vocabulary import split_vocabulary
from strategies.tensor.whole_layer import WholeLayer, modules_with_parts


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
        self._stacks: list[SequenceParallelStack] = []
        self._whole_layers: dict[nn.Module, WholeLayer] = {}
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
            splits_forward=self.splits_forward,
        )
        dropout = OwnDropout(topology.tensor, topology.device, split.dropouts)
        splitter = LayerSplitter(state, placements, dropout, split.patches)
        for layer, plan in self.plan.items():
            with split.patches.noted() as patches:
                splitter.split(layer, plan)
            self._whole_layers[layer] = WholeLayer(layer, patches, placements, splitter.whole_buffers)
        if self.splits_tokens:
            may_wait = self.layout.context == 1  # a context rank's final norm has its own tokens already
            for stack in self.structure.stacks:
                owner = self.structure.owner_of(stack)
                self._stacks.append(
                    SequenceParallelStack(owner, stack, self.plan, state, dropout, split.patches, may_wait=may_wait)
                )
        embedding, head = split.structure.embedding_and_head
        split.head, reader = split_vocabulary(embedding, head, state, placements, split.patches)
        split.call_contexts.append(reader.active)

    def finish(self, split: SplitModel) -> None:
        restore_order(self.structure.layers)
        for stack in self._stacks:
            stack.split_final_norm()
        sizes = [(p.shape.numel(), not p.splits) for p in split.placements.parameters]
        self._whole_share = sum(size for size, is_whole in sizes if is_whole) / sum(size for size, _ in sizes)

    def regions(self) -> dict[nn.Module, set[nn.Module]]:
        regions = {layer: modules_with_parts(layer, plan) for layer, plan in self.plan.items()}
        return regions | {stack.owner: self.structure.after_layers for stack in self._stacks}

    def running_whole(self, region: nn.Module) -> AbstractContextManager[Any]:
        return self._whole_layers[region].active() if region in self._whole_layers else nullcontext()

    def describe(self) -> str | None:
        notes = []
        if self.splits_tokens:
            layers = self.structure.layers
            num_whole = sum(self.plan[layer].tokens is None for layer in layers)
            exceptions = f" but for {num_whole} of {len(layers)} layers" if num_whole else ""
            notes.append(f"sequence parallel{exceptions}")
        if self._whole_share >= 0.005:
            notes.append(f"{self._whole_share:.0%} of the weights whole")
        return ", ".join(notes) or None

    def _digest(self) -> int:
        """A checksum of all that decides which collectives run. Ranks that disagreed would hang."""
        layers = [
            ([(each.shares, each.splits_tokens) for each in plan.linears], len(plan.experts), plan.tokens is None)
            for plan in self.plan.values()
        ]
        return zlib.crc32(repr(layers).encode())
