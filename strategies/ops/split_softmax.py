"""Log-probabilities, entropies and divergences for each token, from heads that are split by vocabulary.

A rank multiplies by its own rows of the head, a chunk of tokens at a time, and reduces its logits to a few numbers a
token. The group gathers those alone. Backward multiplies again, and sums the hidden state's gradient over the group.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.ops.casts import compute_dtype
from strategies.ops.cross_entropy import CHUNK_ELEMENTS, add_in_fp32
from strategies.ops.functions import JoinAlong, SumGradient
from strategies.ops.logits import Transform
from strategies.ops.matmul import matmul, wide_matmul
from strategies.ops.products import Products

_NEVER = -1e30  # a logit without probability. Infinity would make gradients NaN where a rank has no other

# From a chunk's logits on this rank, and which tokens those are, to [tokens, a few numbers].
Reduction = Callable[[Tensor, slice], Tensor]


@dataclasses.dataclass(frozen=True)
class SplitLogits:
    """This rank's columns of `transform(hidden @ weight.T + bias)`, which are never held for all tokens."""

    products: Products  # of the head, whose group splits the vocabulary
    ids: range  # of this rank's columns
    hidden: Tensor  # [tokens, features]
    weight: Tensor
    bias: Tensor | None
    transform: Transform

    @classmethod
    def of(
        cls, products: Products, ids: range, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform
    ) -> "SplitLogits":
        hidden = SumGradient.apply(products, hidden.to(compute_dtype(hidden)))
        return cls(products, ids, hidden, weight, bias, transform)

    def reduce(self, reductions: Sequence[Reduction], shift: Tensor | None = None) -> list[Tensor]:
        """Each reduction of `logits - shift`, as [ranks, tokens, numbers]. Collective."""
        group = self.products.group
        shift = None if shift is None else SumGradient.apply(self.products, shift)
        own = _Reduce.apply(self.transform, reductions, self.hidden, self.weight, self.bias, shift)
        places = [range(rank, rank + 1) for rank in range(group.size)]
        return [JoinAlong.apply(group, each[None], 0, places) for each in own]

    def normalizers(self) -> Tensor:
        """[tokens, 1]. Collective."""
        (by_rank,) = self.reduce([lambda logits, _: logits.logsumexp(1, keepdim=True)])
        return by_rank.logsumexp(0)


class TokenScores(NamedTuple):
    log_probs: Tensor  # of the targets
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None


def token_scores(logits: SplitLogits, vocabulary_size: int, targets: Tensor, wanted: Sequence[str]) -> TokenScores:
    """Beside `log_probs`, the fields that are `wanted`. That one and the entropy have gradients."""
    columns = (targets - logits.ids.start)[:, None]
    index = columns.clamp(0, len(logits.ids) - 1)
    is_here = columns == index

    def target_and_others(chunk: Tensor, rows: slice) -> Tensor:
        picked = chunk.gather(1, index[rows])
        others = chunk.scatter(1, index[rows], picked.masked_fill(is_here[rows], _NEVER))
        return torch.cat([picked.where(is_here[rows], 0), others.logsumexp(1, keepdim=True)], 1)

    def normalizer_and_mean(chunk: Tensor, _: slice) -> Tensor:
        return torch.stack([chunk.logsumexp(1), (chunk.softmax(1) * chunk).sum(1)], 1)

    reductions: dict[str, Reduction] = {
        "entropy": normalizer_and_mean,
        "log_sum_sq_probs": lambda chunk, _: (2 * chunk).logsumexp(1, keepdim=True),
        "mean_logits": lambda chunk, _: chunk.sum(1, keepdim=True),
        "is_top1": lambda chunk, _: torch.stack([chunk.amax(1), chunk.argmax(1) + float(logits.ids.start)], 1),
    }
    reductions = {name: reductions[name] for name in reductions if name in wanted} | {"log_probs": target_and_others}
    found = dict(zip(reductions, logits.reduce(list(reductions.values())), strict=True))

    picked = found["log_probs"][..., 0].sum(0)
    others = found["log_probs"][..., 1].logsumexp(0)
    # With the target left out of the sum, a probability near 1 keeps its digits.
    scores: dict[str, Any] = dict.fromkeys(TokenScores._fields) | {"log_probs": -F.softplus(others - picked)}
    if "entropy" in found:
        normalizers, means = found["entropy"].unbind(2)
        scores["entropy"] = normalizers.logsumexp(0) - (normalizers.softmax(0) * means).sum(0)
    with torch.no_grad():
        if "log_sum_sq_probs" in found:
            scores["log_sum_sq_probs"] = found["log_sum_sq_probs"][..., 0].logsumexp(0) - 2 * picked.logaddexp(others)
        if "mean_logits" in found:
            scores["mean_logits"] = found["mean_logits"][..., 0].sum(0) / vocabulary_size
        if "is_top1" in found:
            peaks, peak_ids = found["is_top1"].unbind(2)
            scores["is_top1"] = peak_ids.gather(0, peaks.argmax(0, keepdim=True))[0] == targets
    return TokenScores(**scores)


