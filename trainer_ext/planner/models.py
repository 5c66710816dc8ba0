"""Models from a configuration alone: at full size without weights, or small with random ones."""

import copy
import fnmatch
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig

from strategies.layers.linear import is_plain_linear, linear_shape
from strategies.modules.stack import ModelStructure
from strategies.ops.quantized import Packing, set_packing
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.upstream import loading

ModelSource = str | os.PathLike[str] | PreTrainedConfig | nn.Module

_HEAD_SIZE = 8
_NUM_LAYERS = 6  # enough to show a pattern of local and global attention
_WIDTHS = (
    *("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size"),
    *("d_ff", "encoder_ffn_dim", "decoder_ffn_dim"),
)
_HEAD_SIZES = ("head_dim", "d_kv", "global_head_dim", "hidden_size_per_layer_input")


def read_config(source: str | os.PathLike[str] | PreTrainedConfig) -> PreTrainedConfig:
    if isinstance(source, PreTrainedConfig):
        return copy.deepcopy(source)
    try:
        return AutoConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{source} is neither a folder with a config.json nor a model that the hub will serve: "
            f"{str(error).splitlines()[0]} For a gated model, log in, or put its config.json in a folder."
        ) from None


def build(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The class that the configuration names, else a language model of its kind."""
    named = getattr(transformers, (config.architectures or [""])[0] or "AutoModelForCausalLM", None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return loading.from_config(named, config, dtype=dtype)
    kinds: list[tuple[Any, bool]] = [
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, bool(config.sub_configs)),
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, config.is_encoder_decoder),
        (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, config.is_encoder_decoder),
    ]
    for classes, suits in kinds:
        if suits and type(config) in classes:
            return loading.from_config(classes[type(config)], config, dtype=dtype)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def adapt(model: nn.Module, lora_rank: int | None, lora_targets: Sequence[str], frozen: Sequence[str]) -> nn.Module:
    if lora_targets and not lora_rank:
        raise ValueError("lora_target_modules needs a lora_rank. Set that too, or leave it out.")
    if lora_rank:
        try:
            import peft
        except ModuleNotFoundError:
            raise ValueError("LoRA needs peft. Install it with: pip install peft") from None
        adapters = peft.LoraConfig(r=lora_rank, target_modules=list(lora_targets) or "all-linear")
        model = peft.get_peft_model(model, adapters)  # type: ignore[arg-type]
    parameters = dict(model.named_parameters())
    for pattern in frozen:
        if not (names := fnmatch.filter(parameters, f"*{pattern}*")):
            raise ValueError(f"No parameter's name has {pattern!r} in it. They look like {next(iter(parameters))}.")
        for name in names:
            parameters[name].requires_grad_(False)
    return model


def quantize(model: nn.Module, kind: str | None) -> nn.Module:
    """Of a model without weights: its layers' frozen matrices become bytes, as on a split model. Needs no library."""
    layers = ModelStructure.of(model).layers if kind else []
    linears: list[Any] = [module for layer in layers for module in layer.modules() if is_plain_linear(module)]
    for module in linears:
        if kind and not module.weight.requires_grad:
            packing = Packing(kind, linear_shape(module), threshold=6.0 * (kind == "int8"))  # transformers' default
            module.__class__ = nn.Linear
            module.out_features, module.in_features = packing.shape
            module.weight = nn.Parameter(packing.packed_like(), requires_grad=False)
            set_packing(module, packing)
    return model


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """All, and the trained ones. A quantized matrix counts by its weights, not by its bytes."""
    sizes = {id(parameter): parameter.numel() for parameter in model.parameters()}
    sizes |= {id(module.weight): math.prod(packing.shape) for module, packing in quantized_layers(model).items()}
    return sum(sizes.values()), sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _can_shrink(config: PreTrainedConfig) -> bool:
    sizes = (getattr(config, name, None) for name in ("num_attention_heads", "num_hidden_layers", "vocab_size"))
    return all(isinstance(size, int) for size in sizes)


def shrink(config: PreTrainedConfig, num_layers: int | None, vocab_size: int | None) -> PreTrainedConfig:
    """Narrow, without dropout, and `num_layers` deep or a little more. It keeps its heads, and so how they split."""
    if isinstance(getattr(config, "text_config", None), PreTrainedConfig):
        return _shrink_parts(config, num_layers, vocab_size)
    if not _can_shrink(config):
        raise ValueError(
            f"Only a transformer over text can be shrunk, and this is a {config.model_type}. "
            "Build a small model yourself, and pass it to trainer_ext.check."
        )
    values: dict[str, Any] = config.to_dict()
    num_heads = config.num_attention_heads
    depth = config.num_hidden_layers
    num_layers = min(depth, max(num_layers or depth, _NUM_LAYERS))
    num_layers = depth if values.get("num_kv_shared_layers") else num_layers  # which layers share depends on it
    width = num_heads * (-(-32 // num_heads) if values.get("head_dim") else _HEAD_SIZE * (1 + (num_heads < 4)))
    inner = max(48, 2 * num_heads)
    changes = {
        "hidden_size": width,
        "word_embed_proj_dim": width,
        "num_hidden_layers": num_layers,
        **dict.fromkeys(("num_decoder_layers", "decoder_layers"), num_layers),
        **dict.fromkeys(() if "mrope_section" in str(values) else _HEAD_SIZES, _HEAD_SIZE),
        "rotary_dim": _HEAD_SIZE // 2,
        "sliding_window": 8,  # so that short rows reach past it
        "initializer_range": 0.1,  # so that attention is not uniform, and its gradients stand out from rounding
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocab_size or config.vocab_size),
        **dict.fromkeys(_WIDTHS, inner),
    }
    for name, value in changes.items():
        if values.get(key := config.attribute_map.get(name, name)):
            values[key] = value
    for name, value in values.items():
        if "drop" in name and isinstance(value, float):
            values[name] = 0.0
        elif isinstance(value, list) and len(value) == depth and "layer" in name:
            values[name] = value[:num_layers]
        elif vocab_size and name.endswith("_token_id") and value is not None:
            values[name] = (value[0] if isinstance(value, list) else value) % vocab_size
    values.pop("quantization_config", None)
    return type(config).from_dict(values)


def _shrink_parts(config: Any, num_layers: int | None, vocab_size: int | None) -> PreTrainedConfig:
    """Towers keep their depth, since features are taken from given layers, and their images' size."""
    values = config.to_dict()
    text = shrink(config.text_config, num_layers, vocab_size)
    for name in config.sub_configs.keys() - {"text_config"}:
        tower = values.get(name) or {}
        num_heads = tower.get("num_attention_heads") or tower.get("num_heads")
        changes = dict.fromkeys(_WIDTHS, 48) | {"out_hidden_size": text.hidden_size}
        if "embed_dim" in tower and num_heads:  # `hidden_size` is then that of its output
            changes |= {"embed_dim": num_heads * _HEAD_SIZE, "hidden_size": text.hidden_size}
        elif num_heads:
            changes |= {"hidden_size": num_heads * tower.get("head_dim", _HEAD_SIZE)}
        tower.update({key: value for key, value in changes.items() if tower.get(key)})
    for name, value in values.items():
        if vocab_size and name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            values[name] = value % vocab_size
    values.pop("quantization_config", None)
    return type(config).from_dict(values | {"text_config": text.to_dict()})
