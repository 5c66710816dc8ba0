"""Applies a layer's plan: cuts the weights, records the cuts, and puts the split layers in place."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from strategies import registry
from strategies.layers.dora import Dora, magnitudes_of
from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.collectives import Group
from strategies.ops.functions import JoinAlong, TakePart
from strategies.ops.products import LayerState, is_transposed
from strategies.ops.quantized import packing_of, set_packing
from strategies.parameters.placements import Placement, Placements, Slot, Span
from strategies.tensor.experts import SplitExperts
from strategies.tensor.layers import ColumnLinear
from strategies.tensor.plan import Block, Cut, LayerPlan, Linear, Shares
from strategies.tensor.sequence import gather_inside

AXIS = "tensor"


class LayerSplitter:
    def __init__(self, state: LayerState, placements: Placements, dropout: OwnDropout) -> None:
        self.state = state
        self.placements = placements
        self.dropout = dropout
        self.group = state.group

    def split(self, layer: nn.Module, plan: LayerPlan) -> None:
        for block in plan.blocks:
            self._split_block(block)
        for column in plan.lone_columns:
            self._split_column(column)
            _gather_outputs(column, self.group)
        for row in plan.lone_rows:
            self._split_row(row)
            _scatter_inputs(row, self.group)
        for experts in plan.experts:
            for cut in experts.cuts:
                self._cut(cut)
            experts.module.forward = SplitExperts(experts.module, self.state, experts.output_bias)
        self._use_own_dropout(plan)
        if plan.tokens:
            gather_inside(layer, plan.tokens, self.state, self.dropout)
            self._sum_unless_split(self.placements[slot] for slot in plan.tokens.local)
        for linear in plan.linears:
            self._sum_unless_split(self.placements.within(linear.module) if linear.splits_tokens else ())

    def _split_block(self, block: Block) -> None:
        for siblings in block.columns:
            for column in siblings:
                self._split_column(column)
            ColumnLinear.make_siblings([column.base.forward for column in siblings])  # type: ignore[misc]
        for linear in block.inner:
            self._cut_outputs(linear)
            self._sum_unless_split(self.placements.within(linear.module))
        self._split_row(block.row)
        for cut in block.cuts:
            self._cut(cut)
        for norm, factors in block.norms.items():
            norm.forward = registry.lookup("layer", "norm_across_heads")(norm, self.state, factors[self.group.rank])
        for setting in block.settings:
            setting.apply(self.group.rank, contextlib.ExitStack())  # for good

    def _split_column(self, column: Linear) -> None:
        """LoRA's B has the layer's outputs. Its A stays unsplit, and B's backward sums A's gradient."""
        self._cut_outputs(column)
        layer = self._layer_for(column)
        for linear in (column.base, *getattr(column.module, "lora_B", {}).values()):
            linear.forward = layer(linear, self.state)
        for magnitude in magnitudes_of(column.module):
            magnitude.forward = Dora(magnitude, self.state, layer(column.base, self.state))

    def _cut_outputs(self, linear: Linear) -> None:
        for module in (linear.base, *getattr(linear.module, "lora_B", {}).values(), *magnitudes_of(linear.module)):
            if linear.shares is None:
                self._sum_unless_split(self.placements.within(module))
            else:
                spans = linear.shares[self.group.rank]
                is_partial = _has_copies(linear.shares)
                cut_linear(module, spans, self.placements, by_output=True, is_partial=is_partial)

    def _split_row(self, row: Linear) -> None:
        assert row.shares is not None
        for linear in (row.base, *getattr(row.module, "lora_A", {}).values()):
            cut_linear(linear, row.shares[self.group.rank], self.placements, by_output=False)
            linear.forward = self._layer_for(row)(linear, self.state)
        for magnitude in magnitudes_of(row.module):
            magnitude.forward = Dora(magnitude, self.state, row.base.forward, is_row=True)

    def _cut(self, cut: Cut) -> None:
        spans = cut.shares and cut.shares[self.group.rank]
        if spans and cut.slot.name in cut.slot.module._non_persistent_buffers_set:  # and so it has no placement
            cut.slot.set(
                torch.cat([cut.slot.get().narrow(cut.dim, span.start, span.length) for span in spans], cut.dim)
            )
            return
        if spans:
            self.placements[cut.slot].split(AXIS, cut.dim, spans)
        if cut.shares is None or _has_copies(cut.shares):
            self.placements[cut.slot].partial_over.add(AXIS)

    def _sum_unless_split(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            if AXIS not in placement.splits:
                placement.partial_over.add(AXIS)

    def _layer_for(self, linear: Linear) -> Any:
        return registry.lookup("layer", f"sequence_{linear.style}" if linear.splits_tokens else linear.style)

    def _use_own_dropout(self, plan: LayerPlan) -> None:
        """From a column's output to the row's, ranks hold different features. Where they split tokens, all differs."""
        dropout = self.dropout
        for start in (
            () if plan.tokens else (*(each.owner for each in plan.blocks), *(each.module for each in plan.lone_rows))
        ):
            start.register_forward_pre_hook(dropout.hook(dropout.forget))
        for column in (each for block in plan.blocks for each in block.all_columns if not each.splits_tokens):
            column.module.register_forward_pre_hook(dropout.hook(dropout.leave))
            column.module.register_forward_hook(dropout.hook(dropout.enter))
        for row in plan.lone_rows:
            row.module.register_forward_pre_hook(dropout.hook(dropout.stay_in))
        for row in (*(block.row for block in plan.blocks), *plan.lone_rows):
            if not row.splits_tokens:
                row.module.register_forward_hook(dropout.hook(dropout.leave))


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


def _has_copies(shares: Shares) -> bool:
    return not all(span.is_primary for spans in shares for span in spans)


def _gather_outputs(column: Linear, group: Group) -> None:
    runs = _runs(column)

    @torch.compiler.disable
    def gather(_: nn.Module, __: Any, own: Tensor) -> Tensor:
        return JoinAlong.apply(group, own, own.ndim - 1, runs)

    column.module.register_forward_hook(gather, prepend=True)


def _scatter_inputs(row: Linear, group: Group) -> None:
    runs = _runs(row)

    @torch.compiler.disable
    def scatter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return TakePart.apply(group, args[0], args[0].ndim - 1, runs), *args[1:]

    row.module.register_forward_pre_hook(scatter)


def _runs(linear: Linear) -> list[range]:
    return [range(span.start, span.start + span.length) for (span,) in linear.shares or ()]
