"""The tensor axis of a convolutional model: feature maps are split by width."""

from strategies.conv.layers import split_width
from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.strategy import SplitModel, Strategy


class WidthParallel(Strategy):
    axis = "tensor"

    def __init__(
        self, structure: ModelStructure, layout: Layout, *, splits_tokens: bool, compiles: bool, overlaps: bool
    ) -> None:
        super().__init__()
        self.overlaps = overlaps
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

    def describe(self) -> str:
        return "image width"
