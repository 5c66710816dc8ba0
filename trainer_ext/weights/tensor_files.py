"""Safetensors files, written a tensor at a time and read a box at a time.

The library's own writer needs all of a file's tensors in host memory at once.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from strategies.tensors.checksum import raw_bytes
from trainer_ext.weights.errors import Damaged
from trainer_ext.weights.files import FileRecord, Progress, write_file
from trainer_ext.weights.remote import Location

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAPPED_BYTES = 64 * 2**20

Box = tuple[slice, ...]


def in_file_order(meta_state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest elements first, which keeps each tensor aligned."""
    return dict(sorted(meta_state_dict.items(), key=lambda item: -item[1].element_size()))


def write_tensors(
    path: Location,
    meta_state_dict: Mapping[str, Tensor],
    get: Callable[[str], Tensor],
    progress: Progress | None = None,
) -> FileRecord:
    """Asks `get` for each tensor as its turn comes, `in_file_order`. `progress` is noted within tensors too."""
    likes = in_file_order(meta_state_dict)
    end = 0
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, like in likes.items():
        start = end
        end = end + like.nbytes
        entries[key] = {"dtype": DTYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    def block(key: str) -> bytes | memoryview:
        tensor = get(key)
        like = likes[key]
        if like.numel() and (like.dtype, like.shape) != (tensor.dtype, tensor.shape):
            raise ValueError(f"{key} is {tensor.dtype} {list(tensor.shape)}, and the file has room for {entries[key]}.")
        return raw_bytes(tensor) if like.numel() else b""

    blocks: Iterator[bytes | memoryview] = map(block, likes)
    if progress is not None:
        blocks = itertools.chain.from_iterable(map(_in_eighths, blocks))
    return write_file(path, itertools.chain([len(header).to_bytes(8, "little") + header], blocks), progress)


def _in_eighths(block: bytes | memoryview) -> Iterator[bytes | memoryview]:
    """Or finer, for a large tensor. A reader of a part then fetches little beside it."""
    size = min(max(len(block) // 8, 256), 2**20)
    return (block[start : start + size] for start in range(0, len(block), size))


def read_meta_state_dict(path: Path) -> dict[str, Tensor]:
    """A meta tensor for each one in the file."""
    try:
        opened = safe_open(path, "pt")
    except (FileNotFoundError, SafetensorError):
        raise Damaged(
            f"{path} is {'cut short or garbled' if path.exists() else 'missing'}. Restore that file."
        ) from None
    with opened as file:
        views = {key: file.get_slice(key) for key in file.offset_keys()}
        return {
            key: torch.empty(view.get_shape(), dtype=DTYPES[view.get_dtype()], device="meta")
            for key, view in views.items()
        }


@contextlib.contextmanager
def box_reader() -> Iterator[Callable[[Path, str, Box, Tensor], None]]:
    """Gives `read(path, key, box, out)`. Files are unmapped as it goes, so that their pages don't pile up."""
    files: dict[Path, Any] = {}
    num_bytes = 0

    def read(path: Path, key: str, box: Box, out: Tensor) -> None:
        nonlocal num_bytes
        if path not in files:
            files[path] = maps.enter_context(safe_open(path, "pt"))
        stored = files[path].get_slice(key)[...]
        out.copy_(stored[box])
        num_bytes += stored.nbytes
        if num_bytes > _MAPPED_BYTES:
            files.clear()
            maps.close()
            num_bytes = 0

    with contextlib.ExitStack() as maps:
        yield read
