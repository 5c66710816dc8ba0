"""The loss that the upstream loop adds up and logs. A step's whole loss comes with its last micro-batch."""

import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from strategies import compat
from strategies.mesh.topology import Topology
from trainer_ext.upstream.trainer import filtered_sum


class _Finite(Tensor):
    """A loss that answers the upstream loop's NaN filter without waiting for the device."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_subclass_dispatch():
            return False if func in (torch.isnan, torch.isinf) else func(*args, **kwargs or {})


def no_loss_yet(device: torch.device) -> Tensor:
    return torch.zeros((), device=device).as_subclass(_Finite)


def step_loss(losses: Mapping[int, Tensor], trainer: Trainer, topology: Topology) -> Tensor:
    """Collective. `losses` are by micro-batch, and one rank of each replica gives them."""
    own = torch.stack([*(loss.float() for loss in losses.values()), torch.zeros((), device=topology.device)])
    total = topology.world.all_reduce(own.sum()).wait()
    if not (trainer.args.logging_nan_inf_filter and trainer.is_in_train):
        return total
    if not math.isfinite(total):  # the upstream loop would wait for the device here too
        values = {(index, topology.batch.rank): float(loss) for index, loss in losses.items()}
        everyones = sorted(ChainMap(*topology.cpu_world.all_gather_object(values)).items())
        total.fill_(filtered_sum(trainer, [loss for _, loss in everyones]))
    return total.as_subclass(_Finite)
