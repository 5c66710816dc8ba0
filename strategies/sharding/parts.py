"""Groups a chunk's weights into the parts that data parallelism wraps, each of which holds FSDP2 units.

FSDP2 gathers and reduces a unit through flat buffers, so its weights must be of one kind. A layer's unit keeps the
kind that it has most of. Its other weights join the root weights, which get one part for each kind. A unit that
is gathered in autocast's dtype likewise gives up the weights that must keep theirs, such as its norms.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.parameters.placements import Placement, Slot, named_slots
from strategies.sharding.base import Part
from strategies.strategy import Autocast

Kind = Callable[[Placement], Hashable]  # None goes with any other


def trainable_dtype(placement: Placement) -> Hashable:
    """Frozen weights are only gathered, which FSDP2 does for any mix of dtypes."""
    return placement.tensor.dtype if placement.tensor.requires_grad else None


def divide(
    placements: list[Placement],
    structure: ModelStructure,
    kind_of: Kind | None,
    patches: Patches,
    autocast: Autocast | None = None,
) -> list[Part]:
    """The part with the layers is the last. Without `kind_of` it is the only one."""
    layers_of: dict[Slot, set[nn.Module]] = {}  # several, where layers share a module
    for owner in structure.layers:
        for _, slot in named_slots(owner):
            layers_of.setdefault(slot, set()).add(owner)
    home: dict[Placement, nn.Module | None] = {}  # its layer, or None for a root weight
    for placement in placements:
        layer, *others = {each for slot in placement.slots for each in layers_of.get(slot, [None])}
        home[placement] = None if others else layer  # a weight that layers share is a root weight
    dtypes = _gather_cast(home, autocast) if kind_of and autocast else {}
    groups = _group(home, structure, kind_of) if kind_of else [placements]
    parts = []
    for group in groups:
        has_layers = group is groups[-1]
        members: list[nn.Module | Slot] = []
        for placement in group:
            layer = home[placement]
            members += [layer] if has_layers and layer is not None else placement.slots
        members = list(dict.fromkeys(members))
        held = {slot for placement in group for slot in placement.slots}
        left_out = {slot for slot, layers in layers_of.items() if slot not in held and not layers.isdisjoint(members)}
        parts.append(Part(members, left_out, _stacks_of(members, structure), dtypes, patches))
    return parts


def _gather_cast(home: dict[Placement, nn.Module | None], autocast: Autocast) -> dict[nn.Module, torch.dtype]:
    """The layers to gather in 16 bits. Their weights that must keep their dtype become root weights in `home`.

    Root weights stay gathered. So no layer is cast if those would take more memory than casting one layer saves.
    """
    wide = [p for p, layer in home.items() if layer is not None and p.tensor.dtype != autocast.dtype]
    saved: Counter[Any] = Counter()
    staying = []
    for placement in wide:
        if placement.tensor.dtype == torch.float32 and all(s.module in autocast.modules for s in placement.slots):
            saved[home[placement]] += 2 * placement.tensor.numel()
        else:
            staying.append(placement)
    staying = [placement for placement in staying if home[placement] in saved]
    if sum(placement.tensor.nbytes for placement in staying) > max(saved.values(), default=0):
        return {}
    home.update(dict.fromkeys(staying))
    return dict.fromkeys(saved, autocast.dtype)


def _group(home: dict[Placement, nn.Module | None], structure: ModelStructure, kind_of: Kind) -> list[list[Placement]]:
    sizes: dict[nn.Module | None, Counter[Hashable]] = defaultdict(Counter)
    for placement, layer in home.items():
        if (kind := kind_of(placement)) is not None:
            sizes[layer][kind] += placement.shape.numel()
    main_kind = {layer: counts.most_common(1)[0][0] for layer, counts in sizes.items()}
    # In one unit, a sharded embedding and head would need collective buffers of twice the size.
    embedding, head = (
        {p for p in home if any(s.module is end for s in p.slots)} for end in structure.embedding_and_head
    )
    head = head if embedding and not embedding & head else set()
    main = []
    others = defaultdict(list)
    for placement, layer in home.items():
        kind = kind_of(placement)
        if kind is not None and kind != main_kind[layer]:
            home[placement] = layer = None
        if placement in head or (layer is None and kind not in (None, main_kind.get(None))):
            others[placement in head, kind].append(placement)
        else:
            main.append(placement)
    return [*others.values(), main]


def _stacks_of(
    members: list[nn.Module | Slot], structure: ModelStructure
) -> list[tuple[nn.Module | None, list[nn.Module]]]:
    stacks = [(stack, [layer for layer in stack.children() if layer in members]) for stack in structure.stacks]
    owners = [structure.owner_of(stack) for stack in structure.stacks]
    return [
        (owner if len(layers) == len(stack) and owners.count(owner) == 1 else None, layers)
        for owner, (stack, layers) in zip(owners, stacks, strict=True)
        if layers
    ]
