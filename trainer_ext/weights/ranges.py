"""Reads boxes of safetensors files behind a URL. It fetches only the rows that they lie in, and checks those.

Checking whole files first would download a checkpoint twice. So the writer notes the file's running checksum at
many offsets, and any range between two of them can be checked by itself.
"""

import bisect
import itertools
import json
import math
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from trainer_ext.weights.errors import Damaged
from trainer_ext.weights.files import Progress
from trainer_ext.weights.remote import RemotePath
from trainer_ext.weights.tensor_files import DTYPES, Box

_REQUEST_BYTES = 64 * 2**20  # about an upload's parts, as S3's guide advises
_REQUESTS_AT_ONCE = 8

Read = tuple[str, Box, Tensor]  # a tensor's key, the box of it that is wanted, and where to put that


class _Rows(NamedTuple):
    """Whole rows of a stored tensor, from which `out` takes `columns`."""

    start: int
    end: int
    dtype: torch.dtype
    shape: list[int]
    columns: Box
    out: Tensor


class _Request(NamedTuple):
    reader: "RangeReader"
    start: int
    end: int
    rows: list[_Rows]


class RangeReader:
    def __init__(self, file: RemotePath, progress: Progress) -> None:
        """`progress` is empty for a file that has been checked in full."""
        self.file = file
        self._checksums = {0: 0} | dict(progress) if progress else {}
        self._offsets = list(self._checksums)
        if progress:
            self._data_start = progress[0][0]
        else:
            self._data_start = 8 + int.from_bytes(self.fetch(0, 8), "little")
        self._header = json.loads(self.fetch(0, self._data_start)[8:])

    def requests_for(self, reads: Iterable[Read]) -> list[_Request]:
        """Each runs between two known checksums. Neighbours share one."""
        requests: list[_Request] = []
        for rows in sorted((rows for read in reads for rows in self._rows_of(*read)), key=lambda rows: rows.start):
            start, end = rows.start, rows.end
            if self._offsets:
                start = self._offsets[bisect.bisect_right(self._offsets, start) - 1]
                end = self._offsets[bisect.bisect_left(self._offsets, end)]
            last = requests[-1] if requests else None
            if last and start <= last.end and end - last.start <= _REQUEST_BYTES:
                last.rows.append(rows)
                requests[-1] = last._replace(end=max(end, last.end))
            else:
                requests.append(_Request(self, start, end, [rows]))
        return requests

    def _rows_of(self, key: str, box: Box, out: Tensor) -> Iterator[_Rows]:
        entry = self._header[key]
        dtype = DTYPES[entry["dtype"]]
        if not box:  # a scalar
            box, out = (slice(0, 1),), out[None]
        row_shape = entry["shape"][1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        start = self._data_start + entry["data_offsets"][0] + box[0].start * row_bytes
        for part in out.split(max(_REQUEST_BYTES // row_bytes, 1)):
            end = start + len(part) * row_bytes
            yield _Rows(start, end, dtype, [len(part), *row_shape], box[1:], part)
            start = end

    def fetch(self, start: int, end: int) -> bytes:
        (data,) = self.file.read_ranges([(start, end)])
        is_changed = self._checksums and zlib.crc32(data, self._checksums[start]) != self._checksums[end]
        if is_changed or len(data) != end - start:
            raise Damaged(
                f"{self.file} has changed since it was saved. Restore that file, or use an earlier checkpoint."
            )
        return data


def read_ranges(folder: RemotePath, open_file: Callable[[str], RangeReader], reads: Mapping[str, list[Read]]) -> None:
    """`reads` are by file. After a change of layout they lie in many, so all files share the requests under way."""
    num_at_once = _REQUESTS_AT_ONCE if folder.takes_requests_at_once else 1
    # Threads fetch and check. The copies stay in this one, whose stream and autograd mode are the caller's.
    with ThreadPoolExecutor(num_at_once) as pool:
        readers = dict(zip(reads, pool.map(open_file, reads), strict=True))
        requests = [request for file, reader in readers.items() for request in reader.requests_for(reads[file])]
        fetches = (pool.submit(request.reader.fetch, request.start, request.end) for request in requests)
        under_way = deque(itertools.islice(fetches, num_at_once))
        for request in requests:
            _copy_out(request, under_way.popleft().result())
            under_way.extend(itertools.islice(fetches, 1))


def _copy_out(request: _Request, data: bytes) -> None:
    with warnings.catch_warnings(action="ignore"):  # that bytes are read-only
        fetched = torch.frombuffer(data, dtype=torch.uint8)
    for rows in request.rows:
        stored = fetched[rows.start - request.start : rows.end - request.start]
        if stored.storage_offset() % rows.dtype.itemsize:
            stored = stored.clone()  # a view must be aligned
        rows.out.copy_(stored.view(rows.dtype).view(rows.shape)[:, *rows.columns])
