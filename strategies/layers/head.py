"""The head of a language model, and its share in the model's own loss."""

from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.layers.linear import SplitLayer, is_plain_linear, linear_shape, parameters_of
from strategies.mesh.layout import split_evenly
from strategies.modules.patches import Patches
from strategies.ops.casts import compute_dtype
from strategies.ops.cross_entropy import SummedCrossEntropy, VocabularyShard
from strategies.ops.functions import JoinAlong
from strategies.ops.logits import LazyLogits, LogitsSpec
from strategies.ops.multiply import multiply
from strategies.ops.products import LayerState, Products
from strategies.refusal import Refusal
from strategies.tensors.host_copy import to_device
from strategies.tensors.lazy_rows import LazyRows
from strategies.tensors.prefixes import SharedTokens, merge_equal_labels
from strategies.tensors.shared_reads import SharedReads


class Head(SplitLayer):
    """Gives full logits: at once, or lazily while `is_lazy`. The state's group splits the vocabulary."""

    def __init__(self, module: nn.Module, state: LayerState, vocabulary_size: int) -> None:
        super().__init__(module, state)
        self.vocabulary_size = vocabulary_size
        self.ranges = split_evenly(vocabulary_size, state.group.size)
        self.products = Products(state, [module], state.group)
        self.is_lazy = False
        self.is_for_loss_only = False  # so it is lazy without gradients too
        self.was_read = False  # lazy logits were, so the head multiplied twice

    @torch.compiler.disable
    def __call__(self, hidden: Tensor) -> Tensor:
        shape = (*hidden.shape[:-1], self.vocabulary_size)
        share = None
        if isinstance(hidden, LazyRows) and hidden.joined is None:
            share = hidden.share
            hidden = hidden.own
        hidden = hidden.to(compute_dtype(hidden))
        weight, bias = parameters_of(self.module)
        if not torch.is_grad_enabled():
            weight = weight.detach()
            bias = None if bias is None else bias.detach()
        group = self.state.group
        version = compat.version_of(weight)

        def full_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if compat.version_of(weight) != version or not weight.untyped_storage().size():
                raise Refusal(
                    "The logits were first read after the head's weights had changed or left this rank. "
                    "Read them inside compute_loss; `outputs.logits.detach()` keeps them for later."
                )
            rows = (share.join(hidden) if share else hidden).reshape(-1, hidden.shape[-1])
            (logits,) = multiply(self.products, rows, [weight], [bias])
            logits = JoinAlong.apply(group, logits, 1, self.ranges) if group.size > 1 else logits
            return logits.view(shape)

        def gather(*inputs: Any) -> Tensor:
            self.was_read = True
            return full_logits(*inputs)

        def read_late(*inputs: Any) -> Tensor:
            if announce is not None and compat.running_backward() == -1:
                announce()
            return gather(*inputs)

        if self.is_lazy and (torch.is_grad_enabled() or self.is_for_loss_only):
            announce = None
            if SharedReads.current is not None and (share or group.size > 1):
                announce = SharedReads.current.offer("reads the logits", lambda: gather(hidden, weight, bias))
            return LazyLogits.of(LogitsSpec(hidden, weight, bias, read_late, share=share), shape, hidden.dtype)
        return full_logits(hidden, weight, bias)

    def summed_loss(
        self, logits: LazyLogits, targets: Tensor, ignore_index: int, shared: SharedTokens | None = None
    ) -> tuple[Tensor, int]:
        """The cross-entropy summed over the labelled tokens, and their number. `targets` are on the CPU.

        `shared` says which slots have equal hidden states. Those with equal labels too are multiplied once.
        """
        spec = logits.spec
        if targets.numel() != (num_tokens := logits.shape[:-1].numel()):
            raise ValueError(f"There are {targets.numel()} labels for the logits of {num_tokens} tokens.")
        labels = targets[targets != ignore_index]
        if len(invalid := labels[(labels < 0) | (labels >= self.vocabulary_size)]):
            raise IndexError(f"The label {invalid[0]} is outside the vocabulary of {self.vocabulary_size}.")
        hidden = spec.hidden.flatten(0, -2)
        counts = weights = None
        if shared is not None:
            targets, counts = merge_equal_labels(targets, shared, ignore_index)
        targets = (spec.share.pick(targets) if spec.share else targets).flatten()
        rows = (targets != ignore_index).nonzero()[:, 0]
        most = 1 if counts is None else int(counts.max())
        if counts is not None and most > 1:
            counts = (spec.share.pick(counts) if spec.share else counts).flatten()
            weights = to_device(counts[rows].float() / most, hidden.device)
        rows, targets = to_device(torch.stack([rows, targets[rows].long()]), hidden.device)
        shard = VocabularyShard(self.state, self.ranges, spec.summary)
        total = SummedCrossEntropy.apply(shard, hidden.index_select(0, rows), spec.weight, spec.bias, targets, weights)
        total = total if weights is None else total * most
        return spec.share.add_up(total) if spec.share else total, len(labels)


def local_head(head: nn.Module | None, state: LayerState, patches: Patches) -> Head | None:
    """Without tensor parallelism, the head is taken over for the sake of its loss alone."""
    if not isinstance(head, nn.Linear) or not is_plain_linear(head):
        return None
    layer = Head(head, state, linear_shape(head)[0])
    patches.set(head, "forward", layer, "the loss builds no full logits")
    return layer
