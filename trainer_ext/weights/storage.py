"""Boxes of tensors in safetensors files, which each rank writes for itself, with a JSON index."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from strategies.mesh.collectives import Group
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecord, FileRecords, Progress, write_file
from trainer_ext.weights.index import Boxes, HeldBox, Index, box_at
from trainer_ext.weights.ranges import RangeReader, read_ranges
from trainer_ext.weights.remote import Location, RemotePath
from trainer_ext.weights.tensor_files import Box, box_reader, write_tensors
from trainer_ext.weights.values import read_json

SHARDS = "shards"
MAX_FILE_BYTES = 2**30  # a file for a URL is put together in host memory


def checksums_of(file: str) -> str:
    """Behind a URL, this file has the running checksums by which `RangeReader` checks that one."""
    return f"{SHARDS}/checksums-{file.rpartition('/')[2].removesuffix('.safetensors')}.json"


def save_boxes(
    folder: Location, kind: str, tensors: dict[str, Boxes], cpu_group: Group, only_file: str | None = None
) -> FileRecords:
    """Returns the files that this rank wrote. Collective, and a failure is raised on all ranks."""
    shares = [tensors] if only_file else _in_shares(tensors)
    shares += [{}] * (max(cpu_group.all_gather_object(len(shares))) - len(shares))
    stem = f"{SHARDS}/{kind}-{cpu_group.rank:05}"
    files = {
        only_file or f"{stem}{f'-{number}' if number else ''}.safetensors": share for number, share in enumerate(shares)
    }
    groups = [group for file, share in files.items() for group in Index.of_all_ranks(share, file, cpu_group).groups]
    records: FileRecords = {}
    with sharing_errors(cpu_group, saving=folder):
        for file, share in files.items():
            records |= _write_share(folder, file, share)
        if cpu_group.rank == 0:
            records[f"{SHARDS}/{kind}.json"] = write_index(folder / SHARDS / f"{kind}.json", Index(groups))
    return records


def _in_shares(tensors: dict[str, Boxes]) -> list[dict[str, Boxes]]:
    shares: list[dict[str, Boxes]] = [{}]
    num_bytes = 0
    for name, boxes in tensors.items():
        size = sum(part.nbytes for part in boxes.parts.values())
        if num_bytes and num_bytes + size > MAX_FILE_BYTES:
            shares.append({})
            num_bytes = 0
        shares[-1][name] = boxes
        num_bytes += size
    return shares


def _write_share(folder: Location, file: str, tensors: dict[str, Boxes]) -> FileRecords:
    parts = {
        _key(name, boxes.shape, at, part.shape): part
        for name, boxes in tensors.items()
        for at, part in boxes.parts.items()
    }
    if not parts:
        return {}
    # Every rank reads the scalars, such as Adam's step counts. Side by side, they take one request.
    parts = dict(sorted(parts.items(), key=lambda item: item[1].ndim > 0))
    progress: Progress | None = [] if isinstance(folder, RemotePath) else None
    records = {file: write_tensors(folder / file, parts, parts.__getitem__, progress)}
    if progress:
        records[checksums_of(file)] = write_file(folder / checksums_of(file), [json.dumps(progress).encode()])
    return records


def write_index(path: Location, index: Index) -> FileRecord:
    index.check()
    return write_file(path, [json.dumps(index.groups).encode()])


class StoredTensors:
    """The tensors of one kind in a checkpoint. Any rank may read any part, by itself."""

    def __init__(self, folder: Location, kind: str) -> None:
        stored = read_json(folder / SHARDS / f"{kind}.json")
        self.folder = folder
        self.index = Index(stored if isinstance(stored, list) else _groups_of_version_1(stored))
        self.meta_state_dict = self.index.meta_state_dict
        self._readers: dict[str, RangeReader] = {}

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
                    by_file[tile.holder].append((key, in_tile, part[in_part]))
        if isinstance(self.folder, RemotePath):
            return read_ranges(self.folder, functools.partial(self._reader, self.folder), by_file)
        for file, reads in by_file.items():
            with box_reader() as read:
                for key, in_tile, out in reads:
                    read(self.folder / file, key, in_tile, out)

    def read(self, name: str) -> Tensor:
        full = torch.empty_like(self.meta_state_dict[name], device="cpu")
        self.read_into({name: Boxes.full(full)})
        return full

    def _reader(self, folder: RemotePath, file: str) -> RangeReader:
        if file not in self._readers:
            try:
                progress = read_json(folder / checksums_of(file))
            except FileNotFoundError:  # it was saved to a folder and copied here, and has been checked in full
                progress = []
            self._readers[file] = RangeReader(folder / file, progress)
        return self._readers[file]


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
