"""A forward on a tiny input, from which strategies learn how a model works."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal
from trainer_ext.model.quantization import unquantized_stand_ins
from trainer_ext.upstream import modeling
from trainer_ext.weights.lazy import stand_in_weights


@contextlib.contextmanager
def trial_forward(structure: ModelStructure) -> Iterator[Callable[[], Any]]:
    model = structure.model
    casting = _cast_where_mixed(structure.model)
    with unquantized_stand_ins(model), stand_in_weights(model), portable_attention(model):
        yield casting(tiny_forward(model, structure.core))


def _cast_where_mixed(model: nn.Module) -> torch.autocast:
    """A model of several dtypes, such as one in bf16 with fp32 norms, may run under autocast only."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    half = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)
    device = next(model.parameters()).device.type
    is_mixed = half is not None and torch.float32 in dtypes and device != "meta"
    return torch.autocast(device if is_mixed else "cpu", half, enabled=is_mixed, cache_enabled=False)


@contextlib.contextmanager
def portable_attention(model: nn.Module) -> Iterator[None]:
    """The trial run is on the CPU, where flash attention is not."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    with Patches() as patches:
        for config in configs:
            if modeling.attention_of(config) != "sdpa":
                patches.set(config, modeling.ATTENTION, "eager", "a trial")
        yield


def spectrogram_shape(config: Any) -> tuple[int, int]:
    """Whisper takes this alone, and halves the frames."""
    return config.num_mel_bins, 2 * config.max_source_positions


def tiny_forward(model: nn.Module, core: nn.Module) -> Callable[[], Any]:
    name, config = getattr(core, "main_input_name", "input_ids"), getattr(core, "config", None)
    weight = next(model.parameters())
    if name == "input_ids":
        inputs = torch.tensor([[3, 4, 5, 6]], device=weight.device)
    elif name == "pixel_values" and config is not None:
        size = config.image_size if isinstance(config.image_size, list | tuple) else (config.image_size,) * 2
        inputs = weight.new_ones(1, config.num_channels, *size)
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        inputs = weight.new_ones(1, *spectrogram_shape(config))
    else:
        raise Refusal(f"its main input is {name!r}, and only text, images and spectrograms can be made up for a trial")
    extras: dict[str, Any] = {}
    if name == "input_ids" and isinstance(core, PreTrainedModel):
        extras = {"attention_mask": torch.ones_like(inputs), "use_cache": False}
    if getattr(config, "is_encoder_decoder", False) and isinstance(core, PreTrainedModel) and core.can_generate():
        extras |= {"decoder_input_ids": torch.tensor([[3, 4, 5]], device=weight.device), "use_cache": False}
    elif getattr(config, "is_encoder_decoder", False) and name == "input_ids":  # a classifier reads the last token
        inputs[0, -1] = config.eos_token_id or 0  # type: ignore[union-attr]
    return lambda: model(**{name: inputs}, **extras)
