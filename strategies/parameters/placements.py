"""The record of which part of each original tensor this rank holds, and who else holds it.

Along an axis, a tensor may be held by some ranks only (a pipeline), or split into spans of one dim (tensor and
expert parallelism). Sharding then keeps a block of what is left along dim 0. Gradient sync, clipping, checkpoints
and export all read the outcome as `Piece`s: boxes with explicit offsets into the original.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from strategies import compat
from strategies.mesh.topology import Topology
from strategies.parameters.aliases import View, find_aliases
from strategies.refusal import Refusal


class Slot(NamedTuple):
    """Where a module keeps a parameter or buffer. Sharding swaps the tensor; the slot stays."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        module: Any = self.module
        return (module._parameters if self.name in module._parameters else module._buffers)[self.name]

    def set(self, tensor: Tensor) -> None:
        module: Any = self.module
        (module._parameters if self.name in module._parameters else module._buffers)[self.name] = tensor


class Span(NamedTuple):
    """A run of indices of the original. Of the ranks that hold the same span, one is primary."""

    start: int
    length: int
    is_primary: bool = True


class Split(NamedTuple):
    dim: int
    spans: tuple[Span, ...]


class Piece(NamedTuple):
    """`local_tensor[local]` is `original[full]`. The primary pieces of all ranks tile the original."""

    local: tuple[slice, ...]
    full: tuple[slice, ...]
    is_primary: bool


@dataclass(eq=False)
class Placement:
    names: list[str]  # several where tied; the first is the one that `named_parameters` gives
    slots: list[Slot]
    shape: torch.Size  # of the original
    original: weakref.ref[Tensor]
    is_parameter: bool
    # Each by axis. Along an axis that is in none of the first three, every rank holds a copy.
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # on other ranks it is a meta tensor
    splits: dict[str, Split] = field(default_factory=dict)  # of different dims
    sharded_over: tuple[str, ...] = ()
    partial_over: set[str] = field(default_factory=set)  # ranks with the same elements each get a term of the gradient
    averaged_over: set[str] = field(default_factory=set)  # the gradient is the mean of theirs
    aliases: dict["Placement", View] = field(default_factory=dict, repr=False)  # all that share its memory, itself too
    # The experts' weights see the ranks in another arrangement than the model's. The axes above are then its axes.
    topology: Topology | None = field(default=None, repr=False)
    unit: nn.Module | None = field(default=None, repr=False)  # sharding gathers it for this module, not for its layer

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        module: Any = self.slots[0].module  # as `Slot.get`, without its call, since a step asks often for each weight
        tensor = (module._parameters if self.is_parameter else module._buffers).get(self.slots[0].name)
        # A callback may have moved it in the middle of a step, as pruning does.
        return tensor if tensor is not None else cast(Tensor, self.original())

    def replace(self, data: Tensor) -> None:
        """Put `data` under every name, as one tied tensor."""
        tensor = nn.Parameter(data, self.tensor.requires_grad) if self.is_parameter else data
        compat.set_gradient_hooks(tensor, compat.gradient_hooks(self.tensor))
        for slot in self.slots:
            slot.set(tensor)

    def split(self, axis: str, dim: int, spans: tuple[Span, ...]) -> None:
        if self.aliases:
            raise Refusal(
                f"{' and '.join(each.name for each in self.aliases)} share their memory, and a split would part them. "
                "Make them one Parameter, or use sharding in place of tensor parallelism."
            )
        if axis not in self.splits:  # a tied weight is asked for under each of its names
            self.splits[axis] = Split(dim, spans)
            full = self.tensor.detach()
            self.replace(torch.cat([full.narrow(dim, span.start, span.length) for span in spans], dim))


