"""The tensor axis of a convolutional model: feature maps are split by width."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from strategies.conv.layers import full_maps_around, split_width
from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.strategy import SplitModel, Strategy


class WidthParallel(Strategy):
    axis = "tensor"
    suits_any_class = True

    def __init__(
        self, structure: ModelStructure, layout: Layout, *, splits_tokens: bool, compiles: bool, overlaps: bool
    ) -> None:
        super().__init__()
        self.overlaps = overlaps
        self.model = structure.model
        self.problems = [
            f"tensor_parallel_degree splits {type(structure.core).__name__} by image width, {problem}"
            for applies, problem in (
                (splits_tokens, "and it has no tokens for sequence_parallel to split. Leave that out."),
                (layout.pipeline > 1, "which a pipeline cannot carry."),
                (compiles, "which torch_compile cannot trace. Leave one of them out."),
            )
            if applies
        ]

    def apply(self, split: SplitModel) -> None:
        self.ranks = split_width(split.structure.model, split.placements, split.patches, self.overlaps)
        split.call_contexts.append(self.ranks.in_step)

    def regions(self) -> dict[nn.Module, set[nn.Module]]:
        """A hook may exist on one rank alone, which could not gather a map by itself."""
        return {module: {module} for module in self.model.modules()}

    def running_whole(self, region: nn.Module) -> AbstractContextManager[Any]:
        return full_maps_around(region)

    def describe(self) -> str:
        return "image width"
