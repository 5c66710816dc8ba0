"""Boxes of tensors in safetensors files, one file for each rank, with a JSON index."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecord, FileRecords, write_file
from trainer_ext.weights.index import Boxes, HeldBox, Index, box_at
from trainer_ext.weights.tensor_files import Box, box_reader, write_tensors
from trainer_ext.weights.values import read_json

SHARDS = "shards"


def save_boxes(
    folder: Path, kind: str, tensors: dict[str, Boxes], cpu_group: Group, file: str | None = None
) -> FileRecords:
    """Returns the files that this rank wrote. Collective, and a failure is raised on all ranks."""
    file = file or f"{SHARDS}/{kind}-{cpu_group.rank:05}.safetensors"
    records = {}
    index = Index.of_all_ranks(tensors, file, cpu_group)
    with sharing_errors(cpu_group, saving=folder):
        parts = {
            _key(name, boxes.shape, at, part.shape): part
            for name, boxes in tensors.items()
            for at, part in boxes.parts.items()
        }
        if parts:
            records[file] = write_tensors(folder / file, parts, parts.__getitem__)
        if cpu_group.rank == 0:
            records[f"{SHARDS}/{kind}.json"] = write_index(folder / SHARDS / f"{kind}.json", index)
    return records


def write_index(path: Path, index: Index) -> FileRecord:
    index.check()
    return write_file(path, [json.dumps(index.groups).encode()])


class StoredTensors:
    """The tensors of one kind in a checkpoint. Any rank may read any part, by itself."""

    def __init__(self, folder: Path, kind: str) -> None:
        stored = read_json(folder / SHARDS / f"{kind}.json")
        self.folder = folder
        self.index = Index(stored if isinstance(stored, list) else _groups_of_version_1(stored))
        self.meta_state_dict = self.index.meta_state_dict

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        overlaps: dict[Any, list[tuple[HeldBox, Box, Box]]] = {}
        by_file = defaultdict(list)
        for name, boxes in tensors.items():
            tiles = self.index.tiles(name)
            for at, part in boxes.parts.items():
                if (alike := (id(tiles), at, part.shape)) not in overlaps:
                    overlaps[alike] = _overlaps(tiles, at, part.shape)
                for tile, in_tile, in_part in overlaps[alike]:
                    key = _key(name, boxes.shape, tile.offsets, tile.sizes)
                    by_file[tile.holder].append((key, in_tile, part, in_part))
        for file, reads in by_file.items():
            with box_reader() as read:
                for key, in_tile, part, in_part in reads:
                    read(self.folder / file, key, in_tile, part[in_part])

    def read(self, name: str) -> Tensor:
        full = torch.empty_like(self.meta_state_dict[name], device="cpu")
        self.read_into({name: Boxes.full(full)})
        return full


def _key(name: str, shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]) -> str:
    return name if tuple(sizes) == tuple(shape) else f"{name}@{','.join(map(str, offsets))}"


def _overlaps(tiles: list[HeldBox], offsets: Sequence[int], sizes: Sequence[int]) -> list[tuple[HeldBox, Box, Box]]:
    """Each tile that meets this box, and where their common part lies in the tile and in the box."""
    wanted = box_at(offsets, sizes)
    found = []
    for tile in tiles:
        sides = zip(wanted, box_at(tile.offsets, tile.sizes), strict=True)
        common = [(max(one.start, other.start), min(one.stop, other.stop)) for one, other in sides]
        if all(low < high for low, high in common):
            in_tile, in_box = (
                tuple(slice(low - at, high - at) for (low, high), at in zip(common, origin, strict=True))
                for origin in (tile.offsets, offsets)
            )
            found.append((tile, in_tile, in_box))
    return found


def _groups_of_version_1(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """It lists every box of every tensor."""
    groups = []
    for name, entry in stored.items():
        cuts: dict[str, Any] = defaultdict(lambda: [[]])
        for box in entry["boxes"]:
            cuts[box["file"]][0].append((box["offsets"], box["sizes"]))
        groups.append({"tensors": {name: entry | {"cut": 0}}, "cuts": cuts})
    return groups