class Placements:
    """Every parameter and saved buffer of the model, in one order on all ranks."""

    def __init__(self, model: nn.Module, topology: Topology) -> None:
        self.topology = topology
        by_tensor: dict[int, Placement] = {}
        self._by_slot: dict[Slot, Placement] = {}
        self._primary_pieces: dict[Placement, list[Piece]] = {}
        for name, slot in named_slots(model):
            tensor = slot.get()
            if id(tensor) not in by_tensor:
                is_parameter = slot.name in slot.module._parameters
                by_tensor[id(tensor)] = Placement([], [], tensor.shape, weakref.ref(tensor), is_parameter)
            placement = self._by_slot[slot] = by_tensor[id(tensor)]
            placement.names.append(name)
            placement.slots.append(slot)
        self._all = list(by_tensor.values())
        self.parameters = [placement for placement in self._all if placement.is_parameter]
        # Aliases on another device don't count: moving the model separates them in one process too.
        for group in find_aliases(p.tensor for p in self.parameters if p.tensor.device.type == topology.device.type):
            aliases = {by_tensor[id(tensor)]: View.of(tensor) for tensor in group}
            for placement in aliases:
                placement.aliases = aliases

    def __iter__(self) -> Iterator[Placement]:
        return iter(self._all)

    def __getitem__(self, slot: Slot) -> Placement:
        return self._by_slot[slot]

    def within(self, module: nn.Module) -> list[Placement]:
        return list(dict.fromkeys(self._by_slot[slot] for _, slot in named_slots(module)))

    def topology_of(self, placement: Placement) -> Topology:
        return placement.topology or self.topology

    def is_held(self, placement: Placement) -> bool:
        holders = placement.holders
        return not holders or all(self.topology.axis[axis].rank in ranks for axis, ranks in holders.items())

    def cut_axes(self, placement: Placement) -> list[str]:
        """The axes along which ranks hold different parts of it."""
        groups = self.topology_of(placement).axis
        return [axis for axis in (*placement.splits, *placement.sharded_over) if groups[axis].size > 1]

    def pieces(self, placement: Placement) -> list[Piece]:
        """The boxes of the original that this rank holds between steps."""
        if not self.is_held(placement):
            return []
        layout = self.topology_of(placement).layout
        sharded_over = placement.sharded_over
        at = layout.coordinates(self.topology.rank)
        copied_over = at.keys() - {*placement.splits, *sharded_over}
        is_primary = all(at[axis] == placement.holders.get(axis, (0,))[0] for axis in copied_over)
        shard = layout.rank_at(sharded_over, **at), layout.size(sharded_over)
        pieces = cut_pieces(placement.shape, placement.splits.values(), *shard)
        return [piece._replace(is_primary=piece.is_primary and is_primary) for piece in pieces]

    def primary_pieces(self, placement: Placement) -> list[Piece]:
        """This rank's pieces that no other rank counts. The answer is kept, so ask only once the layout is applied."""
        if placement not in self._primary_pieces:
            self._primary_pieces[placement] = [piece for piece in self.pieces(placement) if piece.is_primary]
        return self._primary_pieces[placement]

    def first_holder(self, placement: Placement) -> int:
        """The lowest world rank that holds a part."""
        return self.topology.layout.rank_at(None, **{axis: ranks[0] for axis, ranks in placement.holders.items()})

    def localize(self, placement: Placement, full: Tensor) -> Tensor:
        """This rank's part of `full`, laid out as the parameter is."""
        result = torch.empty_like(placement.tensor, dtype=full.dtype)
        for piece in self.pieces(placement):
            local_part(result)[piece.local].copy_(full[piece.full])
        return result


def cut_pieces(shape: torch.Size, splits: Iterable[Split], shard: int, num_shards: int) -> list[Piece]:
    """The boxes left by keeping the spans of `splits`, and then block `shard` of dim 0 as FSDP2 cuts it."""
    spans_by_dim = dict(splits)
    sides = []  # for each dim, its runs as (local slice, slice of the original, is primary)
    for dim, size in enumerate(shape):
        spans = spans_by_dim.get(dim, (Span(0, size),))
        offsets = [0, *itertools.accumulate(span.length for span in spans)]
        block = -(-offsets[-1] // num_shards)  # rounded up, so the last shards may be short or empty
        low, high = (shard * block, (shard + 1) * block) if dim == 0 else (0, offsets[-1])
        side = []
        for span, offset in zip(spans, offsets, strict=False):
            first = max(offset, low)
            stop = min(offset + span.length, high)
            shift = span.start - offset
            if first < stop or dim:
                side.append((slice(first - low, stop - low), slice(first + shift, stop + shift), span.is_primary))
        sides.append(side)
    return [
        Piece(tuple(side[0] for side in box), tuple(side[1] for side in box), all(side[2] for side in box))
        for box in itertools.product(*sides)
    ]


def named_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """The slots behind `state_dict`, under their full names."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}" if prefix else name, Slot(module, name)


def local_part(tensor: Tensor) -> Tensor:
    """The plain tensor that this rank stores, outside autograd. Writing to it writes to `tensor`."""
    return (compat.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor for its shape alone. It takes no memory, and poisons whatever reads its values."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def is_plain_parameter(tensor: Tensor | None) -> bool:
    """Not quantized or wrapped. One that says `is_unread` becomes plain when its values are read."""
    return type(tensor) is nn.Parameter or getattr(tensor, "is_unread", False)
