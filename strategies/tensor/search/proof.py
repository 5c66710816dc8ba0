"""Turns regions into blocks, and proves each split by replaying the recording as every rank would run it.

A rank's row layer must get its slice of the recorded input, all else must be as it was, and the ranks' gradients must
add up to the unsplit ones. Where a module's own numbers, such as a head count, stand in the way, we change the fewest
that make the proof pass.
"""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from strategies.modules.patches import Patches
from strategies.parameters.placements import Slot, Span
from strategies.tensor.plan import Block, LinearSplit, SpansByRank, WeightSplit, shares_of
from strategies.tensor.search.recording import (
    TOLERANCE,
    Mismatch,
    Recording,
    leaves_behind,
    require_alike,
)
from strategies.tensor.search.regions import Region
from strategies.tensor.settings import ArgumentSetting, AttributeSetting, Setting, head_counts, head_fractions, scaled
from strategies.trials.harness import Failure, attempt, gradients_of
from strategies.trials.layer_calls import first_tensor

_MAX_TRIES = 64
# Attributes that seldom change with the number of heads, and so are tried last.
_UNLIKELY = re.compile(r"^head_|_head_(dim|size)|idx|window|kernel|chunk")

Change = tuple[Block, Setting | WeightSplit]


def prove(regions: list[Region]) -> list[Block] | None:
    """A block for each region, or None unless all of them pass."""
    recording = regions[0].recording
    try:
        _check_closed(regions)
        blocks = [_block_of(region) for region in regions]
    except Mismatch:
        return None
    options: dict[Any, list[Change]] = defaultdict(list)
    for region, block in zip(regions, blocks, strict=True):
        for key, change in _possible_changes(region, block):
            options[key].append((block, change))
    keys = sorted(options, key=lambda key: bool(_UNLIKELY.search(str(key[1]))))
    choices = (choice for count in range(4) for choice in itertools.combinations(keys, count))
    for choice in itertools.islice(choices, _MAX_TRIES):
        changes = [change for key in choice for change in options[key]]
        replay = functools.partial(_replay_ranks, recording, regions, blocks, [change for _, change in changes])
        if isinstance(attempt(replay), Failure):
            continue
        for block, change in changes:
            if isinstance(change, WeightSplit):
                block.cuts.append(change)
            else:
                block.settings.append(change)
        return blocks
    return None


def _check_closed(regions: list[Region]) -> None:
    """Only the regions' own row layers may depend on what is split, and all regions must split it alike."""
    recording = regions[0].recording
    own = {module for region in regions for module in (region.row, *region.inner)}
    readers = [recording.calls[module].given for module in recording.products if module not in own]
    read = leaves_behind([*readers, *recording.ends, *recording.selections])
    shares: dict[Tensor, Any] = {}
    for leaf, share in (item for region in regions for item in region.shares.items()):
        if leaf in read or shares.setdefault(leaf, share) != share:
            raise Mismatch
    # A layer may take another's keys, and those are then split as that one's columns.
    feeding = [(region, module) for region in regions for module in (*region.columns, *region.inner)]
    at_home = [module for region, module in feeding if recording.layer_of[module] is recording.layer_of[region.row]]
    if len(at_home) != len(set(at_home)) or set(at_home) != {module for _, module in feeding}:
        raise Mismatch


def _block_of(region: Region) -> Block:
    recording = region.recording
    layer = recording.layer_of[region.row]

    def linears(modules: list[nn.Module], style: str) -> list[LinearSplit]:
        own = (module for module in modules if recording.layer_of[module] is layer)
        return [LinearSplit(module, style, region.shares[recording.products[module]][1]) for module in own]

    siblings: dict[Any, list[LinearSplit]] = defaultdict(list)
    for column in linears(region.columns, "column"):
        call = recording.calls[column.module]
        siblings[first_tensor(call.args, call.kwargs)].append(column)
    if not siblings:
        raise Mismatch
    modules = {column.module for each in siblings.values() for column in each}
    # The innermost module that holds all the columns.
    owner = [each for each in layer.modules() if each not in modules and modules <= set(each.modules())][-1]
    if owner is not layer and not recording.unread.isdisjoint(owner.parameters()):  # it has a path that no trial took
        raise Mismatch
    row = LinearSplit(region.row, "row", shares_of(region.runs))
    block = Block(owner, row, list(siblings.values()), region.heads[-1].query.stop, linears(region.inner, "local"))
    for weight in region.weights:
        slot = recording.slots[weight]
        if recording.layer_of.get(slot.module, layer) is layer:
            cut = WeightSplit(slot, *region.shares[weight])
            block.cuts.append(cut)
            if slot.module in recording.norms and cut.shares:
                block.norms[slot.module] = _factors_in_mean(cut.shares, len(weight))
    if region.head_size > 1:
        block.settings += head_counts(owner, region.heads)
    return block


def _factors_in_mean(shares: SpansByRank, width: int) -> tuple[float, ...]:
    """What each rank multiplies its sum of squares by, so that the ranks' terms add up to the mean over all features.

    A feature that n ranks hold counts 1/n on each. A rank has one factor, so n must be alike for all its features.
    """
    indices = [_indices(spans) for spans in shares]
    holders = [torch.cat(indices).bincount()[own].unique() for own in indices]
    if any(len(each) > 1 for each in holders):
        raise Mismatch
    return tuple(1 / (width * int(each)) for each in holders)


