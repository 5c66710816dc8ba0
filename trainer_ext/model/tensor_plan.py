"""Plans tensor parallelism for a transformers model."""

from collections.abc import Mapping
from typing import Any

from strategies.conv.layers import is_convolutional
from strategies.conv.strategy import WidthParallel
from strategies.layout import Layout
from strategies.stack import ModelStructure
from strategies.strategy import Strategy
from strategies.tensor.plan import known_styles
from strategies.tensor.strategy import TensorParallel
from trainer_ext.config.options import ParallelOptions


def plan_tensor(
    structure: ModelStructure, options: ParallelOptions, layout: Layout, args: Any, styles: Mapping[str, str] | None
) -> Strategy:
    shared = {"splits_tokens": bool(options.sequence_parallel), "overlaps": options.tensor_parallel_overlap}
    if not known_styles(structure.base, styles) and is_convolutional(structure.core):
        return WidthParallel(structure, layout, compiles=getattr(args, "torch_compile", False), **shared)
    return TensorParallel(
        structure, layout.tensor, styles, splits_forward=options.tensor_parallel_split_forward, **shared
    )
