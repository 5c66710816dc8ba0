"""`torch.distributed.checkpoint` on boxes with explicit offsets, stored as safetensors with a JSON index.

Torch checks that the ranks' boxes tile each tensor, and works out which stored boxes a rank needs. Its own
storage would pickle the index, and read a full stored box for any part of it.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from strategies.collectives import Group
from strategies.placements import Piece, local_part
from trainer_ext.weights.errors import save_failed
from trainer_ext.weights.tensor_files import DTYPE_NAMES, DTYPES, Box, TensorFile, box_reader
from trainer_ext.weights.values import read_json, write_json

SHARDS = "shards"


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
        return ((_box(at, part.shape), part) for at, part in self.parts.items())

    def chunks(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(at, part.shape) for at, part in self.parts.items()]


def save_boxes(folder: Path, kind: str, tensors: dict[str, Boxes], cpu_group: Group, file: str | None = None) -> None:
    """Each rank's `tensors` go to a file of its own. Collective, and a failure is raised on all ranks."""
    writer = _Writer(folder, kind, file or f"{SHARDS}/{kind}-{cpu_group.rank:05}.safetensors")
    planner = _SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        with _alone_on_purpose():
            dcp.save(
                tensors,
                storage_writer=writer,
                planner=planner,
                process_group=cpu_group.process_group,
                no_dist=cpu_group.size == 1,
            )
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise save_failed(folder, rank, f"{type(error).__name__}: {error}") from None


class StoredTensors(dcp.StorageReader):
    """The tensors of one kind in a checkpoint. Any rank may read any part, by itself."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.index = folder, read_json(folder / SHARDS / f"{kind}.json")
        self.meta_state_dict = {
            name: torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")
            for name, entry in self.index.items()
        }
        self._names: list[str] = []

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        self._names = list(tensors)
        try:
            with _alone_on_purpose():
                dcp.load(tensors, storage_reader=self, planner=_LoadPlanner(), no_dist=True)
        except dcp.CheckpointException as failure:
            raise next(iter(failure.failures.values()))[0] from None

    def read(self, name: str) -> Tensor:
        full = torch.empty_like(self.meta_state_dict[name], device="cpu")
        self.read_into({name: Boxes.full(full)})
        return full

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def describe(name: str) -> dcp.TensorStorageMetadata:
            like, boxes = self.meta_state_dict[name], self.index[name]["boxes"]
            chunks = [dcp.ChunkStorageMetadata(torch.Size(box["offsets"]), torch.Size(box["sizes"])) for box in boxes]
            return dcp.TensorStorageMetadata(TensorProperties(like.dtype), like.shape, chunks)

        return dcp.Metadata({name: describe(name) for name in self._names})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        with box_reader() as read:
            for item in plan.items:
                stored = self.index[item.storage_index.fqn]["boxes"][item.storage_index.index]
                box = _box(item.storage_offsets, item.lengths)
                read(self.folder / stored["file"], stored["key"], box, planner.resolve_tensor(item))
        return _finished(None)

    def _needs_nothing(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args else None

    reset = set_up_storage_reader = prepare_local_plan = prepare_global_plan = validate_checkpoint_id = _needs_nothing


class _Writer(dcp.StorageWriter):
    def __init__(self, folder: Path, kind: str, file: str) -> None:
        self.folder, self.kind, self.file = folder, kind, file

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        parts, results = {}, []
        for item in plan.items:
            assert item.tensor_data is not None
            chunk, name = item.tensor_data.chunk, item.index.fqn
            key = name if chunk.sizes == item.tensor_data.size else f"{name}@{','.join(map(str, chunk.offsets))}"
            parts[key] = planner.resolve_data(item)
            box = {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), "file": self.file, "key": key}
            results.append(WriteResult(item.index, parts[key].nbytes, box))
        if parts:
            file = TensorFile(self.folder / self.file, parts)
            for key, part in parts.items():
                file.write(key, part)
        return _finished(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        index: dict[str, Any] = {
            name: {"shape": list(stored.size), "dtype": DTYPE_NAMES[stored.properties.dtype], "boxes": []}
            for name, stored in metadata.state_dict_metadata.items()
        }
        for result in (result for of_rank in results for result in of_rank):
            index[result.index.fqn]["boxes"].append(result.storage_data)
        write_json(self.folder / SHARDS / f"{self.kind}.json", index)

    def _needs_nothing(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args else None

    reset = set_up_storage_writer = prepare_local_plan = prepare_global_plan = validate_checkpoint_id = _needs_nothing


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(boxes.parts[chunk.offsets].dtype), boxes.shape),
            )
            for name, boxes in self.state_dict.items()
            for chunk in boxes.chunks()
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].parts[index.offset]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self.state_dict, self._stored = state_dict, metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(
            [
                item
                for name, boxes in self.state_dict.items()
                for item in create_read_items_for_chunk_list(name, self._stored[name], boxes.chunks())
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].parts[index.offset]


def _box(offsets: torch.Size, sizes: torch.Size) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def _finished(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


@contextlib.contextmanager
def _alone_on_purpose() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
