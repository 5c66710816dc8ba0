"""Lets ORPO and GKD, whose losses are written for full logits, work on a head that is split by vocabulary.

The model gives them lazy logits. What they do to tokens is done to the hidden state, and their sums over the vocabulary
are taken rank by rank. Anything else still gets the full logits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strategies.layers.head import Head
from strategies.modules.patches import Patches
from strategies.ops.functions import JoinAlong
from strategies.ops.logits import LazyLogits, LogitsSpec
from strategies.ops.multiply import multiply
from strategies.ops.split_softmax import SplitLogits, TokenScores, divergence_and_entropy, token_scores

_IGNORED = -100
_WHY = "the loss sums over the vocabulary rank by rank"


@dataclasses.dataclass
class _Spec(LogitsSpec):
    head: Any = None


class TokenLogits(LazyLogits):
    """Stays lazy when its tokens are sliced or reshaped."""

    spec: _Spec

    @classmethod
    def on_read(cls, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and _is_unread(first := args[0]):
            hidden = first.spec.hidden
            match name, args[1:]:
                case "__getitem__", [index] if _keeps_columns(index, first.ndim):
                    return first.of_tokens(hidden[index])
                case "view", [*sizes, size] if size == first.shape[-1]:
                    return first.of_tokens(hidden.reshape(*sizes, hidden.shape[-1]))
                case "contiguous", []:
                    return first
                case "detach", []:
                    return first.of_tokens(hidden.detach(), is_detached=True)
                case "mean", [] if not kwargs and not first.requires_grad:
                    any_targets = hidden.new_zeros(first.shape[:-1], dtype=torch.long)
                    return first.scores(any_targets, "mean_logits").mean_logits.mean()
                case "cross_entropy", [labels] if first.ndim == 2 and _is_plain_mean(labels, **kwargs):
                    is_labelled = labels != _IGNORED
                    return -(first.scores(labels * is_labelled).log_probs * is_labelled).sum() / is_labelled.sum()
        return super().on_read(func, name, args, kwargs)

    def of_tokens(self, hidden: Tensor, is_detached: bool = False) -> Any:
        spec = dataclasses.replace(self.spec, hidden=hidden)
        if is_detached:
            spec.weight, spec.bias = spec.weight.detach(), None if spec.bias is None else spec.bias.detach()
        return self.of(spec, (*hidden.shape[:-1], self.shape[-1]), self.dtype)

    def own_columns(self) -> SplitLogits:
        spec = self.spec
        ids = spec.head.ranges[spec.head.state.group.rank]
        return SplitLogits.of(spec.head.products, ids, spec.hidden.flatten(0, -2), spec.weight, spec.bias, spec.summary)

    def scores(self, targets: Tensor, *wanted: str) -> TokenScores:
        return token_scores(self.own_columns(), self.shape[-1], targets.flatten(), wanted)


def with_token_logits(head: Head, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model's outputs, with `TokenLogits` if the model did nothing to its logits that those cannot follow."""
    with Patches() as patches:
        patches.set(head, "is_lazy", True, _WHY)
        patches.set(head, "is_for_loss_only", True, _WHY)
        outputs = forward(*args, **kwargs)
    if isinstance(logits := outputs.logits, LazyLogits) and logits.spec.result is None:
        old = logits.spec
        hidden = old.share.join(old.hidden) if old.share else old.hidden
        whole = functools.partial(_whole_logits, head)
        spec = _Spec(hidden.view(*logits.shape[:-1], -1), old.weight, old.bias, whole, old.transforms, old.summary)
        spec.head = head
        outputs["logits"] = TokenLogits.of(spec, logits.shape, logits.dtype)
    return outputs


def selective_log_softmax(original: Callable[..., Tensor], logits: Tensor, index: Tensor, **others: Any) -> Tensor:
    if others or not _is_unread(logits) or index.shape != logits.shape[:-1]:
        return original(logits, index, **others)
    assert isinstance(logits, TokenLogits)
    return logits.scores(index).log_probs.view(index.shape)


def generalized_jsd_loss(original: Callable[..., Tensor], **given: Any) -> Tensor:
    """For the arguments that GKD's own loss passes."""
    student, teacher = given["student_logits"], given["teacher_logits"]
    is_usual = given.keys() == {"student_logits", "teacher_logits", "labels", "beta", "num_items_in_batch"}
    if not (is_usual and _is_unread(student) and _is_unread(teacher)):
        return original(**given)
    is_labelled = given["labels"].flatten() != _IGNORED
    divergences, _ = divergence_and_entropy(student.own_columns(), teacher.own_columns(), given["beta"])
    count = given["num_items_in_batch"]
    return divergences.where(is_labelled, 0).sum() / (is_labelled.sum().clamp(min=1) if count is None else count)


def _whole_logits(head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (own,) = multiply(head.products, hidden.flatten(0, -2), [weight], [bias])
    return JoinAlong.apply(head.state.group, own, 1, head.ranges).unflatten(0, hidden.shape[:-1])


def _is_unread(value: Any) -> bool:
    return isinstance(value, TokenLogits) and value.spec.result is None


def _keeps_columns(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, slice) or part is Ellipsis for part in parts):
        return False
    return parts[-1] == slice(None) or (len(parts) < ndim and Ellipsis not in parts)


def _is_plain_mean(labels: Tensor, **settings: Any) -> bool:
    defaults = {"ignore_index": _IGNORED, "reduction": "mean", "label_smoothing": 0.0}
    given = {name: value for name, value in settings.items() if value is not None}
    return labels.ndim == 1 and all(name in defaults and value == defaults[name] for name, value in given.items())
