"""Routes a causal language model's own loss through the head that builds no full logits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from strategies.modules.patches import Patches
from strategies.ops.logits import LazyLogits
from strategies.strategy import SplitModel
from strategies.tensors.host_copy import HostCopy
from trainer_ext.model.fast_paths.readers import picks_columns
from trainer_ext.model.fast_paths.token_mapper import TokenMapper
from trainer_ext.model.fast_paths.user_code import UserCode
from trainer_ext.upstream import internals, modeling
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature


class FusedLoss:
    def __init__(self, split: SplitModel, code: UserCode, mapper: TokenMapper) -> None:
        self.head = split.head
        self.mapper = mapper
        self.model = split.structure.model
        self.core = split.structure.core
        self._can_replace_loss = hasattr(type(self.core), "loss_function") and is_available(Feature.FUSED_LOSS)
        self._labels: HostCopy | None = None
        self._is_shifted = False
        self._picks_columns = False  # the running forward gives its head other columns than the layers had
        self.code = code

    @property
    def is_upstreams(self) -> bool:
        """Whether the model's loss is transformers' next-token cross-entropy."""
        if not self._can_replace_loss or self.code.changes_loss or modeling.LOSS_FUNCTION in vars(self.core):
            return False
        causal_loss = internals.ForCausalLMLoss
        return internals.LOSS_MAPPING.get(getattr(self.core, "loss_type", ""), causal_loss) is causal_loss

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if not self.is_upstreams:
            yield
            return
        try:
            with Patches() as patches:
                patches.set(self.core, modeling.LOSS_FUNCTION, self._loss, "the fused loss")
                patches.keep(
                    self.model.register_forward_pre_hook(self._note_labels, with_kwargs=True), "the fused loss"
                )
                yield
        finally:
            self._labels = None
            self._set_lazy(False)

    @contextlib.contextmanager
    def without_logits(self) -> Iterator[None]:
        """For an evaluation that wants the loss alone."""
        if self.head is None:
            yield
            return
        self.head.is_for_loss_only = True
        try:
            with self.active():
                yield
        finally:
            self.head.is_for_loss_only = False

    def targets(self, ignore_index: int = -100) -> Tensor | None:
        """The label that each position of the running forward predicts, on the CPU."""
        if self._labels is None:
            return None
        labels = self._labels.get()
        return labels if self._is_shifted else F.pad(labels[..., 1:], (0, 1), value=ignore_index)

    def _note_labels(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        self._copy_labels(kwargs.get("labels"), kwargs.get("shift_labels"))
        self._set_lazy(self._labels is not None)
        self._picks_columns = picks_columns(kwargs)

    def _copy_labels(self, labels: Any, shift_labels: Tensor | None) -> None:
        self._is_shifted = shift_labels is not None
        given = labels if shift_labels is None else shift_labels
        is_per_token = isinstance(labels, Tensor) and labels.ndim == 2
        self._labels = HostCopy(given) if is_per_token else None

    def _set_lazy(self, is_lazy: bool) -> None:
        """A loss that reads the logits would pay for the head twice, which only a split vocabulary repays."""
        if self.head is not None:
            may_be_read = self.head.was_read or self.code.sees_logits
            # A hook may be on one rank alone, where it could not gather them.
            is_worth_it = not may_be_read or (self.head.state.group.size > 1 and not self.code.hooks_logits)
            self.head.is_lazy = is_lazy and is_worth_it

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self._set_lazy(False)
        # A user's code may call this too, with the logits of an earlier call. A forward's labels are gone by then.
        shared = self.mapper.last_shared if self._labels is not None and not self._picks_columns else None
        if self._labels is None or not self._labels.is_of(labels if shift_labels is None else shift_labels):
            self._copy_labels(labels, shift_labels)  # the model changed them on the way
        targets = self.targets(ignore_index)
        self._labels = None
        if self.head is None or targets is None or not isinstance(logits, LazyLogits) or logits.spec.result is not None:
            return internals.ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
            )
        has_whole_rows = shared is not None and shared.shape == targets.shape
        total, count = self.head.summed_loss(logits, targets, ignore_index, shared if has_whole_rows else None)
        return total / (max(count, 1) if num_items_in_batch is None else num_items_in_batch)
