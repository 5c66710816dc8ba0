"""Where a transformers model assumes that it is whole."""

import torch
from torch import nn
from transformers import PreTrainedModel


def pin_device(model: nn.Module, device: torch.device) -> None:
    """`model.device` is that of the first parameter, which on a later stage is a meta tensor."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(parameter.is_meta for parameter in module.parameters()):
            cls = type(module)
            # Under the same names, by which transformers looks a model's class up.
            body = {"device": device, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
            module.__class__ = type(cls.__name__, (cls,), body)


def drop_hub_kernels(model: nn.Module) -> None:
    """On every layout, so that all compute alike. Each switch between training and evaluation would put kernels
    for whole weights over the split layers, and a kernel may read weights that sharding has not gathered."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.use_kernels = False
