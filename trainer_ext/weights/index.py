"""The index of a sharded state dict: which rank holds which box (an n-dimensional slice) of each tensor.

Listing every box of every tensor would grow with tensors times ranks. But a model has few ways to shard a tensor, so a
rank describes each of those cuts once. Ranks that hold the same tensors form a group, whose list is stored once.
"""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Piece, local_part
from trainer_ext.weights.tensor_files import DTYPE_NAMES, DTYPES, Box


@dataclass
class Boxes:
    """Parts of a tensor of `shape`, by their offsets in it."""

    shape: torch.Size
    parts: dict[torch.Size, Tensor]

    @classmethod
    def of(cls, tensor: Tensor, shape: torch.Size, pieces: Iterable[Piece]) -> Self:
        local = local_part(tensor)
        return cls(shape, {torch.Size(side.start for side in piece.full): local[piece.local] for piece in pieces})

    @classmethod
    def full(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, {torch.Size([0] * tensor.ndim): local_part(tensor)})

    def copy_on_cpu(self) -> "Boxes":
        return Boxes(self.shape, {at: part.to("cpu", copy=True) for at, part in self.parts.items()})

    def slices(self) -> Iterator[tuple[Box, Tensor]]:
        return ((box_at(at, part.shape), part) for at, part in self.parts.items())


class HeldBox(NamedTuple):
    holder: Any  # a file, or a rank
    offsets: Sequence[int]
    sizes: Sequence[int]


class Index:
    """`groups` is the stored form, which docs/reference/checkpoint-format.md describes."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.groups = groups
        self.meta_state_dict: dict[str, Tensor] = {}
        self._cuts: dict[str, tuple[tuple[int, int], ...]] = defaultdict(tuple)
        self._tilings: dict[tuple[tuple[int, int], ...], list[HeldBox]] = {}
        for number, group in enumerate(groups):
            for name, entry in group["tensors"].items():
                self._cuts[name] += ((number, entry["cut"]),)
                if name not in self.meta_state_dict:
                    dtype = DTYPES[entry["dtype"]]
                    self.meta_state_dict[name] = torch.empty(entry["shape"], dtype=dtype, device="meta")

    @classmethod
    def of_all_ranks(cls, tensors: Mapping[str, Boxes], holder: Any, cpu_group: Group) -> Self:
        """Collective."""
        cuts: dict[Any, int] = {}
        entries = {}
        for name, boxes in tensors.items():
            if boxes.parts:
                shape = tuple(boxes.shape)
                dtype = next(iter(boxes.parts.values())).dtype
                cut = shape, tuple((tuple(at), tuple(part.shape)) for at, part in boxes.parts.items())
                entries[name] = {"shape": shape, "dtype": DTYPE_NAMES[dtype], "cut": cuts.setdefault(cut, len(cuts))}
        everyones = cpu_group.all_gather_object((holder, [boxes for _, boxes in cuts]))
        return cls(
            [
                {"tensors": shared, "cuts": dict(everyones[rank] for rank in ranks)}
                for shared, ranks in gather_distinct(entries, cpu_group)
                if shared
            ]
        )

    def tiles(self, name: str) -> list[HeldBox]:
        """Tensors that are cut alike get the same list."""
        key = self._cuts[name]
        if key not in self._tilings:
            self._tilings[key] = [
                HeldBox(holder, *box)
                for number, cut in key
                for holder, cuts in self.groups[number]["cuts"].items()
                for box in cuts[cut]
            ]
        return self._tilings[key]

    def check(self) -> None:
        """Each element of each tensor must be held exactly once."""
        for name in {(self._cuts[name], like.shape): name for name, like in self.meta_state_dict.items()}.values():
            shape = self.meta_state_dict[name].shape
            if _corners(self.tiles(name)) != _corners([HeldBox(None, [0] * len(shape), shape)]):
                raise ValueError(f"The ranks' parts of {name} overlap or leave a gap")


def gather_distinct(value: Any, cpu_group: Group) -> list[tuple[Any, list[int]]]:
    """Each distinct value, with the ranks that gave it. An all-gather would pad all to the longest. Collective."""
    ranks = defaultdict(list)
    for rank, digest in enumerate(cpu_group.all_gather_object(hashlib.sha256(repr(value).encode()).digest())):
        ranks[digest].append(rank)
    return [(cpu_group.broadcast_object(value, alike[0]), alike) for alike in ranks.values()]


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def _corners(tiles: list[HeldBox]) -> Counter[tuple[int, ...]]:
    """Counts each box's corners with alternating signs. Where two boxes meet, their corners cancel.

    So boxes cover a tensor exactly once just if the corners that remain are the tensor's own.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for _, offsets, sizes in tiles:
        for is_far in itertools.product((0, 1), repeat=len(sizes)):
            corner = tuple(at + size * far for at, size, far in zip(offsets, sizes, is_far, strict=True))
            corners[corner] += (-1) ** sum(is_far)
    return corners
