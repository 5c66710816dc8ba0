"""Plans tensor parallelism for a transformers model."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from strategies.conv.layers import is_convolutional
from strategies.conv.strategy import WidthParallel
from strategies.mesh.layout import Layout
from strategies.modules.stack import ModelStructure
from strategies.strategy import Strategy
from strategies.tensor.choice import PlanChooser
from strategies.tensor.search.finder import Finder
from strategies.tensor.strategy import TensorParallel
from strategies.tensor.styles import own_styles, registered_styles
from strategies.trials.harness import Failure, attempt
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.trials.light_copy import light_copy
from trainer_ext.model.trials.tiny_forward import portable_attention, tiny_forward

_ROWS, _LENGTH, _DECODER_LENGTH = 2, 11, 7  # unlike each other, so that a tensor's shape tells what it is


def plan_tensor(
    structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any, chooser: PlanChooser
) -> Strategy:
    shared = {"splits_tokens": bool(options.sequence_parallel), "overlaps": options.tensor_parallel_overlap}
    has_styles = chooser.given or registered_styles(structure.base) or own_styles(structure.base)
    if not has_styles and is_convolutional(structure.core):
        return WidthParallel(structure, layout, compiles=getattr(args, "torch_compile", False), **shared)
    return TensorParallel(chooser, layout, splits_forward=options.tensor_parallel_split_forward, **shared)


def plan_chooser(structure: ModelStructure, styles: Mapping[str, str] | None) -> PlanChooser:
    return PlanChooser(structure, styles, functools.partial(_finder, structure))


def _finder(structure: ModelStructure) -> Finder:
    # The reference code of the delta rule pads to a chunk of 64 tokens, and its work grows with the square of that.
    if any("Delta" in type(module).__name__ for module in structure.core.modules()):
        with_short_chunks = attempt(lambda: _run_trial(structure, chunk_size=_LENGTH + 1))
        if not isinstance(with_short_chunks, Failure):
            return with_short_chunks
    return _run_trial(structure)


def _run_trial(structure: ModelStructure, **settings: Any) -> Finder:
    """On the CPU, where no kernel has to be compiled and every rank gets the same bits."""
    device = torch.device("cpu")
    with portable_attention(structure.core):
        light = light_copy(structure.core, device)
    if getattr(light, "main_input_name", "input_ids") != "input_ids":
        return Finder(structure, light, tiny_forward(light, light), ())
    positions = torch.arange(_LENGTH, device=device)
    ids = 3 + torch.arange(_ROWS * _LENGTH, device=device).view(_ROWS, _LENGTH) * 5 % 7
    inputs = {"input_ids": ids, "attention_mask": torch.stack([positions < _LENGTH - 2, positions >= 0]).long()}
    if structure.config.is_encoder_decoder:
        ids[:, -3] = structure.config.eos_token_id or 0  # where a classifier reads
        inputs["decoder_input_ids"] = ids[:, :_DECODER_LENGTH].contiguous()
    return Finder(structure, light, functools.partial(light, **inputs, **settings, use_cache=False), ids.shape)
