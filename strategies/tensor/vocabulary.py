"""The embedding and the head, split by vocabulary, and the head's share in the model's own loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat, registry
from strategies.layout import split_evenly
from strategies.placements import Placements, Slot, Span, is_placeholder
from strategies.refusal import Refusal
from strategies.tensor.context import SplitContext
from strategies.tensor.cross_entropy import Columns, SummedCrossEntropy
from strategies.tensor.layers import SplitLayer, is_plain_embedding, is_plain_linear, linear_shape, parameters_of
from strategies.tensor.logits import LazyLogits, Recipe
from strategies.tensor.products import ColumnProducts, JoinAlong, compute_dtype
from strategies.tensor.split import cut_linear


class Head(SplitLayer):
    """Gives whole logits: at once, or lazily while `is_lazy`. The context's group splits the vocabulary."""

    def __init__(self, module: nn.Module, context: SplitContext, vocabulary_size: int) -> None:
        super().__init__(module, context)
        self.vocabulary_size = vocabulary_size
        self.ranges = split_evenly(vocabulary_size, context.group.size)
        self.is_lazy = False

    @torch.compiler.disable
    def __call__(self, hidden: Tensor) -> Tensor:
        hidden, (weight, bias) = hidden.to(compute_dtype(hidden)), parameters_of(self.module)
        group, version = self.context.group, compat.version_of(weight)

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
            return LazyLogits.of(Recipe(hidden, weight, bias, multiply), shape, hidden.dtype)
        return multiply(hidden, weight, bias)

    def summed_loss(self, logits: LazyLogits, targets: Tensor, ignore_index: int) -> tuple[Tensor, int]:
        """The cross-entropy summed over the labelled tokens, and their number."""
        recipe = logits.recipe
        hidden, targets = recipe.hidden.flatten(0, -2), targets.flatten()
        if len(targets) != len(hidden):
            raise ValueError(f"There are {len(targets)} labels for the logits of {len(hidden)} tokens.")
        is_labelled = targets != ignore_index
        is_invalid = is_labelled & ((targets < 0) | (targets >= self.vocabulary_size))
        count, num_invalid = torch.stack([is_labelled.sum(), is_invalid.sum()]).tolist()
        if num_invalid:
            raise IndexError(f"The label {targets[is_invalid][0]} is outside the vocabulary of {self.vocabulary_size}.")
        rows = torch.nonzero_static(is_labelled, size=count)[:, 0]
        columns = Columns(self.context, self.ranges[self.context.group.rank], recipe.transforms)
        hidden = hidden.index_select(0, rows)
        return SummedCrossEntropy.apply(columns, hidden, recipe.weight, recipe.bias, targets[rows]), count


class WholeOnRead:
    """While active, `module.weight` and `module.bias` gather: losses and tied heads read them directly."""

    def __init__(self, context: SplitContext) -> None:
        self.context, self.is_active = context, False

    @contextlib.contextmanager
    def active(self, is_active: bool = True) -> Iterator[None]:
        before, self.is_active = self.is_active, is_active
        try:
            yield
        finally:
            self.is_active = before

    def watch(self, module: nn.Module, size: int) -> None:
        group, layer = self.context.group, module.forward

        def read(owner: nn.Module, name: str) -> Any:
            value: Any = nn.Module.__getattr__(owner, name)
            if not self.is_active or name not in ("weight", "bias") or value is None or is_placeholder(value):
                return value
            with compat.without_torch_function():  # this read of the local part is ours, not the user's
                return JoinAlong.apply(group, value, 0, split_evenly(size, group.size))

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.active(False):
                return layer(*args, **kwargs)

        module.__class__ = type(type(module).__name__, (type(module),), {"__getattr__": read})
        module.forward = torch.compiler.disable(forward)


def split_vocabulary(
    embedding: nn.Module | None, head: nn.Module | None, context: SplitContext, placements: Placements
) -> tuple[Head | None, WholeOnRead]:
    """Split whichever of the two is plain. One that is adapted, or tied to anything else, stays whole."""
    group, reader, head_layer = context.group, WholeOnRead(context), None
    is_linear_in_rows = embedding is not None and (is_plain_embedding(embedding) or _only_scales(embedding))
    plain = [embedding] * is_linear_in_rows + [head] * (isinstance(head, nn.Linear) and is_plain_linear(head))
    modules = [module for module in plain if module is not None]

    def is_tied_elsewhere(module: nn.Module) -> bool:
        return any(slot.module not in modules for slot in placements[Slot(module, "weight")].slots)

    for module in [module for module in modules if not is_tied_elsewhere(module)]:
        size = placements[Slot(module, "weight")].shape[0]
        if size < group.size:
            continue
        ids = split_evenly(size, group.size)[group.rank]
        cut_linear(module, (Span(ids.start, len(ids)),), placements, by_output=True)
        if module is head:
            module.forward = head_layer = Head(module, context, size)
        else:
            module.forward = registry.lookup("layer", "vocabulary")(module, context, ids)
        reader.watch(module, size)
    return head_layer, reader


def whole_head(head: nn.Module | None, context: SplitContext) -> Head | None:
    """Without tensor parallelism, the head is taken over for the sake of its loss alone."""
    if not isinstance(head, nn.Linear) or not is_plain_linear(head):
        return None
    head.forward = layer = Head(head, context, linear_shape(head)[0])  # type: ignore[assignment]
    return layer


def _only_scales(embedding: nn.Module) -> bool:
    """Ranks sum their rows after the module's forward, which is right only if that is linear in them."""
    return isinstance(embedding, nn.Embedding) and type(embedding).__name__.endswith("ScaledWordEmbedding")
