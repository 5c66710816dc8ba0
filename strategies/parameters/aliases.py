"""Parameters that are tied through their memory, as when one is a transposed view of another.

Each has a gradient and an optimizer state of its own, and both updates land in the same numbers. No split could keep
that, so such parameters stay whole and together on every rank that holds one of them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class View(NamedTuple):
    """Where a tensor lies in its storage, in elements."""

    shape: torch.Size
    stride: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def stop(self) -> int:
        return self.start + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)) + 1


def find_aliases(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """The groups that share elements, of which some member is trained. Slices of one buffer share none."""
    by_storage = defaultdict(list)
    for tensor in parameters:
        if type(tensor) is nn.Parameter and not tensor.is_meta and tensor.numel() and tensor.layout == torch.strided:
            by_storage[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
    group_of: dict[Tensor, list[Tensor]] = {}
    for tensors in by_storage.values():
        for (one, view), (other, other_view) in itertools.combinations([(t, View.of(t)) for t in tensors], 2):
            if _overlap(view, other_view):
                group = list(dict.fromkeys([*group_of.get(one, [one]), *group_of.get(other, [other])]))
                group_of |= dict.fromkeys(group, group)
    groups = {id(group): group for group in group_of.values()}.values()
    return [group for group in groups if any(tensor.requires_grad for tensor in group)]


def rejoin(tensors: Sequence[Tensor], views: Sequence[View], device: torch.device) -> None:
    """Lay `tensors` over each other again, on `device`. Moving or copying them one by one separates them."""
    memory = torch.empty(_num_spanned(views), dtype=tensors[0].dtype, device=device)
    for tensor, room in zip(tensors, _laid_over(memory, views), strict=True):
        tensor.data = room.copy_(tensor.detach())


def _overlap(one: View, other: View) -> bool:
    if one.stop <= other.start or other.stop <= one.start:
        return False
    marks = torch.zeros(_num_spanned([one, other]), dtype=torch.bool, device="cpu")
    first, second = _laid_over(marks, [one, other])
    first.fill_(True)
    return bool(second.any())


def _num_spanned(views: Sequence[View]) -> int:
    return max(view.stop for view in views) - min(view.start for view in views)


def _laid_over(memory: Tensor, views: Sequence[View]) -> list[Tensor]:
    start = min(view.start for view in views)
    return [memory.as_strided(view.shape, view.stride, view.start - start) for view in views]
