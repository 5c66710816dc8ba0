"""What the plain loops share."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.device import backend, local_device
from benchmarks.workload import LEARNING_RATE, PADDING


def start_mesh() -> DeviceMesh:
    dist.init_process_group(backend())
    return init_device_mesh(local_device().type, (dist.get_world_size(),))


def fused_adamw(*groups: Iterable[torch.Tensor]) -> torch.optim.AdamW:
    """Trainer's default optimizer."""
    parameters = [{"params": list(group)} for group in groups]
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)


def own_micro_batches(step_tokens: torch.Tensor) -> torch.Tensor:
    return step_tokens[dist.get_rank() :: dist.get_world_size()].to(local_device())


def input_ids(tokens: torch.Tensor) -> torch.Tensor:
    """Causal attention needs no mask for padding on the right, so these loops are spared it."""
    return tokens.clamp(min=0)


def count_targets(step_tokens: torch.Tensor) -> int:
    return int((step_tokens[..., 1:] != PADDING).sum())


def summed_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    # Shifting the labels spares a copy of the logits.
    labels = F.pad(tokens[:, 1:], (0, 1), value=PADDING)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def mean_over_ranks(value: torch.Tensor) -> float:
    dist.all_reduce(value)
    return value.item() / dist.get_world_size()
