"""Makes a split model refuse the calls that need all of it: saving, copying, merging adapters and resizing."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from strategies import compat
from strategies.modules.patches import Patches
from strategies.parameters.placements import Placements, named_slots
from strategies.refusal import Refusal
from trainer_ext.model.guards.weight_view import WeightView

_MERGES = ("merge_and_unload", "merge_adapter", "unload", "add_weighted_adapter")


class Gathered(dict[str, Tensor]):
    """Full tensors, which `save_pretrained` may write even though the model is split."""


class NeedsWholeModel(Refusal):
    """Of a call that would work on a gathered copy."""


def drop_hub_kernels(model: nn.Module) -> None:
    """On every layout, so that all compute alike. Each switch between training and evaluation would put kernels
    for full weights over the split layers, and a kernel may read weights that sharding has not gathered."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.use_kernels = False


def mark_as_split(model: nn.Module, placements: Placements, patches: Patches) -> None:
    """Mend or refuse what assumes that this rank has the full model."""
    for module in model.modules():
        for name, value in _guards_of(module, placements, is_root=module is model).items():
            patches.set(module, name, value, "a part must not pass for the model")
        if isinstance(module, PreTrainedModel) and any(parameter.is_meta for parameter in module.parameters()):
            cls = _with_fixed_device(type(module), placements.topology.device)
            patches.set(module, "__class__", cls, "its first parameter is on another stage")


def _guards_of(module: nn.Module, placements: Placements, is_root: bool) -> dict[str, Any]:
    """By the attribute that each takes the place of."""
    guards: dict[str, Any] = {}
    is_model = is_root or isinstance(module, PreTrainedModel)
    if is_model:
        guards["_is_split"] = True
    if hasattr(type(module), "save_pretrained"):
        shapes = {name: placements[slot].shape for name, slot in named_slots(module)}
        guards["save_pretrained"] = functools.partial(_save_if_full, module, shapes)
    if isinstance(module, PreTrainedModel):
        guards["resize_token_embeddings"] = _refuse_resize
    if hasattr(type(module), "inject_adapter"):  # a peft method, to which its PeftModel hands these calls
        guards |= {name: functools.partial(_refuse_merge, name) for name in _MERGES if hasattr(module, name)}

    inside = placements.within(module)
    is_cut = any(each.splits for each in inside)
    is_sharded = any(each.sharded_over for each in inside)
    is_on_other_stage = not all(placements.is_held(each) for each in inside if each.is_parameter)
    # A sharded weight is a DTensor, which says that it is a part. peft asks a module on another stage for its keys.
    if is_cut or (is_on_other_stage and is_model):
        guards["state_dict"] = functools.partial(_state_dict_if_whole, module)
    if is_cut or is_sharded or is_on_other_stage or is_root:
        guards["__deepcopy__"] = guards["__reduce_ex__"] = _refuse_copy
    return guards


def is_split(model: nn.Module) -> bool:
    return any("_is_split" in vars(module) for module in model.modules())


def _with_fixed_device(cls: type, device: torch.device) -> type:
    """`model.device` is that of the first parameter, which on a later stage is a meta tensor."""
    # Under the same names, by which transformers looks a model's class up.
    body = {"device": device, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), body)


def _save_if_full(model: Any, shapes: dict[str, torch.Size], *args: Any, **kwargs: Any) -> None:
    state = kwargs.get("state_dict")
    is_full = bool(state) and all(
        compat.is_plain_tensor(tensor) and not tensor.is_meta and tensor.shape == shapes.get(name)
        for name, tensor in kwargs["state_dict"].items()
    )
    if not (is_full or isinstance(state, Gathered)):
        raise NeedsWholeModel(
            "This rank holds a part of the model, so save_pretrained would write a broken one. Call "
            "trainer.save_model(folder) on all ranks."
        )
    type(model).save_pretrained(model, *args, **kwargs)


def _state_dict_if_whole(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (view := WeightView.current) is not None and not view.is_paused:  # there each part knows that it is one
        return view.state_dict(module, *args, **kwargs)
    raise NeedsWholeModel(
        "This rank holds a part of the model, so its state dict would pass parts off as whole tensors. Call "
        "trainer.accelerator.get_state_dict(model) or trainer.save_model(folder) on all ranks."
    )


def _refuse_copy(*_: Any) -> Any:
    raise Refusal(
        "This rank holds a part of the model, which cannot be copied or pickled. For a whole copy, call "
        "trainer.gather_model() on all ranks."
    )


def _refuse_merge(name: str, *_: Any, **__: Any) -> Any:
    raise Refusal(
        f"This rank holds a part of the model, and {name} needs all of it. Call trainer.gather_model().{name}(...) on "
        "all ranks."
    )


def _refuse_resize(*_: Any, **__: Any) -> Any:
    raise Refusal("The model is split already. Call resize_token_embeddings before you build the trainer.")
