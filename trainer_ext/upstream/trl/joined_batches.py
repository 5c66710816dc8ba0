"""Joins the replicas' generated batches into the one that a single process would have made of the same completions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Any]
_FILLS = {"tool_mask": 1, "sampling_mask": -1}  # what TRL pads with, where that is not 0 or the padding token


def join_batches(batches: Sequence[Batch], pad_token_id: int) -> Batch:
    """Prompts are padded on the left, and all else on the right."""
    fills = _FILLS | dict.fromkeys(("prompt_ids", "completion_ids"), pad_token_id)
    joined: Batch = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        holders = [batch for batch in batches if name in batch]
        first = holders[0][name]
        if isinstance(first, list):  # a replica whose prompts have no images leaves out their counts
            joined[name] = [item for batch in batches for item in batch.get(name, [0] * len(batch["prompt_ids"]))]
        elif isinstance(first, Tensor) and first.ndim > 0:
            joined[name] = _join_tensors(name, batches, holders, fills.get(name, 0))
        else:  # such as the count of tokens, which spans the replicas already
            joined[name] = first
    return joined


def _join_tensors(name: str, batches: Sequence[Batch], holders: Sequence[Batch], fill: int) -> Tensor:
    first = holders[0][name]
    spans_rows = all(batch[name].shape[:2] == _shape_of_rows(batch) for batch in holders)
    if spans_rows or name.startswith("prompt_"):
        width = max(batch["prompt_ids"].shape[1] for batch in batches)
        own = [batch[name] if name in batch else first.new_zeros(_shape_of_rows(batch)) for batch in batches]
        lefts = [width - batch["prompt_ids"].shape[1] for batch in batches]
        parts = [_pad_left(part, left, fill) for part, left in zip(own, lefts, strict=True)]
    else:
        parts = [batch[name] for batch in holders]
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = first.new_full((sum(map(len, parts)), *shape), fill)
    for room, part in zip(torch.split(joined, [len(part) for part in parts]), parts, strict=True):
        room[tuple(map(slice, part.shape))] = part
    return joined


def _shape_of_rows(batch: Batch) -> tuple[int, int]:
    """Of prompts and completions, side by side."""
    num_rows, width = batch["prompt_ids"].shape
    return num_rows, width + batch["completion_ids"].shape[1]


def _pad_left(tensor: Tensor, count: int, fill: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (count, 0), value=fill) if tensor.ndim > 1 else tensor
