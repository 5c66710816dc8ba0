"""Notices data that the user has split by rank. The trainer would split it again, and never read most of it."""

import pickle
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch.utils.data import Subset

from strategies.mesh.topology import Topology
from strategies.refusal import Refusal
from strategies.tensors.checksum import tensor_checksum
from trainer_ext.training.state import BatchInfo


def check_same_data(dataset: Any, first: BatchInfo, topology: Topology) -> None:
    """At the first batch of a pass. Collective."""
    if topology.world.size == 1:
        return
    own = _identify(dataset), first.first_rows
    if len(set(topology.cpu_world.all_gather_object(own))) > 1:
        raise Refusal(
            "The ranks have different data, so some rows would be repeated and others dropped. Give every rank all the "
            "data, as for one process: no split_dataset_by_node, shard or nodesplitter. If it is random, seed it alike "
            "on all ranks."
        )


def fingerprint(value: Any) -> int:
    """Of rows or a batch. It is the same in every process that has equal values."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        return tensor_checksum(value)
    if isinstance(value, Mapping):
        return sum(fingerprint((str(key), item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return zlib.crc32(repr([each if isinstance(each, int | str) else fingerprint(each) for each in value]).encode())
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(pickle.dumps(value))
    return zlib.crc32(value.tobytes()) if hasattr(value, "tobytes") and getattr(value, "dtype", "") != "O" else 0


def _identify(dataset: Any) -> tuple[Any, ...]:
    """What tells two parts of a dataset apart without running a user's code, which may be random or count its calls."""
    if isinstance(dataset, Subset):
        return len(dataset), fingerprint(list(map(int, dataset.indices[:64])))
    if isinstance(dataset, list | tuple):
        return len(dataset), fingerprint(dataset[:1])
    if type(dataset).__module__ == "datasets.arrow_dataset":
        return len(dataset), fingerprint(dataset.with_format("arrow")[:1].to_pylist())
    if (distributed := getattr(dataset, "_distributed", None)) is not None:  # after datasets' split_dataset_by_node
        return (repr(distributed),)
    return (len(dataset),) if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") else ()