def divergence_and_entropy(student: SplitLogits, teacher: SplitLogits, beta: float) -> tuple[Tensor, Tensor]:
    """The generalized Jensen-Shannon divergence, and the student's entropy. The teacher gets no gradient."""
    with torch.no_grad():
        teacher_normalizers = teacher.normalizers()
        matrix = teacher.weight.detach().to(teacher.hidden.dtype)

    def divergence(log_probs: Tensor, rows: slice) -> Tensor:
        with torch.no_grad():
            logits = _transformed(_project(teacher.hidden[rows], matrix, teacher.bias), teacher.transform)
        return divergence_terms(log_probs, logits - teacher_normalizers[rows], beta).sum(1, keepdim=True)

    def entropy(log_probs: Tensor, _: slice) -> Tensor:
        return -(log_probs.exp() * log_probs).sum(1, keepdim=True)

    divergences, entropies = student.reduce([divergence, entropy], shift=student.normalizers())
    return divergences.sum((0, 2)), entropies.sum((0, 2)).detach()


def divergence_terms(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of log-probabilities. At 0 and 1, `beta` gives the forward and the reverse Kullback-Leibler divergence."""
    if beta == 0:
        return teacher.exp() * (teacher - student)
    if beta == 1:
        return student.exp() * (student - teacher)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        transform: Transform,
        reductions: Sequence[Reduction],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shift: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # most reductions are only logged, and backward skips those
        ctx.transform = transform
        ctx.reductions = reductions
        ctx.save_for_backward(hidden, weight, bias, shift)
        matrix = weight.detach().to(hidden.dtype)
        results = []
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden, weight):
                logits = _transformed(_project(hidden[rows], matrix, bias), transform)
                logits = logits if shift is None else logits - shift[rows]
                results.append([reduction(logits, rows) for reduction in reductions])
        return tuple(torch.cat(each) for each in zip(*results, strict=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, shift = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias, needs_shift = ctx.needs_input_grad[2:]
        used = [(reduction, grad) for reduction, grad in zip(ctx.reductions, grads, strict=True) if grad is not None]
        matrix = weight.detach().to(hidden.dtype)
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_shift = torch.empty_like(shift) if needs_shift else None
        grad_weight = grad_bias = None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden, weight):
                projected = _project(hidden[rows], matrix, bias).requires_grad_()
                with torch.enable_grad():
                    logits = _transformed(projected, ctx.transform)
                    logits = logits if shift is None else logits - shift[rows]
                    outputs = [reduction(logits, rows) for reduction, _ in used]
                grad, grad_logits = torch.autograd.grad(outputs, [projected, logits], [each[rows] for _, each in used])
                if grad_shift is not None:
                    grad_shift[rows] = -grad_logits.sum(1, keepdim=True)
                if needs_bias:
                    grad_bias = grad.sum(0) + (0 if grad_bias is None else grad_bias)
                grad = grad.to(hidden.dtype)
                if grad_hidden is not None:
                    matmul(grad, matrix, out=grad_hidden[rows])
                if needs_weight:
                    grad_weight = add_in_fp32(grad_weight, grad.T, hidden[rows])
        return None, None, grad_hidden, grad_weight, grad_bias, grad_shift


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """At least one. Backward holds several tensors of a chunk's size."""
    size = max(1, CHUNK_ELEMENTS // 2 // len(weight))
    return (slice(start, start + size) for start in range(0, max(len(hidden), 1), size))


def _project(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    logits = wide_matmul(hidden, matrix.T, torch.float32)
    return logits if bias is None else logits.add_(bias)


def _transformed(logits: Tensor, transform: Transform) -> Tensor:
    inner, outer = transform
    logits = logits if inner == 1 else logits * inner
    return logits if outer is None else logits.tanh() * outer