def _possible_changes(region: Region, block: Block) -> Iterator[tuple[Any, Setting | WeightSplit]]:
    """Attributes, buffers and arguments that may depend on the heads. The same change in two layers has one key."""
    recording = region.recording
    owner = block.owner
    queries, keys = head_fractions(region.heads)
    by_width = {
        recording.products[linear.module].shape[-1]: [sum(span.length for span in spans) for spans in linear.shares]
        for linear in (*block.all_columns, *block.inner)
        if linear.shares
    }
    is_set = {each.name for each in block.settings if isinstance(each, AttributeSetting) and not each.is_in_config}
    for path, module in [("", owner)] if owner in recording.layers else owner.named_modules():
        if path and not any(cut.slot.module is module and cut.shares for cut in block.cuts):
            continue
        for name in sorted(recording.numbers[module] - (set() if path else is_set)):
            value = vars(module)[name]
            widths = [Fraction(each, value) for each in by_width.get(value, ())]
            ways = dict.fromkeys(filter(None, (scaled(value, each) for each in (queries, keys, widths))))
            yield from (((path, name, way), AttributeSetting(module, name, values)) for way, values in enumerate(ways))
    for name, buffer in owner.named_buffers(recurse=False):
        for dim, size in enumerate(buffer.shape[:2]):
            if runs := _runs_of_heads(region, size):
                yield ("buffer", name, dim), WeightSplit(Slot(owner, name), dim, shares_of(list(runs)))
    call = recording.calls.get(owner)
    if call is None:
        return
    for key, value in [*enumerate(call.args), *call.kwargs.items()]:
        is_bias = isinstance(value, Tensor) and value.ndim > 2 and not value.requires_grad
        if not is_bias:
            continue
        for dim, num_rows in itertools.product((0, 1), {1, len(call.given)}):
            size, remainder = divmod(value.shape[dim], num_rows)
            runs = None if remainder else _runs_of_heads(region, size)
            if runs:
                yield ("argument", key, dim, num_rows), ArgumentSetting(owner, key, dim, size, runs)  # type: ignore[arg-type]


def _runs_of_heads(region: Region, size: int) -> tuple[range, ...] | None:
    each, left = divmod(size, region.heads[-1].query.stop)
    return None if left else tuple(range(own.query.start * each, own.query.stop * each) for own in region.heads)


def _replay_ranks(
    recording: Recording, regions: list[Region], blocks: list[Block], changes: list[Setting | WeightSplit]
) -> None:
    """Raises `Mismatch` unless each rank's forward matches, and their gradients add up to the unsplit ones."""
    degree = len(regions[0].heads)
    leaves = list(dict.fromkeys(leaf for each in regions for leaf in each.leaves))
    totals = [torch.zeros_like(leaf) for leaf in leaves]
    for rank in range(degree):
        inputs = _replay(recording, blocks, changes, rank)
        readers = [module for region in regions for module in (region.row, *region.inner)]
        if not inputs.keys() >= set(readers):  # the changed numbers led the model down another path
            raise Mismatch
        roots = [inputs[module] for module in readers]
        probes = []
        for region in regions:
            run = region.runs[rank]
            probes.append(region.probes[0][..., run.start : run.stop])
            probes += [each / degree for each in region.probes[1:]]  # every rank computes an inner layer's input
        for total, term in zip(totals, gradients_of(roots, leaves, probes), strict=True):
            total += term
    roots = [root for region in regions for root in region.roots]
    probes = [probe for region in regions for probe in region.probes]
    wanted = gradients_of(roots, leaves, probes, retain_graph=True)
    floor = 1e-2 * max(float(each.norm()) for each in wanted)  # the gradient of a key's bias is only rounding noise
    for total, want in zip(totals, wanted, strict=True):
        if not (total - want).norm() <= TOLERANCE * max(float(want.norm()), floor):
            raise Mismatch


def _replay(
    recording: Recording, blocks: list[Block], changes: list[Setting | WeightSplit], rank: int
) -> dict[nn.Module, Tensor]:
    """The input of each product on this rank."""
    rows = {block.row.module: block.row.shares for block in blocks}
    others = {each.module: each.shares for block in blocks for each in (*block.all_columns, *block.inner)}
    inputs = {}

    def product(module: nn.Module, given: Tensor) -> Tensor:
        require_alike(given, _own(recording.calls[module].given, -1, rows.get(module), rank))
        inputs[module] = given.clone()
        return _own(recording.products[module], -1, others.get(module), rank)

    with contextlib.ExitStack() as undo, Patches() as patches:
        changes = [*(each for block in blocks for each in (*block.cuts, *block.settings)), *changes]
        for cut in {each.slot: each for each in changes if isinstance(each, WeightSplit)}.values():
            undo.callback(cut.slot.set, cut.slot.get())
            cut.slot.set(_own(cut.slot.get(), cut.dim, cut.shares, rank))
        for setting in (each for each in changes if not isinstance(each, WeightSplit)):
            setting.apply(rank, patches)
        recording.replay(product)
    return inputs


def _own(whole: Tensor, dim: int, shares: SpansByRank | None, rank: int) -> Tensor:
    return whole.clone() if shares is None else whole.index_select(dim, _indices(shares[rank]))


def _indices(spans: tuple[Span, ...]) -> Tensor:
    return torch.cat([torch.arange(span.start, span.start + span.length) for span in spans])
