"""Which columns a rank owns, which it needs, and who has them. Pure arithmetic.

A map's columns are always split by `split_evenly`, so two maps of one width line up on every rank.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from strategies.mesh.layout import split_evenly


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class Frame(NamedTuple):
    """Run a kernel over some columns with `padding` on both sides, and drop `before` and `after` outputs."""

    padding: int
    before: int
    after: int


@dataclass(frozen=True)
class SlidingKernel:
    """A kernel that slides along the width. Column 0 is the map's first, so padding has negative columns."""

    size: int
    stride: int = 1
    dilation: int = 1
    left: int = 0
    right: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def output_width(self, width: int, ceil_mode: bool = False) -> int:
        travel = width + self.left + self.right - self.extent
        last = -(-travel // self.stride) if ceil_mode else travel // self.stride
        starts_in_right_padding = last * self.stride >= width + self.left
        return last if ceil_mode and starts_in_right_padding else last + 1

    def inputs(self, outputs: range) -> range:
        """From the first column that `outputs` read to the last."""
        return range(outputs.start * self.stride - self.left, outputs[-1] * self.stride - self.left + self.extent)

    def readers(self, columns: range) -> range:
        """The outputs whose extent meets `columns`."""
        first = (columns.start + self.left - self.extent) // self.stride + 1
        return range(first, (columns[-1] + self.left) // self.stride + 1)

    def margins(self, columns: range, outputs: range) -> tuple[int, int]:
        """How many more columns `outputs` read on each side of `columns`; negative where they read fewer."""
        needed = self.inputs(outputs)
        return columns.start - needed.start, needed.stop - columns.stop

    def frame(self, columns: range, outputs: range) -> Frame:
        """Kernels pad both sides alike. This is the least such padding that lands on `outputs`."""
        left, right = self.margins(columns, outputs)
        before = -((left - max(left, right, 0)) // self.stride)
        padding = left + before * self.stride
        return Frame(padding, before, (padding - right) // self.stride)


class Halo(NamedTuple):
    """Columns of `owner` that some `outputs` of `reader` depend on."""

    owner: int
    reader: int
    columns: range
    outputs: range


@functools.lru_cache(maxsize=1024)
def halos(kernel: SlidingKernel, width: int, num_ranks: int) -> tuple[Halo, ...]:
    """At most one for each pair of ranks. A kernel that is wider than a strip reaches past a neighbour."""
    found = []
    for reader, outputs in enumerate(split_evenly(kernel.output_width(width), num_ranks)):
        for owner, owned in enumerate(split_evenly(width, num_ranks)):
            columns = overlap(kernel.inputs(outputs), owned)
            if owner == reader or not columns:
                continue
            readers = overlap(kernel.readers(columns), outputs)
            if readers:
                found.append(Halo(owner, reader, columns, readers))
    return tuple(found)


class Run(NamedTuple):
    """Consecutive columns, counted from the start of their owner's strip. Constant padding has no owner."""

    owner: int | None
    start: int
    length: int


def source_column(column: int, width: int, mode: str) -> int | None:
    """Where `F.pad` takes a column from."""
    if 0 <= column < width:
        return column
    if mode == "circular":
        return column % width
    if mode == "reflect":
        return -column if column < 0 else 2 * (width - 1) - column
    return min(max(column, 0), width - 1) if mode == "replicate" else None


@functools.lru_cache(maxsize=1024)
def runs(wanted: range, width: int, num_ranks: int, mode: str) -> tuple[Run, ...]:
    """The pieces that make up the columns `wanted` of a padded map, from left to right."""
    places = [(rank, at) for rank, owned in enumerate(split_evenly(width, num_ranks)) for at in range(len(owned))]
    found: list[Run] = []
    for column in wanted:
        source = source_column(column, width, mode)
        owner, at = (None, column) if source is None else places[source]
        if found and found[-1].owner == owner and found[-1].start + found[-1].length == at:
            found[-1] = found[-1]._replace(length=found[-1].length + 1)
        else:
            found.append(Run(owner, at, 1))
    return tuple(found)
