"""Counts the bytes of a rank's weights, gradients and optimizer state, on any layout."""

import gc
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.models.llama.modeling_llama import LlamaDecoderLayer


class ModelState(NamedTuple):
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0


def _storage_bytes(tensors: Iterable[torch.Tensor | None]) -> int:
    """Views of one storage count once, and a storage that FSDP2 has resized to nothing counts nothing."""
    with torch.no_grad():
        local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        storages = [tensor.untyped_storage() for tensor in local if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type != "meta"}.values())


def live_tensor_bytes() -> int:
    gc.collect()
    return _storage_bytes(item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))


class Census:
    """Keeps the largest model state seen after a decoder layer's forward or before an optimizer step.

    Start it after a first step, when the optimizer's state and FSDP2's gathered parameters exist.
    """

    def __init__(self) -> None:
        self.largest = ModelState()
        # The garbage collector also knows the parameters that FSDP2 keeps outside the model.
        objects = gc.get_objects()
        self._parameters = [weakref.ref(item) for item in objects if _is_parameter(item)]
        self._optimizers = [item for item in objects if issubclass(type(item), torch.optim.AdamW)]
        self._fsdp_groups = [item for item in objects if type(item) is FSDPParamGroup]
        nn.modules.module.register_module_forward_hook(self._after_forward)
        register_optimizer_step_pre_hook(lambda *_: self._count())

    def _after_forward(self, module: nn.Module, *_: object) -> None:
        if isinstance(module, LlamaDecoderLayer):
            self._count()

    def _count(self) -> None:
        weights = [weight for reference in self._parameters if (weight := reference()) is not None]
        states = (state for optimizer in self._optimizers for state in optimizer.state.values())
        # On a mesh of two axes, FSDP2 sums a step's gradients outside `.grad` until the last micro-batch.
        running_sums = [group._partial_reduce_output for group in self._fsdp_groups]
        now = ModelState(
            weights=_storage_bytes(weights),
            gradients=_storage_bytes([weight.grad for weight in weights] + running_sums),
            optimizer=_storage_bytes(tensor for state in states for tensor in state.values()),
        )
        self.largest = max(self.largest, now, key=sum)


def _is_parameter(item: object) -> bool:
    # type() first, since isinstance wakes lazy modules and proxies.
    return issubclass(type(item), torch.Tensor) and isinstance(item, nn.Parameter)
