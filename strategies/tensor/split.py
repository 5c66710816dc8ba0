"""Applies a layer's plan: cuts the weights, records the cuts, and puts the split layers in place."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from strategies import registry
from strategies.layers.dora import Dora, magnitudes_of
from strategies.layers.rank_dropout import OwnDropout
from strategies.mesh.collectives import Group
from strategies.modules.layer_hooks import Party, before_layer
from strategies.modules.patches import Patches
from strategies.ops.functions import JoinAlong, TakePart
from strategies.ops.products import LayerState, is_transposed
from strategies.ops.quantized import packing_of, set_packing
from strategies.parameters.placements import Placement, Placements, Slot, Span
from strategies.tensor.experts import SplitExperts
from strategies.tensor.layers import ColumnLinear
from strategies.tensor.plan import Block, LayerPlan, LinearSplit, SpansByRank, WeightSplit
from strategies.tensor.sequence import gather_inside

AXIS = "tensor"
_WHY_DORA = "peft would take a slice for the whole matrix"


class LayerSplitter:
    def __init__(self, state: LayerState, placements: Placements, dropout: OwnDropout, patches: Patches) -> None:
        self.state = state
        self.placements = placements
        self.dropout = dropout
        self.patches = patches
        self.group = state.group
        self.whole_buffers: dict[Slot, Tensor] = {}  # of those that were cut and are not saved

    def split(self, layer: nn.Module, plan: LayerPlan) -> None:
        for block in plan.blocks:
            self._split_block(block)
        for column in plan.lone_columns:
            self._split_column(column)
            _gather_outputs(column, self.group, self.patches)
        for row in plan.lone_rows:
            self._split_row(row)
            _scatter_inputs(row, self.group, self.patches)
        for experts in plan.experts:
            for cut in experts.cuts:
                self._cut(cut)
            forward = SplitExperts(experts.module, self.state, experts.output_bias)
            self.patches.set(experts.module, "forward", forward, "the ranks sum their experts' outputs")
        self._use_own_dropout(plan)
        if plan.tokens:
            gather_inside(layer, plan.tokens, self.state, self.dropout, self.patches)
            self._sum_unless_split(self.placements[slot] for slot in plan.tokens.local)
        for linear in plan.linears:
            if linear.splits_tokens:  # an unsplit bias or LoRA factor then sees only this rank's tokens
                self._sum_unless_split(self.placements.within(linear.module))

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
            across = registry.lookup("layer", "norm_across_heads")(norm, self.state, factors[self.group.rank])
            self.patches.set(norm, "forward", across, "its features are split among the ranks")
        for setting in block.settings:
            setting.apply(self.group.rank, self.patches)

    def _split_column(self, column: LinearSplit) -> None:
        """LoRA's B has the layer's outputs. Its A stays unsplit, and B's backward sums A's gradient."""
        self._cut_outputs(column)
        layer = self._layer_for(column)
        for linear in (column.base, *getattr(column.module, "lora_B", {}).values()):
            self.patches.set(linear, "forward", layer(linear, self.state), "its output features are split")
        for magnitude in magnitudes_of(column.module):
            dora = Dora(magnitude, self.state, layer(column.base, self.state))
            self.patches.set(magnitude, "forward", dora, _WHY_DORA)

    def _cut_outputs(self, linear: LinearSplit) -> None:
        for module in (linear.base, *getattr(linear.module, "lora_B", {}).values(), *magnitudes_of(linear.module)):
            if linear.shares is None:
                self._sum_unless_split(self.placements.within(module))
            else:
                spans = linear.shares[self.group.rank]
                is_partial = _has_copies(linear.shares)
                cut_linear(module, spans, self.placements, by_output=True, is_partial=is_partial)

    def _split_row(self, row: LinearSplit) -> None:
        assert row.shares is not None
        for linear in (row.base, *getattr(row.module, "lora_A", {}).values()):
            cut_linear(linear, row.shares[self.group.rank], self.placements, by_output=False)
            layer = self._layer_for(row)(linear, self.state)
            self.patches.set(linear, "forward", layer, "its input features are split")
        for magnitude in magnitudes_of(row.module):
            dora = Dora(magnitude, self.state, row.base.forward, is_row=True)
            self.patches.set(magnitude, "forward", dora, _WHY_DORA)

    def _cut(self, cut: WeightSplit) -> None:
        spans = cut.shares and cut.shares[self.group.rank]
        if spans and cut.slot.name in cut.slot.module._non_persistent_buffers_set:  # and so it has no placement
            whole = self.whole_buffers[cut.slot] = cut.slot.get()
            cut.slot.set(torch.cat([whole.narrow(cut.dim, span.start, span.length) for span in spans], cut.dim))
            return
        if spans:
            self.placements[cut.slot].split(AXIS, cut.dim, spans)
        if cut.shares is None or _has_copies(cut.shares):
            self.placements[cut.slot].partial_over.add(AXIS)

    def _sum_unless_split(self, placements: Iterable[Placement]) -> None:
        """A weight that each rank holds whole, and uses for its own part of the work, gets a partial gradient."""
        for placement in placements:
            if AXIS not in placement.splits:
                placement.partial_over.add(AXIS)

    def _layer_for(self, linear: LinearSplit) -> Any:
        return registry.lookup("layer", f"sequence_{linear.style}" if linear.splits_tokens else linear.style)

    def _use_own_dropout(self, plan: LayerPlan) -> None:
        """Between a column layer and its row layer the ranks hold different features, and need different masks.

        Where a layer splits its tokens, `sequence.py` gives all of it masks of its own.
        """
        dropout = self.dropout
        why = "each rank draws its own dropout masks for its own features"

        def before(module: nn.Module, action: Callable[[], None]) -> None:
            self.patches.keep(module.register_forward_pre_hook(dropout.hook(action)), why)

        def after(module: nn.Module, action: Callable[[], None]) -> None:
            self.patches.keep(module.register_forward_hook(dropout.hook(action)), why)

        if not plan.tokens:
            for block in plan.blocks:  # its owner may be a whole layer
                self.patches.keep(before_layer(block.owner, Party.WITHIN_LAYER, dropout.hook(dropout.forget)), why)
            for row in plan.lone_rows:
                before(row.module, dropout.forget)
        for block in plan.blocks:
            for column in block.all_columns:
                if not column.splits_tokens:
                    before(column.module, dropout.leave)  # LoRA's dropout acts on the input, which is replicated
                    after(column.module, dropout.enter)
        for row in plan.lone_rows:
            before(row.module, dropout.stay_in)
        for row in (*(block.row for block in plan.blocks), *plan.lone_rows):
            if not row.splits_tokens:
                after(row.module, dropout.leave)


def cut_linear(
    module: nn.Module,
    spans: tuple[Span, ...],
    placements: Placements,
    *,
    by_output: bool,
    is_partial: bool = False,
) -> None:
    """Keeps `spans` of its output or input features. With `is_partial`, other ranks hold copies of some."""
    dims = {"weight": int(is_transposed(module) == by_output)}
    if by_output and module._parameters.get("bias") is not None:
        dims["bias"] = 0
    if packing := packing_of(module):
        dim = dims.pop("weight")
        packing, held = packing.cut(dim, spans)
        set_packing(module, packing)
        if held is not None:
            placements[Slot(module, "weight")].split(AXIS, dim, held)
    for name, dim in dims.items():
        placement = placements[Slot(module, name)]
        placement.split(AXIS, dim, spans)
        if is_partial:
            placement.partial_over.add(AXIS)


def _has_copies(shares: SpansByRank) -> bool:
    return not all(span.is_primary for spans in shares for span in spans)


def _gather_outputs(column: LinearSplit, group: Group, patches: Patches) -> None:
    runs = _runs(column)

    @torch.compiler.disable
    def gather(_: nn.Module, __: Any, own: Tensor) -> Tensor:
        return JoinAlong.apply(group, own, own.ndim - 1, runs)

    # First, so that other hooks see all features.
    patches.keep(column.module.register_forward_hook(gather, prepend=True), "gathers the output features")


def _scatter_inputs(row: LinearSplit, group: Group, patches: Patches) -> None:
    runs = _runs(row)

    @torch.compiler.disable
    def scatter(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return TakePart.apply(group, args[0], args[0].ndim - 1, runs), *args[1:]

    patches.keep(row.module.register_forward_pre_hook(scatter), "keeps this rank's input features")


def _runs(linear: LinearSplit) -> list[range]:
    return [range(span.start, span.start + span.length) for (span,) in linear.shares or ()]
