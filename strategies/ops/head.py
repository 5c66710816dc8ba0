"""The head of a language model, and its share in the model's own loss."""

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.layout import split_evenly
from strategies.ops.cross_entropy import SummedCrossEntropy, VocabularyShard
from strategies.ops.linear import SplitLayer, is_plain_linear, linear_shape, parameters_of
from strategies.ops.logits import LazyLogits, LogitsSpec
from strategies.ops.products import ColumnProducts, JoinAlong, LayerState, compute_dtype
from strategies.refusal import Refusal


class Head(SplitLayer):
    """Gives full logits: at once, or lazily while `is_lazy`. The context's group splits the vocabulary."""

    def __init__(self, module: nn.Module, state: LayerState, vocabulary_size: int) -> None:
        super().__init__(module, state)
        self.vocabulary_size = vocabulary_size
        self.ranges = split_evenly(vocabulary_size, state.group.size)
        self.is_lazy = False

    @torch.compiler.disable
    def __call__(self, hidden: Tensor) -> Tensor:
        hidden, (weight, bias) = hidden.to(compute_dtype(hidden)), parameters_of(self.module)
        group, version = self.state.group, compat.version_of(weight)

        def multiply(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if compat.version_of(weight) != version or not weight.untyped_storage().size():
                raise Refusal(
                    "The logits were first read after the head's weights had changed or left this rank. "
                    "Read them inside compute_loss; `outputs.logits.detach()` keeps them for later."
                )
            rows = hidden.reshape(-1, hidden.shape[-1])
            (logits,) = ColumnProducts.apply(self.route([self.module], group), rows, weight, bias)
            logits = JoinAlong.apply(group, logits, 1, self.ranges) if group.size > 1 else logits
            return logits.view(*hidden.shape[:-1], self.vocabulary_size)

        if self.is_lazy and torch.is_grad_enabled():
            shape = (*hidden.shape[:-1], self.vocabulary_size)
            return LazyLogits.of(LogitsSpec(hidden, weight, bias, multiply), shape, hidden.dtype)
        return multiply(hidden, weight, bias)

    def summed_loss(self, logits: LazyLogits, targets: Tensor, ignore_index: int) -> tuple[Tensor, int]:
        """The cross-entropy summed over the labelled tokens, and their number."""
        spec = logits.spec
        hidden, targets = spec.hidden.flatten(0, -2), targets.flatten()
        if len(targets) != len(hidden):
            raise ValueError(f"There are {len(targets)} labels for the logits of {len(hidden)} tokens.")
        is_labelled = targets != ignore_index
        is_invalid = is_labelled & ((targets < 0) | (targets >= self.vocabulary_size))
        count, num_invalid = torch.stack([is_labelled.sum(), is_invalid.sum()]).tolist()
        if num_invalid:
            raise IndexError(f"The label {targets[is_invalid][0]} is outside the vocabulary of {self.vocabulary_size}.")
        rows = torch.nonzero_static(is_labelled, size=count)[:, 0]
        shard = VocabularyShard(self.state, self.ranges[self.state.group.rank], spec.transforms)
        hidden = hidden.index_select(0, rows)
        return SummedCrossEntropy.apply(shard, hidden, spec.weight, spec.bias, targets[rows]), count


def local_head(head: nn.Module | None, state: LayerState) -> Head | None:
    """Without tensor parallelism, the head is taken over for the sake of its loss alone."""
    if not isinstance(head, nn.Linear) or not is_plain_linear(head):
        return None
    head.forward = layer = Head(head, state, linear_shape(head)[0])  # type: ignore[assignment]
    return layer
