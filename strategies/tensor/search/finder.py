"""Finds a tensor plan by trial, on a light copy of the model that runs one layer of each kind."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from strategies.layers.fused_modules import kind_of
from strategies.layers.linear import linear_shape
from strategies.mesh.layout import split_evenly
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal
from strategies.tensor.experts import has_stacked_experts, plan_experts
from strategies.tensor.linears import splittable_linears
from strategies.tensor.plan import LayerPlan, LinearSplit, TensorPlan, base_of, shares_of
from strategies.tensor.search.proof import prove
from strategies.tensor.search.recording import Recording
from strategies.tensor.search.regions import Region, find_regions
from strategies.tensor.search.token_split import plan_tokens
from strategies.tensor.styles import LONE_COLUMN, LONE_ROW

# Splitting adds transfers as wide as a product's sides, which a narrow or a small one doesn't repay.
_NARROWEST = 1 / 16  # one side over the other
_LEAST_SHARE = 1 / 10  # of a layer's linear weights, for a product outside any block


class Finder:
    """`light` is a light copy of the model's core, and `forward` runs it on a batch of `token_shape`."""

    def __init__(
        self, structure: ModelStructure, light: nn.Module, forward: Callable[[], Any], token_shape: tuple[int, ...]
    ) -> None:
        self.structure = structure
        self.token_shape = token_shape
        self._light_of = dict(zip(structure.core.modules(), light.modules(), strict=True))
        self._real = {twin: module for module, twin in self._light_of.items()}
        kinds: dict[Any, nn.Module] = {}
        # For each real layer, the light one that the trial runs in its place.
        self._first_of = {
            each: kinds.setdefault(kind_of(self._light_of[each]), self._light_of[each]) for each in structure.layers
        }
        self._shapes = {self._light_of[each]: linear_shape(base_of(each)) for each in splittable_linears(structure)}
        with _on_cpu_in_fp32():
            widths = {module: shape[0] for module, shape in self._shapes.items()}
            self.recording = Recording(ModelStructure.of(light), forward, widths)
            # A model that cannot repeat its own results would fail every proof.
            self.recording.replay(lambda module, _: self.recording.products[module].clone())
        if list(light.modules()) != list(self._real):
            raise Refusal("it replaces its own modules as it runs")

    def find(
        self, degree: int, styles: Mapping[nn.Module, str] | None, *, splits_tokens: bool, splits_experts: bool
    ) -> TensorPlan:
        """With `styles`, it splits only the linear layers that have one."""
        recording = self.recording
        chosen = None if styles is None else {self._light_of[module]: style for module, style in styles.items()}
        plans = {layer: LayerPlan() for layer in recording.layers}
        with _on_cpu_in_fp32():
            regions = [each for each in find_regions(recording, degree) if self._is_wanted(each, chosen)]
            for group in _groups(regions):
                for block in prove(group) or ():
                    plans[recording.layer_of[block.row.module]].blocks.insert(0, block)  # they are found last first
            for layer, plan in plans.items():
                self._add_lone_linears(layer, plan, degree, chosen)
                if splits_experts:
                    self._add_experts(layer, plan, degree)
                dim = self._token_dim(layer) if splits_tokens else None
                if dim is not None:
                    plan.tokens = plan_tokens(recording, layer, plan, degree, dim)
        return {
            layer: self._for_layer(layer, plans.get(self._first_of[layer], LayerPlan()))
            for layer in self.structure.layers
        }

    def _is_wanted(self, region: Region, chosen: Mapping[nn.Module, str] | None) -> bool:
        if chosen is None:
            return region.width >= _NARROWEST * self._shapes[region.row][0]
        cut = [each for each in (*region.columns, *region.inner) if region.shares[self.recording.products[each]][1]]
        return all(chosen.get(module, LONE_ROW) not in (LONE_COLUMN, LONE_ROW) for module in (region.row, *cut))

    def _add_lone_linears(
        self, layer: nn.Module, plan: LayerPlan, degree: int, chosen: Mapping[nn.Module, str] | None
    ) -> None:
        shapes = {module: self._shapes[module] for module in layer.modules() if module in self.recording.products}
        total = sum(out * inputs for out, inputs in shapes.values())
        taken = {each.module for each in plan.linears}
        for module, (out, inputs) in shapes.items():
            if module in taken:
                continue
            is_worth_it = out * inputs >= _LEAST_SHARE * total and min(out, inputs) >= _NARROWEST * max(out, inputs)
            style = (LONE_COLUMN if out > inputs else LONE_ROW) if is_worth_it else None
            if chosen is not None:
                style = chosen.get(module)
            if style == LONE_COLUMN and out >= degree:
                plan.lone_columns.append(LinearSplit(module, "column", shares_of(split_evenly(out, degree))))
            elif style == LONE_ROW and inputs >= degree:
                plan.lone_rows.append(LinearSplit(module, "row", shares_of(split_evenly(inputs, degree))))

    def _add_experts(self, layer: nn.Module, plan: LayerPlan, degree: int) -> None:
        for module in filter(has_stacked_experts, layer.modules()):
            if call := self.recording.calls.get(module):
                found = plan_experts(self._real[module], layer, module, (call.args, call.kwargs), degree)
                if found:
                    plan.experts.append(found)

    def _token_dim(self, layer: nn.Module) -> int | None:
        """The batch's dim in the hidden state. Some models keep several residual streams, in a dim before or after."""
        shape = self.recording.calls[layer].given.shape
        dims = (dim for dim in range(len(shape) - 2) if shape[dim : dim + 2] == self.token_shape)
        return 0 if len(shape) == 3 else next(dims, None)

    def _for_layer(self, layer: nn.Module, plan: LayerPlan) -> LayerPlan:
        """The plan of the first layer of its kind, with the real modules in place of that one's."""
        real = self._real | dict(zip(self._first_of[layer].modules(), layer.modules(), strict=True))
        # The memo makes deepcopy swap the modules, and copy none.
        own = copy.deepcopy(plan, {id(twin): module for twin, module in real.items()})
        if own.tokens:
            own.tokens.is_read = self._light_of[layer] in self.recording.read_layers
            own.tokens.tried_inputs |= self.recording.float_arguments
        return own


def _groups(regions: list[Region]) -> Iterator[list[Region]]:
    """Regions that must be proved together.

    They share a weight or a column, or lie at the same path in their layers, as T5's do, which hand on a position bias.
    """
    groups: list[tuple[set[Any], list[Region]]] = []
    for region in regions:
        layer = region.recording.layer_of[region.row]
        path = next(name for name, each in layer.named_modules() if each is region.row)
        keys: set[Any] = {*map(id, region.leaves), path}
        overlapping = [group for group in groups if group[0] & keys]
        groups = [group for group in groups if not group[0] & keys]
        members = [region]
        for other_keys, other_members in overlapping:
            keys |= other_keys
            members += other_members
        groups.append((keys, members))
    return (members for _, members in groups)


@contextlib.contextmanager
def _on_cpu_in_fp32() -> Iterator[None]:
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield
