"""Runs TRL's fused heads on a head that is split by vocabulary.

They read `get_output_embeddings().weight`, which would gather the whole head on every rank, for every micro-batch.
During such a call they get this rank's rows instead, and a kernel of ours that takes the same arguments as theirs.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from strategies.layers.head import Head
from strategies.layers.linear import parameters_of
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.ops.logits import Transform
from strategies.ops.split_softmax import SplitLogits, divergence_and_entropy, token_scores
from strategies.parameters.placements import is_placeholder
from strategies.pipeline.remote_tensor import results_are_discarded
from strategies.strategy import SplitModel
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature
from trainer_ext.upstream.trl import logits

_WHY = "TRL's fused head works on this rank's part of the vocabulary"
_FOR_WHOLE_HEADS = ("support_ids", "score_ids")  # TRL's kernel alone takes these
_ORPO_LOSS = ("get_batch_loss_metrics", "concatenated_forward", "get_batch_logps")


class SplitHeads:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._heads: dict[nn.Module, Head] = {}  # by the model that has it
        self._wants_token_logits = False

    def wrappers(self, names: set[str]) -> dict[str, Callable[..., Any]]:
        """For a trainer whose classes of TRL's have these `names`."""
        if "DistillationTrainer" in names and self._are_trls("_compute_loss"):
            return {"_compute_loss": self._distil} if is_available(Feature.SPLIT_DIVERGENCE) else {}
        if "ORPOTrainer" in names and self._are_trls(*_ORPO_LOSS):
            return {"get_batch_loss_metrics": self._orpo}
        if "GKDTrainer" in names and self._are_trls("compute_loss", "generalized_jsd_loss"):
            return {"compute_loss": self._gkd}
        return {}

    def add(self, split: SplitModel) -> None:
        core = split.structure.core
        if split.head is None or len(split.head.ranges) == 1 or core in self._heads:
            return
        # TRL then scores only the first rows of the head, which its own kernel alone can.
        is_padded = getattr(core.config.get_text_config(), "unpadded_vocab_size", None) is not None
        if is_available(Feature.SPLIT_HEADS) and not is_padded:
            self._heads[core] = split.head
            forward = functools.wraps(core.forward)(functools.partial(self._forward, core, split.head, core.forward))
            split.patches.set(core, "forward", forward, _WHY)

    def _are_trls(self, *methods: str) -> bool:
        """A subclass's own might take a part for the whole, or keep lazy logits past an update."""
        owners = (cls for cls in type(self.trainer).__mro__ if vars(cls).keys() & methods)
        return all(cls.__module__.startswith(("trl.", "transformers.")) for cls in owners)

    def _distil(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps `DistillationTrainer._compute_loss`, which reads the student's head and the teachers'."""
        trainer = self.trainer
        cores = [ModelStructure.of(model).core for model in (trainer.model, *trainer.teacher_models.values())]
        if not all(core in self._heads for core in cores):
            return compute_loss(*args, **kwargs)
        trl = sys.modules["trl.trainer.distillation_trainer"]
        kernel = _kernel(functools.partial(_divergence, self._heads[cores[0]]), trl.ChunkedDivergenceFunction)
        with Patches() as patches:
            for core in cores:
                patches.set(core, "get_output_embeddings", functools.partial(_OwnRows, self._heads[core]), _WHY)
            patches.set(trl, "ChunkedDivergenceFunction", kernel, _WHY)
            return compute_loss(*args, **kwargs)

    def _orpo(self, get_batch_loss_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trl = sys.modules["trl.experimental.orpo.orpo_trainer"]
        with self._giving_token_logits() as patches:
            ours = functools.partial(logits.selective_log_softmax, trl.selective_log_softmax)
            patches.set(trl, "selective_log_softmax", ours, _WHY)
            return get_batch_loss_metrics(*args, **kwargs)

    def _gkd(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_outputs"):
            return compute_loss(*args, **kwargs)
        with self._giving_token_logits() as patches:
            ours = functools.partial(logits.generalized_jsd_loss, self.trainer.generalized_jsd_loss)
            patches.set(self.trainer, "generalized_jsd_loss", ours, _WHY)
            return compute_loss(*args, **kwargs)

    def _giving_token_logits(self) -> Patches:
        patches = Patches()
        patches.set(self, "_wants_token_logits", True, _WHY)
        return patches

    def _forward(self, core: nn.Module, head: Head, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._wants_token_logits and not kwargs.get("fused_lm_head") and not results_are_discarded():
            return logits.with_token_logits(head, forward, *args, **kwargs)
        if not kwargs.get("fused_lm_head") or any(kwargs.get(name) is not None for name in _FOR_WHOLE_HEADS):
            return forward(*args, **kwargs)
        trl = sys.modules["trl.trainer.utils"]
        kernel = _kernel(functools.partial(_scores, head), trl._ChunkedLogProbFunction)
        with Patches() as patches:
            patches.set(core, "get_output_embeddings", functools.partial(_OwnRows, head), _WHY)
            patches.set(trl, "_ChunkedLogProbFunction", kernel, _WHY)
            return forward(*args, **kwargs)


class _OwnRows:
    """Stands for the head. Sharding and pipelines swap its tensors, so they are looked up as they are read."""

    def __init__(self, head: Head) -> None:
        self._module = head.module

    @property
    def weight(self) -> Tensor:
        return parameters_of(self._module)[0]

    @property
    def bias(self) -> Tensor | None:
        return parameters_of(self._module)[1]


def _kernel(ours: Callable[..., Any], theirs: Any) -> SimpleNamespace:
    """A pipeline stage without the head drops the result, and must join no collective for it."""

    def apply(hidden: Tensor, weight: Tensor, *others: Any) -> Any:
        is_dropped = results_are_discarded() or is_placeholder(weight)
        return (theirs.apply if is_dropped else ours)(hidden, weight, *others)

    return SimpleNamespace(apply=apply)


def _scores(
    head: Head,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: Sequence[str],
    support_ids: None,
    score_ids: None,
    vocab_size: None = None,
) -> tuple[Tensor | None, ...]:
    own = _logits(head, hidden, weight, bias, _transform(scale, softcap, temperature))
    return *token_scores(own, head.vocabulary_size, targets, outputs), None


def _divergence(
    head: Head,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    scale: float,
    softcap: float | None,
    teacher_scale: float,
    teacher_softcap: float | None,
    vocab_size: None = None,
) -> tuple[Tensor, Tensor]:
    """TRL has checked that both have one vocabulary, so their heads are split alike."""
    student = _logits(head, hidden, weight, bias, _transform(scale, softcap, temperature))
    transform = _transform(teacher_scale, teacher_softcap, temperature)
    return divergence_and_entropy(student, _logits(head, teacher_hidden, teacher_weight, teacher_bias, transform), beta)


def _logits(head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform) -> SplitLogits:
    return SplitLogits.of(head.products, head.ranges[head.state.group.rank], hidden, weight, bias, transform)


def _transform(scale: float, softcap: float | None, temperature: float) -> Transform:
    """TRL scales, caps and then divides."""
    return Transform(scale / temperature) if softcap is None else Transform(scale / softcap, softcap / temperature)
