"""Applies a tensor plan: cuts the weights, records the cuts, and puts the split layers in place."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from strategies import registry
from strategies.ops.dora import Dora, magnitudes_of
from strategies.ops.heads import HeadShare, split_heads
from strategies.ops.own_dropout import OwnDropout
from strategies.ops.products import LayerState, is_transposed
from strategies.ops.quantized import packing_of, set_packing
from strategies.overlay import Overlay
from strategies.placements import Placements, Slot, Span
from strategies.tensor.layers import ColumnLinear
from strategies.tensor.plan import Block, Planned, TensorPlan
from strategies.tensor.sequence import show_full_shape, split_tokens_in

AXIS = "tensor"


def split_blocks(
    plan: TensorPlan, stack: nn.ModuleList | None, state: LayerState, placements: Placements, dropout: OwnDropout
) -> None:
    for block in plan.blocks:
        _split_block(block, state, placements)
        if not state.splits_tokens:
            _use_own_dropout(block, dropout)
        elif block.head_size:
            show_full_shape(block.owner, [column.module for column in block.columns], state)
    if state.splits_tokens:
        assert stack is not None
        split_tokens_in(stack, state, dropout)
        for placement in placements.within(stack):
            if AXIS not in placement.splits:
                placement.partial_over.add(AXIS)


def cut_linear(
    module: nn.Module,
    spans: tuple[Span, ...],
    placements: Placements,
    *,
    by_output: bool,
    is_partial: bool = False,
) -> None:
    dims = {"weight": int(is_transposed(module) == by_output)}
    if by_output and module._parameters.get("bias") is not None:
        dims["bias"] = 0
    if packing := packing_of(module):
        packing, held = packing.cut(dim := dims.pop("weight"), spans)
        set_packing(module, packing)
        if held is not None:
            placements[Slot(module, "weight")].split(AXIS, dim, held)
    for name, dim in dims.items():
        placement = placements[Slot(module, name)]
        placement.split(AXIS, dim, spans)
        if is_partial:
            placement.partial_over.add(AXIS)


def _split_block(block: Block, state: LayerState, placements: Placements) -> None:
    shares = split_heads(block.num_units, block.num_kv_units, state.group.size)
    share, size = shares[state.group.rank], block.head_size or 1
    has_copies = shares[0].num_copies > 1
    # Read every size first, since the cuts change them.
    sections = [block.sections(column) or [] for column in block.columns]
    counts = {False: block.num_units, True: block.num_kv_units}

    def spans_of(runs: Iterable[tuple[bool, int]]) -> tuple[Span, ...]:
        spans, offset = [], 0
        for is_kv, each in runs:
            units = share.key_value if is_kv else share.query
            spans.append(Span(offset + units.start * each, len(units) * each, share.is_first_copy or not is_kv))
            offset += counts[is_kv] * each
        return tuple(spans)

    siblings: list[Any] = []
    for column, runs in zip(block.columns, sections, strict=True):
        # LoRA's B has the layer's outputs. Its A stays unsplit, and B's backward sums A's gradient.
        for linear in (column.base, *getattr(column.module, "lora_B", {}).values()):
            is_partial = has_copies and any(is_kv for is_kv, _ in runs)
            cut_linear(linear, spans_of(runs), placements, by_output=True, is_partial=is_partial)
            linear.forward = _layer_for(column, state)(linear, state)
        for magnitude in magnitudes_of(column.module):
            cut_linear(magnitude, spans_of(runs), placements, by_output=True, is_partial=is_partial)
            magnitude.forward = Dora(magnitude, state, _layer_for(column, state)(column.base, state))
        siblings.append(column.base.forward)
    ColumnLinear.make_siblings(siblings)
    for linear in (block.row.base, *getattr(block.row.module, "lora_A", {}).values()):
        cut_linear(linear, spans_of([(False, size)]), placements, by_output=False)
        linear.forward = _layer_for(block.row, state)(linear, state)
    for magnitude in magnitudes_of(block.row.module):
        magnitude.forward = Dora(magnitude, state, block.row.base.forward, is_row=True)

    for planned in block.inside:
        is_kv = planned.is_key_value
        for placement in placements.within(planned.module):
            if planned.style == "norm_across_heads":
                placement.split(AXIS, 0, spans_of([(is_kv, size)]))
            if AXIS not in placement.splits or (is_kv and has_copies):
                placement.partial_over.add(AXIS)
        if planned.style == "norm_across_heads":
            weight = 1 / (counts[is_kv] * size * (share.num_copies if is_kv else 1))
            planned.module.forward = registry.lookup("layer", planned.style)(planned.module, state, weight)

    if block.head_size:
        _set_head_counts(block.owner, share, size)


def _layer_for(planned: Planned, state: LayerState) -> Any:
    name = planned.style.removeprefix("fused_")
    if not state.splits_tokens:
        return registry.lookup("layer", name)
    return registry.lookup("layer", f"sequence_{name}")


def _set_head_counts(attention: nn.Module, share: HeadShare, head_size: int) -> None:
    num_heads, num_kv_heads = len(share.query), len(share.key_value)
    counts = {"num_heads": num_heads, "num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    derived = {"num_key_value_groups": num_heads // num_kv_heads}
    widths = dict.fromkeys(("split_size", "all_head_size"), num_heads * head_size)
    for name, value in (counts | derived | widths).items():
        if hasattr(attention, name):
            setattr(attention, name, value)
    if hasattr(attention, "config"):
        vars(attention)["config"] = Overlay(attention.config, **counts)


def _use_own_dropout(block: Block, dropout: OwnDropout) -> None:
    """From a column layer's output to the row layer's output, ranks hold different features."""
    block.owner.register_forward_pre_hook(dropout.hook(dropout.forget))
    for column in block.columns:
        column.module.register_forward_pre_hook(dropout.hook(dropout.leave))
        column.module.register_forward_hook(dropout.hook(dropout.enter))
    block.row.module.register_forward_hook(dropout.hook(dropout.leave))
