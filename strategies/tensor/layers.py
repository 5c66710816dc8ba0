"""The split layers. Each takes the place of one module's `forward`; the module keeps its class and names.

By the time that a layer is built, its module's weights are already cut to this rank's part.
"""

from typing import Any

import torch
from torch import Tensor, nn

from strategies.ops.linear import LocalEmbedding, SplitLayer, as_rows, is_plain_embedding, parameters_of
from strategies.ops.products import ColumnProducts, LayerState, RowProduct, SumOverGroup
from strategies.placements import is_placeholder
from strategies.registry import register


@register("layer", "column")
class ColumnLinear(SplitLayer):
    """Splits the output features. Takes a replicated input."""

    splits_tokens = False

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        super().__init__(module, state)
        self.siblings: list[ColumnLinear] = [self]  # those that the model calls with the same input
        self._ready: tuple[Tensor, Tensor] | None = None  # an input, and this layer's output for it

    @torch.compiler.disable
    def __call__(self, inputs: Tensor) -> Tensor:
        if self._ready is None or self._ready[0] is not inputs:
            modules = [sibling.module for sibling in self.siblings]
            route = self.route(modules, self.state.group, self.splits_tokens)
            parameters = [parameter for module in modules for parameter in parameters_of(module)]
            outputs = ColumnProducts.apply(route, as_rows(inputs), *parameters)
            for sibling, output in zip(self.siblings, outputs, strict=True):
                sibling._ready = inputs, output
        assert self._ready is not None
        (_, output), self._ready = self._ready, None
        token_shape = self.state.tokens.shape if self.splits_tokens else inputs.shape[:-1]
        return output.view(*token_shape, output.shape[-1])


@register("layer", "row")
class RowLinear(SplitLayer):
    """Splits the input features. Gives a replicated output."""

    splits_tokens = False

    @torch.compiler.disable
    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = parameters_of(self.module)
        route = self.route([self.module], self.state.group, self.splits_tokens)
        output = RowProduct.apply(route, as_rows(inputs), weight)
        output = output[None] if self.splits_tokens else output.view(*inputs.shape[:-1], output.shape[-1])
        return output if bias is None else output + bias.to(output.dtype)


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
        # Some models scale the rows in their own forward.
        self.look_up = LocalEmbedding(module, state) if is_plain_embedding(module) else module.forward
        if module.padding_idx is not None:
            module.padding_idx = module.padding_idx - ids.start if module.padding_idx in ids else None

    @torch.compiler.disable
    def __call__(self, ids: Tensor) -> Tensor:
        group = self.state.group
        # The ranks at the ends keep ids outside the vocabulary, so that those still raise.
        below, above = (
            (ids < self.ids.start) & (group.rank > 0),
            (ids >= self.ids.stop) & (group.rank < group.size - 1),
        )
        is_foreign = below | above
        rows = self.look_up((ids - self.ids.start).masked_fill(is_foreign, 0))
        if is_placeholder(parameters_of(self.module)[0]):
            return rows
        return SumOverGroup.apply(group, rows.masked_fill(is_foreign[..., None], 0), False)


@register("layer", "norm_across_heads")
class NormAcrossHeads(SplitLayer):
    """An RMS norm over features that are split. Only the sum of squares is sent."""

    def __init__(self, module: nn.Module, state: LayerState, share: float) -> None:
        """`share` turns this rank's sum of squares into its term of the full mean."""
        super().__init__(module, state)
        self.share = share
        self.epsilon: Any = getattr(module, "variance_epsilon", None) or module.eps

    @torch.compiler.disable
    def __call__(self, inputs: Tensor) -> Tensor:
        wide = inputs.float()
        mean_square = SumOverGroup.apply(self.state.group, wide.square().sum(-1, keepdim=True) * self.share, True)
        return (parameters_of(self.module)[0] * wide * torch.rsqrt(mean_square + self.epsilon)).to(inputs.dtype)
