"""The split layers. Each takes the place of one module's `forward`; the module keeps its class and names.

By the time that a layer is built, its module's weights are already cut to this rank's part.
"""

from typing import Any

import torch
from torch import Tensor, nn

from strategies.layers.linear import LocalEmbedding, Siblings, SplitLayer, is_plain_embedding, parameters_of
from strategies.ops.functions import SumOverGroup
from strategies.ops.multiply import multiply, sum_over_group
from strategies.ops.products import LayerState, Products
from strategies.parameters.placements import is_placeholder
from strategies.registry import register


@register("layer", "column")
class ColumnLinear(SplitLayer):
    """Splits the output features. Takes a replicated input."""

    splits_tokens = False

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        super().__init__(module, state)
        self.products = Products(state, [module], state.group)
        self._siblings = Siblings(self.products)
        self._place = 0

    @staticmethod
    def make_siblings(layers: "list[ColumnLinear]") -> None:
        """For layers that take the same input, as q, k and v do. They then share their collectives."""
        state = layers[0].state
        siblings = Siblings(Products(state, [layer.module for layer in layers], state.group))
        for place, layer in enumerate(layers):
            layer.products = siblings.products
            layer._siblings = siblings
            layer._place = place

    def __call__(self, inputs: Tensor) -> Tensor:
        tokens = self.state.tokens
        output = self._siblings.take(self._place, inputs)
        if output is None:
            output = self._siblings.multiply(self._place, inputs, tokens.num_tokens if self.splits_tokens else None)
        return output.view(*tokens.shape, output.shape[-1]) if self.splits_tokens else output


@register("layer", "row")
class RowLinear(SplitLayer):
    """Splits the input features. Gives a replicated output."""

    splits_tokens = False

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        super().__init__(module, state)
        self.products = Products(state, [module], state.group, is_row=True)

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = parameters_of(self.module)
        num_tokens = self.state.tokens.num_tokens if self.splits_tokens else None
        (output,) = multiply(self.products, self.products.cast_input(inputs), [weight], [None], num_tokens)
        output = output[None] if self.splits_tokens else output
        # The bias comes after the sum over the ranks, so that it counts once.
        return self.products.cast_output(0, output if bias is None else output + bias.to(output.dtype), inputs)


@register("layer", "sequence_column")
class SequenceColumnLinear(ColumnLinear):
    """Takes this rank's tokens, and gives this rank's features of all tokens."""

    splits_tokens = True


@register("layer", "sequence_row")
class SequenceRowLinear(RowLinear):
    """Takes this rank's features of all tokens, and gives this rank's tokens."""

    splits_tokens = True


@register("layer", "vocabulary")
class VocabularyEmbedding(SplitLayer):
    """Each rank looks up the ids that it holds, and the group sums the rows."""

    def __init__(self, module: nn.Module, state: LayerState, ids: range) -> None:
        super().__init__(module, state)
        assert isinstance(module, nn.Embedding)
        self.ids = ids
        self.products = Products(state, [], state.group)
        # Some models scale the rows in their own forward.
        self.look_up = LocalEmbedding(module, state) if is_plain_embedding(module) else module.forward

    @torch.compiler.disable
    def __call__(self, ids: Tensor) -> Tensor:
        group = self.state.group
        # The ranks at the ends keep ids outside the vocabulary, so that those still raise.
        below = (ids < self.ids.start) & (group.rank > 0)
        above = (ids >= self.ids.stop) & (group.rank < group.size - 1)
        is_foreign = below | above
        rows = self.look_up((ids - self.ids.start).masked_fill(is_foreign, 0))
        if is_placeholder(parameters_of(self.module)[0]):
            return rows
        return SumOverGroup.apply(self.products, rows.masked_fill(is_foreign[..., None], 0))


@register("layer", "norm_across_heads")
class NormAcrossHeads(SplitLayer):
    """An RMS norm over features that are split. Only the sum of squares is sent."""

    def __init__(self, module: nn.Module, state: LayerState, share: float) -> None:
        """`share` turns this rank's sum of squares into its term of the full mean."""
        super().__init__(module, state)
        self.share = share
        self.epsilon: Any = getattr(module, "variance_epsilon", None) or module.eps
        self.products = Products(state, [], state.group)

    def __call__(self, inputs: Tensor) -> Tensor:
        wide = inputs.float()  # a sum of squares in 16 bits would lose too much
        mean_square = sum_over_group(self.products.handle, wide.square().sum(-1, keepdim=True) * self.share)
        return (parameters_of(self.module)[0] * wide * torch.rsqrt(mean_square + self.epsilon)).to(inputs.dtype)
