"""Convolution of a strip. Halo columns go to their readers in forward; their gradients return in backward.

A convolution is linear, so a rank convolves its own columns as if zeros lay beyond them while the halos
travel, and then adds each halo's term to the few outputs that read it. The strip is never copied or padded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.conv.columns import WidthGroup, refuse_second_derivative, resized
from strategies.conv.geometry import Halo, SlidingKernel, halos
from strategies.conv.strip import Strip, rule

Sizes = int | Sequence[int]


def per_dim(value: Sizes, num_dims: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * num_dims if len(values) == 1 else values


@dataclass
class _ConvolutionPlan:
    """One rank's part in one convolution. The last entry of `padding` is chosen for each call."""

    ranks: WidthGroup
    kernel: SlidingKernel
    width: int
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def __post_init__(self) -> None:
        group = self.ranks.group
        self.columns = self.ranks.own(self.width)
        self.outputs = self.ranks.own(self.kernel.output_width(self.width))
        self.frame = self.kernel.frame(self.columns, self.outputs)
        self.borrowed = [h for h in halos(self.kernel, self.width, group.size) if h.reader == group.rank]
        self.lent = [h for h in halos(self.kernel, self.width, group.size) if h.owner == group.rank]

    def settings(self, padding: int) -> tuple[Any, ...]:
        """The arguments of `aten.convolution` from `stride` on."""
        return self.stride, [*self.padding[:-1], padding], self.dilation, False, [0] * len(self.stride), self.groups

    def margins(self, halo: Halo) -> tuple[int, int]:
        return self.kernel.margins(halo.columns, halo.outputs)


def _part(local: Tensor, held: range, wanted: range) -> Tensor:
    return local.narrow(-1, wanted.start - held.start, len(wanted))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, weight: Tensor, bias: Tensor | None, plan: _ConvolutionPlan) -> Tensor:
        sends = {halo.reader: _part(local, plan.columns, halo.columns).contiguous() for halo in plan.lent}
        recvs = {halo.owner: local.new_empty(resized(local, len(halo.columns))) for halo in plan.borrowed}
        wait = plan.ranks.exchange(sends, recvs)
        output = torch.convolution(local, weight, bias, *plan.settings(plan.frame.padding))
        if plan.frame.before or plan.frame.after:
            output = output.narrow(-1, plan.frame.before, len(plan.outputs)).clone()
        wait()
        edges = [F.pad(recvs[halo.owner], plan.margins(halo)) for halo in plan.borrowed]
        for halo, edge in zip(plan.borrowed, edges, strict=True):
            term = torch.convolution(edge, weight, None, *plan.settings(0))
            _part(output, plan.outputs, halo.outputs).add_(term)
        ctx.plan = plan
        ctx.save_for_backward(local, weight, *edges)
        return output.detach()  # a Conv1d's is a view, which an in-place ReLU could not follow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        plan = ctx.plan
        local, weight, *edges = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]

        def differentiate(output: Tensor, inputs: Tensor, padding: int, with_bias: bool) -> Any:
            mask = [needs_input, needs_weight, with_bias]
            return torch.ops.aten.convolution_backward(
                output, inputs, weight, [len(weight)], *plan.settings(padding), mask
            )

        # The halos go first, so that their gradients travel while the interior's are computed.
        sends = {}
        weight_terms = []
        for halo, edge in zip(plan.borrowed, edges, strict=True):
            of_edge, of_weight, _ = differentiate(_part(gradient, plan.outputs, halo.outputs), edge, 0, False)
            weight_terms.append(of_weight)
            if needs_input:
                sends[halo.owner] = F.pad(of_edge, [-margin for margin in plan.margins(halo)]).contiguous()
        lent = plan.lent if needs_input else []
        recvs = {halo.reader: local.new_empty(resized(local, len(halo.columns))) for halo in lent}
        wait = plan.ranks.exchange(sends, recvs)
        if plan.frame.before or plan.frame.after:
            gradient = F.pad(gradient, (plan.frame.before, plan.frame.after))
        of_input, of_weight, of_bias = differentiate(gradient, local, plan.frame.padding, needs_bias)
        for term in weight_terms if needs_weight else ():
            of_weight += term
        wait()
        for halo in lent:
            _part(of_input, plan.columns, halo.columns).add_(recvs[halo.reader])
        return of_input, of_weight if needs_weight else None, of_bias if needs_bias else None, None


def _as_autocast_would(tensor: Any) -> Any:
    if tensor is None or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def _is_batch_of_maps(strip: Strip, weight: Tensor) -> bool:
    return strip.is_split_last and strip.ndim == weight.ndim and strip.is_floating_point()


@rule(F.conv1d, F.conv2d, F.conv3d)
def _convolve(
    func: Any,
    strip: Strip,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    kernel_size = weight.shape[2:]
    ranks = strip.ranks
    strides = per_dim(stride, len(kernel_size))
    dilations = per_dim(dilation, len(kernel_size))
    if not isinstance(padding, str):
        before = after = per_dim(padding, len(kernel_size))
    elif padding == "valid":
        before = after = [0] * len(kernel_size)
    elif padding == "same" and max(strides) == 1:
        totals = [step * (size - 1) for step, size in zip(dilations, kernel_size, strict=True)]
        before = [total // 2 for total in totals]
        after = [total - total // 2 for total in totals]
    else:
        return NotImplemented
    if not _is_batch_of_maps(strip, weight):
        return NotImplemented
    kernel = SlidingKernel(kernel_size[-1], strides[-1], dilations[-1], before[-1], after[-1])
    if not ranks.can_split(kernel.output_width(strip.width)):
        return func(strip.full(), weight, bias, stride, padding, dilation, groups)
    local = strip.local
    if before[:-1] != after[:-1]:  # "same" with an even kernel puts the odd row last
        extras = [more - fewer for fewer, more in zip(before[:-1], after[:-1], strict=True)]
        local = F.pad(local, [0, 0, *(side for extra in reversed(extras) for side in (0, extra))])
    operands = map(_as_autocast_would, (local, ranks.share(weight), ranks.share(bias)))
    output = _Convolution.apply(
        *operands, _ConvolutionPlan(ranks, kernel, strip.width, strides, before, dilations, groups)
    )
    return strip.beside(output, width=kernel.output_width(strip.width))


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _convolve_transposed(
    func: Any,
    strip: Strip,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """Here the kernel slides over the output, and each input column is one of its positions."""
    kernel_size = weight.shape[2:]
    ranks = strip.ranks
    *paddings, left = per_dim(padding, len(kernel_size))
    *extras, extra = per_dim(output_padding, len(kernel_size))
    kernel = SlidingKernel(
        kernel_size[-1], per_dim(stride, len(kernel_size))[-1], per_dim(dilation, len(kernel_size))[-1], left
    )
    width = kernel.inputs(range(strip.width)).stop - left + extra
    leaves_gaps = kernel.extent < kernel.stride
    if leaves_gaps or not _is_batch_of_maps(strip, weight) or not ranks.can_split(width):
        return NotImplemented
    wanted = [kernel.readers(columns) for columns in ranks.columns(width)]
    inputs = ranks.fetch(strip.local, strip.width, wanted)
    shared = (ranks.share(weight), ranks.share(bias))
    output = func(inputs, *shared, stride, [*paddings, 0], [*extras, 0], groups, dilation)
    return strip.beside(_part(output, kernel.inputs(wanted[ranks.group.rank]), ranks.own(width)).clone(), width=width)
