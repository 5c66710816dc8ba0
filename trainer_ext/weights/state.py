"""Chooses which of a model's tensors a checkpoint holds, and loads them into a split model."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from strategies.parameters.placements import Placement, Placements
from strategies.refusal import Refusal
from trainer_ext.upstream import loading
from trainer_ext.weights.index import Boxes


class TensorSource(Protocol):
    meta_state_dict: dict[str, Tensor]

    def read_into(self, tensors: dict[str, Boxes]) -> None: ...


def has_adapters(model: object) -> bool:
    """Such a model is saved without its frozen base."""
    is_wrapped = any(cls.__module__.startswith("peft.") for cls in type(model).__mro__)
    return is_wrapped or loading.has_injected_adapters(model)


def learns_prompts(model: Any) -> bool:
    return has_adapters(model) and any(config.is_prompt_learning for config in model.peft_config.values())


def meta_state_dict_of(placements: Iterable[Placement]) -> dict[str, Tensor]:
    """The full model's state dict on the meta device, with its ties."""
    likes = {p: torch.empty(p.shape, dtype=p.tensor.dtype, device="meta") for p in placements}
    return {name: like for placement, like in likes.items() for name in placement.names}


def adapter_keys(model: Any, placements: Placements, adapter: str) -> dict[str, Placement]:
    """What peft saves for `adapter`, by its keys there. Those that it computes as it saves are left out."""
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:
        return {}
    meta_state_dict = meta_state_dict_of(placements)
    by_id = {id(meta_state_dict[placement.name]): placement for placement in placements}
    saved = get_peft_model_state_dict(model, meta_state_dict, adapter)
    return {key: by_id[id(like)] for key, like in saved.items() if id(like) in by_id}


def saved_names(model: Any, placements: Placements) -> set[str]:
    if not has_adapters(model):
        return {placement.name for placement in placements}
    adapters = {p for adapter in model.peft_config for p in adapter_keys(model, placements, adapter).values()}
    is_quantized = getattr(model, "is_quantized", False)  # its scales are buffers, and belong to the base
    return {
        p.name for p in placements if p in adapters or (p.tensor.requires_grad if p.is_parameter else not is_quantized)
    }


def primary_boxes(placements: Placements, placement: Placement, tensor: Tensor) -> Boxes:
    """The parts of `tensor` that this rank saves. It is sharded as `placement` is, and copies are saved once."""
    return Boxes.of(tensor, placement.shape, [piece for piece in placements.pieces(placement) if piece.is_primary])


def held_boxes(placements: Placements, placement: Placement, tensor: Tensor) -> Boxes:
    return Boxes.of(tensor, placement.shape, placements.pieces(placement))


def load_weights(
    source: TensorSource, placements: Placements, required: Iterable[Placement], where: object, misfits: Iterable[str]
) -> None:
    """Fill each tensor that `source` has. If it doesn't fit the model, or `misfits` are known, none is touched."""
    found = {p: name for p in placements for name in reversed(p.names) if name in source.meta_state_dict}
    known = {name for placement in placements for name in placement.names}
    problems = [f"it lacks {p.name}" for p in required if p not in found and p.shape.numel()]
    problems += [f"the model lacks {name}" for name in source.meta_state_dict if name not in known]
    problems += [
        f"its {name} is {list(source.meta_state_dict[name].shape)}, and the model's is {list(p.shape)}"
        for p, name in found.items()
        if source.meta_state_dict[name].shape != p.shape
    ]
    problems += misfits
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise Refusal(
            f"{where} doesn't fit this model: {'; '.join(problems[:3])}{more}. Build the model as the run that "
            "saved it did."
        )
    source.read_into({name: held_boxes(placements, p, p.tensor) for p, name in found.items() if placements.is_held(p)})


def extra_states(model: nn.Module) -> dict[str, Any]:
    """What modules keep in a state dict beside parameters and buffers."""
    return {
        name: module.get_extra_state()
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
