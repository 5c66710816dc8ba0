"""What the trainer patches on a user's model, beside the strategies' layers. docs/architecture.md lists every patch."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from strategies.refusal import Refusal
from strategies.stack import ModelStructure


class Gathered(dict[str, Tensor]):
    """Full tensors, which `save_pretrained` may write even though the model is split."""


def drop_hub_kernels(model: nn.Module) -> None:
    """On every layout, so that all compute alike. Each switch between training and evaluation would put kernels
    for full weights over the split layers, and a kernel may read weights that sharding has not gathered."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.use_kernels = False


def compile_layers(structure: ModelStructure, args: TrainingArguments) -> None:
    """Layer by layer, inside the hooks that gather weights. Alike layers share one graph."""
    for module in structure.layers or [structure.model]:
        module.forward = torch.compile(
            module.forward, backend=str(args.torch_compile_backend), mode=args.torch_compile_mode
        )


def mark_as_split(model: nn.Module, device: torch.device) -> None:
    """Mend or refuse what assumes that this rank has the full model."""
    vars(model)["_is_split"] = True
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = functools.partial(_save_if_full, module)
        if isinstance(module, PreTrainedModel):
            vars(module)["resize_token_embeddings"] = _refuse_resize
            if any(parameter.is_meta for parameter in module.parameters()):
                _pin_device(module, device)


def is_split(model: nn.Module) -> bool:
    return any("_is_split" in vars(module) for module in model.modules())


def _pin_device(model: nn.Module, device: torch.device) -> None:
    """`model.device` is that of the first parameter, which on a later stage is a meta tensor."""
    cls = type(model)
    # Under the same names, by which transformers looks a model's class up.
    body = {"device": device, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    model.__class__ = type(cls.__name__, (cls,), body)


def _save_if_full(model: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(kwargs.get("state_dict"), Gathered):
        raise Refusal(
            "This rank holds a part of the model, so save_pretrained would write a broken one. Call "
            "trainer.save_model(folder) on all ranks."
        )
    type(model).save_pretrained(model, *args, **kwargs)


def _refuse_resize(*_: Any, **__: Any) -> Any:
    raise Refusal("The model is split already. Call resize_token_embeddings before you build the trainer.")
