"""Routes a causal language model's own loss through the head that builds no full logits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from strategies.ops.logits import LazyLogits
from trainer_ext.model.parallel_model import ParallelModel


@contextlib.contextmanager
def fused_loss(parallel: ParallelModel, has_own_loss: bool) -> Iterator[None]:
    """A user's loss often reads the logits, and would then pay for the head twice. So for such a loss they
    are lazy only where the vocabulary is split, and gathering them would cost more."""
    head, core = parallel.split.head, parallel.core
    uses_upstream_loss = (
        hasattr(type(core), "loss_function")
        and "_loss_function" not in vars(core)
        and LOSS_MAPPING.get(getattr(core, "loss_type", ""), ForCausalLMLoss) is ForCausalLMLoss
    )
    if head is None or not uses_upstream_loss or (has_own_loss and head.state.group.size == 1):
        yield
        return

    def note_labels(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        head.is_lazy = kwargs.get("labels") is not None

    def loss_function(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        head.is_lazy = False
        if not isinstance(logits, LazyLogits) or logits.spec.result is not None:
            return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        total, count = head.summed_loss(logits, targets, ignore_index)
        return total / (max(count, 1) if num_items_in_batch is None else num_items_in_batch)

    core.loss_function = loss_function  # type: ignore[assignment]
    try:
        with parallel.model.register_forward_pre_hook(note_labels, with_kwargs=True):
            yield
    finally:
        head.is_lazy = False
        del core._loss_function
