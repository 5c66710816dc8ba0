"""The head and its cross-entropy as one operation, over a vocabulary that may be split.

Logits are multiplied once, a chunk of tokens at a time, and become their own gradient in place. A rank sees its
own columns, and the group exchanges two numbers a token. A single chunk is kept for backward. With several, each is
multiplied on into dX and dW at once, and backward only scales those.
"""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.ops.logits import Transform
from strategies.ops.matmul import add_matmul, has_wide_products, matmul, wide_matmul
from strategies.ops.products import LayerState
from strategies.ops.weight_gradients import WeightGradients
from strategies.refusal import Refusal
from strategies.tensors.recomputed import gradients_through
from strategies.trials.kernels import kernel_trial

CHUNK_ELEMENTS = 2**26  # of fp32 logits
GPU_CHUNK_FACTOR = 4  # 16-bit logits on a GPU have no copy in fp32, and dW needs long products to hide its traffic
_ROW_ALIGNMENT = 16  # in elements
_FP16_SCALE = 2.0**10  # fp16 would flush small probabilities to zero before the loss scale reaches them


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's columns of the logits."""

    state: LayerState
    ranges: list[range]  # of all ranks
    transform: Transform

    def loss_and_gradient(
        self, logits: Tensor, targets: Tensor, scale: float, is_fused: bool, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and `scale` times its gradient, which takes the place of `logits`.

        `weights` has one for each token, of at most 1, so that fp16 cannot overflow.
        """
        ids = self.ranges[self.state.group.rank]
        group = self.state.group
        columns = (targets - ids.start)[:, None]
        index = columns.clamp(0, len(ids) - 1)
        is_here = (columns >= 0) & (columns < len(ids))
        picked = self._transformed(logits.gather(1, index))[0].where(is_here, 0)
        if is_fused:
            from strategies.ops import softmax_kernels

            normalizers = softmax_kernels.log_sum_exp(logits, self.transform)
        else:
            values, slopes = self._transformed(logits)
            peaks = values.amax(1, keepdim=True)
            normalizers = values.sub_(peaks).exp_().sum(1, keepdim=True).log() + peaks
        if group.size > 1:
            gathered = group.all_gather(torch.cat([normalizers, picked], 1)[None]).wait()
            normalizers = gathered[..., :1].logsumexp(0)
            picked = gathered[..., 1:].sum(0)
        losses = normalizers - picked
        loss = losses.sum() if weights is None else (losses[:, 0] * weights).sum()
        if is_fused:
            gradient = softmax_kernels.to_gradient_(logits, normalizers, columns, self.transform, scale)
            return loss, gradient if weights is None else gradient.mul_(weights[:, None])
        factor = float(scale * self.transform.inner) * (1.0 if weights is None else weights[:, None])
        values.mul_((peaks - normalizers).exp() * factor).scatter_add_(1, index, is_here * -factor)
        return loss, (values if slopes is None else values.mul_(slopes)).to(logits.dtype)

    def plain_loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, weights: Tensor | None
    ) -> Tensor:
        """As the model would compute it, from full logits."""
        if self.state.group.size > 1:
            raise Refusal("A head that is split by vocabulary has no second derivatives. Use plain data parallelism.")
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)).float()
        inner, outer = self.transform
        logits = logits * inner if outer is None else (logits * inner).tanh() * outer
        losses = F.cross_entropy(logits, targets, reduction="none")
        return (losses if weights is None else losses * weights).sum()

    def _transformed(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """In fp32, and in place if they are. Also the slopes of a cap."""
        inner, outer = self.transform
        values = logits.float()
        values = values if inner == 1 else values.mul_(inner)
        if outer is None:
            return values, None
        slopes = values.tanh_().square().sub_(1).mul_(-outer)
        return values.mul_(outer), slopes


@kernel_trial("the fused cross-entropy", tolerance=5e-3)
def has_fused_loss(random: Callable[..., Tensor]) -> list[tuple[Tensor, Tensor]]:
    if importlib.util.find_spec("triton") is None:
        raise Refusal("Triton is not installed")
    logits = 3 * random(4, 8208)
    state = LayerState(WeightGradients(is_fused=False))
    targets = torch.tensor([0, 5, 8192, 8207], device=logits.device)
    shards = [VocabularyShard(state, [range(8208)], transform) for transform in (Transform(), Transform(0.5, 2.0))]
    results = [
        [each.loss_and_gradient(logits.clone(), targets, 2.0, fuses) for fuses in (True, False)] for each in shards
    ]
    return [pair for fused, plain in results for pair in zip(fused, plain, strict=True)]


class SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shard: VocabularyShard,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        token_weights: Tensor | None = None,
    ) -> Tensor:
        is_fused = len(hidden) > 0 and has_fused_loss(hidden.device, hidden.dtype)
        # Alike on all ranks, whatever their columns and kernels.
        factor = GPU_CHUNK_FACTOR if hidden.is_cuda and hidden.dtype.itemsize == 2 else 1
        num_chunks = -(-len(hidden) // max(1, factor * CHUNK_ELEMENTS // len(shard.ranges[0])))
        ctx.shard = shard
        ctx.weight = weight
        ctx.token_weights = token_weights
        ctx.is_one_chunk = num_chunks <= 1
        ctx.scale = _FP16_SCALE if hidden.dtype == torch.float16 else 1.0
        matrix = shard.state.casts.weight(weight, hidden.dtype)
        if ctx.is_one_chunk:
            logits = _logits(hidden, matrix, bias, is_fused)
            loss, grad_logits = shard.loss_and_gradient(logits, targets, ctx.scale, is_fused, token_weights)
            ctx.save_for_backward(hidden, weight, bias, targets, grad_logits)
            return loss

        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[1:4]
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = None
        grad_bias = None
        losses = []
        size = -(-len(hidden) // num_chunks)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            logits = _logits(hidden[rows], matrix, bias, is_fused)
            weights = None if token_weights is None else token_weights[rows]
            loss, logits = shard.loss_and_gradient(logits, targets[rows], ctx.scale, is_fused, weights)
            losses.append(loss)
            if grad_hidden is not None:
                matmul(logits, matrix, out=grad_hidden[rows])
            if needs_weight:
                grad_weight = add_in_fp32(grad_weight, logits.T, hidden[rows])
            if needs_bias:
                grad_bias = logits.sum(0, dtype=torch.float32).add_(0 if grad_bias is None else grad_bias)
            del logits  # before the next chunk is made
        ctx.save_for_backward(hidden, weight, bias, targets, grad_hidden, grad_weight, grad_bias)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, *computed = ctx.saved_tensors
        if torch.is_grad_enabled():  # for second derivatives, which the gradients from forward cannot give
            plain = functools.partial(ctx.shard.plain_loss, targets=targets, weights=ctx.token_weights)
            return None, *gradients_through(plain, (hidden, weight, bias), ctx.needs_input_grad[1:4], grad), None, None
        state = ctx.shard.state
        scale = grad / ctx.scale
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[1:4]
        if ctx.is_one_chunk:
            (grad_logits,) = computed
            grad_hidden = matmul(grad_logits, state.casts.weight(weight, hidden.dtype)) if needs_hidden else None
            grad_bias = grad_logits.sum(0, dtype=torch.float32) if needs_bias else None
        else:
            grad_hidden, summed, grad_bias = computed
        reducing = None if grad_hidden is None else state.start(state.group.all_reduce(_scaled(grad_hidden, scale)))
        grad_weight = None
        if needs_weight and ctx.is_one_chunk:  # scaling the small factor saves a pass over the large one
            grad_weight = state.gradients.add_product(ctx.weight, grad_logits, _scaled(hidden, scale))
        elif needs_weight:
            grad_weight = state.gradients.add_scaled(ctx.weight, summed, scale)
        grad_bias = None if grad_bias is None else grad_bias * scale
        return None, reducing and reducing.wait(), grad_weight, grad_bias, None, None


def _logits(hidden: Tensor, matrix: Tensor, bias: Tensor | None, aligns_rows: bool) -> Tensor:
    """cuBLAS and Triton are several times slower on rows that start at odd addresses, as 50,257 logits would."""
    num_logits = len(matrix)
    if not aligns_rows or num_logits % _ROW_ALIGNMENT == 0:
        return matmul(hidden, matrix.T, bias)
    padded = hidden.new_empty(len(hidden), num_logits + -num_logits % _ROW_ALIGNMENT)
    return matmul(hidden, matrix.T, bias, out=padded[:, :num_logits])


def _scaled(tensor: Tensor, scale: Tensor) -> Tensor:
    """A plain product may first round the scale to 16 bits, which would shift all gradients alike."""
    return torch.mul(tensor, scale[None], out=torch.empty_like(tensor))


def add_in_fp32(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Rounding each chunk's product to 16 bits would bias the sum."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    if not has_wide_products(left.device, left.dtype):
        left, right = left.to(dtype), right.to(dtype)
    with torch.autocast(left.device.type, enabled=False):
        if total is None:
            return wide_matmul(left, right, dtype)
        add_matmul(total, left, right)
    return total
