"""Once a step, after data parallelism's reduction: sums gradients over the other axes, takes their norm, and clips.

The gradient of an offloaded weight is on the host, and collectives take tensors on the device.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from strategies import compat
from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placement, Placements, local_part


@torch.no_grad()
def complete_gradients(placements: Placements, produced: set[Placement]) -> None:
    """Give every copy of a parameter its full gradient. `produced` is the same on all ranks.

    A gradient that no rank produced is None, as in one process; zeros would make AdamW decay the weight.
    """
    live = []
    for placement in filter(placements.is_held, placements.parameters):
        parameter = placement.tensor
        if placement not in produced:
            parameter.grad = None
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        live.append(placement)
    # Here and not in the loss, since a user's code may start backward passes that we never see.
    if (num_copies := placements.topology.num_loss_copies) > 1 and live:
        compat.multiply_all_(list(map(_local_gradient, live)), 1 / num_copies)
    for axis, group in placements.topology.axis.items():
        partial = [p for p in live if axis in p.partial_over or axis in p.averaged_over]
        _sum_copies(group, [p for p in partial if axis not in p.splits], placements.topology.device)
        for placement in live:
            if axis in placement.averaged_over:
                _local_gradient(placement).div_(group.size)
            if axis in placement.partial_over and axis in placement.splits:
                _sum_shared_spans(placements, placement, axis)
            if len(placement.holders.get(axis, ())) > 1:
                _sum_tied(group, placement, placement.holders[axis], placements.topology.device)


@torch.no_grad()
def gradient_norm(placements: Placements, chosen: Iterable[Placement], order: float = 2.0) -> Tensor:
    """The norm over the full model, each element counted once, the same on all ranks."""
    parts = []
    for placement in chosen:
        if (gradient := placement.tensor.grad) is not None:
            local = local_part(gradient)
            parts += [local[piece.local] for piece in placements.primary_pieces(placement)]
    world = placements.topology.world
    device = placements.topology.device
    # Of no parts, torch gives a zero on the host, and to copy that would wait for the device.
    norm = torch.nn.utils.get_total_norm(parts, order).to(device) if parts else torch.zeros((), device=device)
    if world.size == 1:
        return norm
    if order == torch.inf:
        return world.all_reduce(norm.float(), dist.ReduceOp.MAX).wait()
    return world.all_reduce(norm.float() ** order).wait() ** (1 / order)


@torch.no_grad()
def clip_gradients(chosen: Iterable[Placement], max_norm: float, norm: Tensor) -> None:
    gradients = [local_part(gradient) for placement in chosen if (gradient := placement.tensor.grad) is not None]
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for device in {gradient.device for gradient in gradients}:
        compat.multiply_all_([gradient for gradient in gradients if gradient.device == device], factor.to(device))


def _local_gradient(placement: Placement) -> Tensor:
    assert placement.tensor.grad is not None
    return local_part(placement.tensor.grad)


def _sum_copies(group: Group, partial: list[Placement], device: torch.device) -> None:
    by_dtype = defaultdict(list)
    for gradient in map(_local_gradient, partial):
        by_dtype[gradient.dtype].append(gradient)
    for gradients in by_dtype.values():
        flat = torch.cat([gradient.flatten().to(device) for gradient in gradients])
        if flat.numel():
            group.all_reduce(flat).wait()
        for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(total.view_as(gradient))


def _sum_shared_spans(placements: Placements, placement: Placement, axis: str) -> None:
    """For replicated key-value heads. Their holders may be sharded differently, so the sum has the full shape."""
    gradient = _local_gradient(placement)
    pieces = placements.pieces(placement)
    full = gradient.new_zeros(placement.shape, device=placements.topology.device)
    for piece in pieces:
        full[piece.full].copy_(gradient[piece.local])
    for each in (axis, *placement.sharded_over):
        placements.topology.axis[each].all_reduce(full).wait()
    for piece in pieces:
        gradient[piece.local].copy_(full[piece.full])


def _sum_tied(group: Group, placement: Placement, holders: tuple[int, ...], device: torch.device) -> None:
    """The stages that hold a weight swap gradients, and add them in one order so that all get the same bits."""
    if (gradient := _local_gradient(placement)).numel():
        own = gradient.to(device).contiguous()
        terms = [own if holder == group.rank else group.swap(own, holder) for holder in holders]
        gradient.copy_(functools.reduce(Tensor.add_, terms))
