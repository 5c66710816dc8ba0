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
from trainer_ext.runtime.logs import logger
from trainer_ext.training.state import BatchInfo

_ADVICE = (
    "Give every rank all the data, as for one process: no split_dataset_by_node, shard or nodesplitter. If it is "
    "random, seed it alike on all ranks."
)


def check_same_data(dataset: Any, first: BatchInfo, topology: Topology) -> None:
    """At the first batch of a pass. Collective."""
    if topology.world.size == 1:
        return
    own = _identify(dataset), first.first_rows
    identities, first_rows = map(set, zip(*topology.cpu_world.all_gather_object(own), strict=True))
    if len(identities) > 1 or (len(first_rows) > 1 and topology.batch.size > 1):
        raise Refusal(f"The ranks have different data, so some rows would be repeated and others dropped. {_ADVICE}")
    # One replica's stream is collated by now, and its collator may have a generator of its own.
    if len(first_rows) > 1 and topology.rank == 0:
        logger.warning_once(  # type: ignore[attr-defined]
            "The ranks read different batches from the stream, and all will train on the first rank's. If the stream "
            f"is split by rank, the rest of it is lost. {_ADVICE}"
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
