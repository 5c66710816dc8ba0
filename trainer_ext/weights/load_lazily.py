"""`from_pretrained` for a model that no rank can hold."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from strategies.parameters.placements import Slot, named_slots
from strategies.refusal import Refusal, refuse
from trainer_ext.runtime.logs import logger
from trainer_ext.upstream import loading
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.lazy import LazyParameter, read_full
from trainer_ext.weights.lazy_quantized import check_quantization, quantize_lazily
from trainer_ext.weights.pretrained import PretrainedTensors, files_in_index

_HUB_SETTINGS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PLACING = ("device_map", "max_memory", "offload_folder", "distributed_config", "device_mesh", "tp_plan", "tp_size")
_EAGER_ONLY = ("gguf_file", "state_dict", "kernel_config", "output_loading_info")


def load_lazily(
    name_or_path: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **kwargs: Any
) -> PreTrainedModel:
    """`model_class.from_pretrained(name_or_path, **kwargs)`, with the weights left in their files.

    `AutoParallelTrainer` then reads each rank's part alone. Until then it is an ordinary model, to which peft can add
    adapters. A weight that anything else needs is read in full at that moment: `model.to(dtype)` reads them all, so
    pass `dtype=` instead. Buffers and new heads are made as `from_pretrained` does, and all ranks take rank 0's.

    A rank reads only its own experts. Any other tensor that transformers converts as it loads is read in full, one at
    a time.

    Args:
        name_or_path: A name on the hub, or a folder. Files that are quantized or have adapters are refused. A model
            without safetensors files is loaded in full, with a warning.
        model_class: The class whose `from_pretrained` to follow.
        **kwargs: As for `from_pretrained`, but no `device_map`. With a `BitsAndBytesConfig`, each matrix is quantized
            as it is read.
    """
    require(Feature.LAZY_LOADING)
    refuse(
        [f"load_lazily takes no {name}: the trainer places the model." for name in _PLACING if kwargs.get(name)]
        + [f"load_lazily takes no {name}. Use from_pretrained." for name in _EAGER_ONLY if kwargs.get(name)]
    )
    if (quantization := kwargs.get("quantization_config")) is not None:
        check_quantization(quantization)
    # Once, so that the files are of one commit, and the cache answers for each without asking the Hub.
    if revision := loading.pinned_revision(name_or_path, **_hub_settings(kwargs)):
        kwargs["revision"] = revision
    files = _find_files(str(name_or_path), kwargs) if kwargs.get("use_safetensors") is not False else []
    if not files:
        model = model_class.from_pretrained(name_or_path, **kwargs)
        logger.warning(f"{name_or_path} has no safetensors files of a full model, so every rank loads all of it.")
        return model
    source = PretrainedTensors(files)
    kwargs.pop("quantization_config", None)
    model = model_class.from_pretrained(name_or_path, **kwargs | {"device_map": "meta", "use_kernels": False})
    if getattr(model, "is_quantized", False) or loading.has_injected_adapters(model):
        raise Refusal(
            f"{name_or_path} is quantized or has adapters, which load_lazily cannot read. Use from_pretrained."
        )
    vars(model).pop("hf_device_map", None)
    source.convert_for(
        model, loading.weight_conversions(model) or [], {name: slot.get() for name, slot in named_slots(model)}
    )
    _tie_equal_copies(model, source)

    slots = defaultdict(list)
    keys: dict[Tensor, str] = {}
    for name, slot in named_slots(model):
        slots[tensor := slot.get()].append(slot)
        if name in source.meta_state_dict and source.meta_state_dict[name].shape == tensor.shape:
            keys.setdefault(tensor, name)
    _initialize(model, [own for tensor, own in slots.items() if tensor not in keys])
    for tensor, key in keys.items():
        is_lazy = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        _replace(
            slots[tensor], LazyParameter.like(tensor, source, key) if is_lazy else read_full(source, key, tensor.dtype)
        )
    if quantization is not None:
        quantize_lazily(model, quantization)
    return model


def load_lazily_if_possible(name_or_path: str, model_class: Any, **kwargs: Any) -> PreTrainedModel:
    """For a trainer that loads a model by name, and will split it."""
    if kwargs.get("device_map") == "auto":  # it would spread a copy over all of a machine's GPUs
        kwargs["device_map"] = None
    try:
        return load_lazily(name_or_path, model_class, **kwargs)
    except Refusal as refusal:
        logger.warning(f"Every rank loads all of {name_or_path}, as it cannot be left in its files: {refusal}")
        return model_class.from_pretrained(name_or_path, **kwargs)


def _hub_settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_SETTINGS if name in kwargs}


def _find_files(name_or_path: str, kwargs: dict[str, Any]) -> list[Path]:
    variant = f".{kwargs['variant']}" if kwargs.get("variant") else ""

    def find(name: str, is_needed: bool = False) -> Any:
        return loading.find_file(name_or_path, name, is_needed, **_hub_settings(kwargs))

    if single := find(f"model{variant}.safetensors"):
        return [Path(single).absolute()]
    index = find(f"model.safetensors.index{variant}.json")
    return [Path(find(name, is_needed=True)).absolute() for name in files_in_index(Path(index))] if index else []


def _tie_equal_copies(model: PreTrainedModel, source: PretrainedTensors) -> None:
    """Where the files have both of two tied weights, `from_pretrained` ties them only if they are equal."""
    for copy, original in list(model.all_tied_weights_keys.items()):
        weight = model.get_parameter_or_buffer(original)
        if model.get_parameter_or_buffer(copy) is weight or not {copy, original} <= source.meta_state_dict.keys():
            continue
        if torch.equal(read_full(source, copy, weight.dtype), read_full(source, original, weight.dtype)):
            owner, _, name = copy.rpartition(".")
            setattr(model.get_submodule(owner), name, weight)
        else:
            del model.all_tied_weights_keys[copy]


def _initialize(model: PreTrainedModel, unsaved: list[list[Slot]]) -> None:
    """Give values to what the files lack, with `from_pretrained`'s random numbers. The rest is still meta."""
    transient = [[Slot(module, name)] for module in model.modules() for name in module._non_persistent_buffers_set]
    for slots in [*unsaved, *transient]:
        if (tensor := slots[0].get()) is not None and tensor.is_meta:
            _replace(slots, torch.empty_like(tensor, device="cpu"))
    for module in model.modules():
        vars(module).pop(loading.IS_INITIALIZED, None)
    model.initialize_weights()


def _replace(slots: list[Slot], tensor: Tensor) -> None:
    old = slots[0].get()
    if isinstance(old, nn.Parameter) and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
    for slot in slots:
        slot.set(tensor)
