"""The head and its cross-entropy as one operation, over a vocabulary that may be split.

Only labelled tokens are multiplied. A rank sees its own columns of the logits, and the group exchanges
two numbers a token. Past `CHUNK_ELEMENTS` even those columns are built a chunk at a time, and built
again in backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strategies.ops.matmul import matmul
from strategies.ops.products import LayerState

CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's part of the logits."""

    state: LayerState
    ids: range
    transforms: Sequence[Callable[[Tensor], Tensor]]  # element by element: scaling, soft-capping

    def finish(self, logits: Tensor) -> Tensor:
        for transform in self.transforms:
            logits = transform(logits)
        return logits.float()

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's local column, and whether this rank has it. Both (tokens, 1)."""
        local = (targets - self.ids.start)[:, None]
        return local.clamp(0, len(self.ids) - 1), (local >= 0) & (local < len(self.ids))


class SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: VocabularyShard, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        size = max(1, CHUNK_ELEMENTS // len(shard.ids))
        ctx.chunks = [slice(start, start + size) for start in range(0, max(len(hidden), 1), size)]
        ctx.shard, ctx.weight = shard, weight
        index, is_here = shard.locate(targets)
        matrix = weight.to(hidden.dtype)

        local = hidden.new_empty(1, len(hidden), 2, dtype=torch.float32)  # log-sum-exp, and the target's logit
        for rows in ctx.chunks:
            logits = shard.finish(matmul(hidden[rows], matrix.T, bias))
            local[0, rows, 1:] = logits.gather(1, index[rows]).where(is_here[rows], 0)
            peak = logits.amax(1, keepdim=True)
            local[0, rows, :1] = logits.sub_(peak).exp_().sum(1, keepdim=True).log() + peak
        gathered = shard.state.group.all_gather(local).wait()
        normalizer = gathered[..., :1].logsumexp(0)

        # fp16 would flush small probabilities to zero before the loss scale reaches them.
        grad_logits = None
        if len(ctx.chunks) == 1 and not shard.transforms and hidden.dtype != torch.float16:
            probabilities = logits.mul_((peak - normalizer).exp())
            grad_logits = probabilities.scatter_add_(1, index, -is_here.float()).to(hidden.dtype)
        ctx.save_for_backward(hidden, weight, bias, targets, normalizer, grad_logits)
        return (normalizer - gathered[..., 1:].sum(0)).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer, kept = ctx.saved_tensors
        shard, (_, needs_hidden, needs_weight, needs_bias, _) = ctx.shard, ctx.needs_input_grad
        state, matrix = shard.state, weight.to(hidden.dtype)
        grad_hidden, grad_weight, grad_bias, reducing = torch.empty_like(hidden), None, None, None
        scale: Tensor | float
        for rows in ctx.chunks:
            if kept is None:
                logits = matmul(hidden[rows], matrix.T, bias)
                grad_logits, scale = (
                    _logits_gradient(shard, logits, targets[rows], normalizer[rows], grad),
                    1.0,
                )
            else:
                grad_logits, scale = kept, grad  # scaling the small factor saves a pass over the large one
            if needs_hidden:
                matmul(grad_logits, matrix, out=grad_hidden[rows]).mul_(scale)
                if rows is ctx.chunks[-1]:
                    reducing = state.start(state.group.all_reduce(grad_hidden))
            if needs_weight:
                # Deferring several chunks would keep all their logits.
                term = state.gradients.add_product(ctx.weight, grad_logits, hidden[rows] * scale, len(ctx.chunks) == 1)
                grad_weight = _add(grad_weight, term)
            if needs_bias:
                grad_bias = _add(grad_bias, grad_logits.sum(0) * scale)
        return None, reducing.wait() if reducing else None, grad_weight, grad_bias, None


def _logits_gradient(shard: VocabularyShard, raw: Tensor, targets: Tensor, normalizer: Tensor, grad: Tensor) -> Tensor:
    with torch.enable_grad():
        logits = shard.finish(raw.requires_grad_())
    index, is_here = shard.locate(targets)
    grad_logits = (logits - normalizer).exp_().scatter_add_(1, index, -is_here.float()).mul_(grad)
    return torch.autograd.grad(logits, raw, grad_logits)[0]


def _add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return total
    return term.float() if total is None else total.add_(term)
