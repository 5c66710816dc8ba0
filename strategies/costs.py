"""The cost model behind the planner, the stage balancer and the schedule simulator.

A `Device` turns `Work` into seconds, and a `Link` does so for collectives. The planner adds those up
into each chunk's `JobCosts`, which the simulator lays out in time.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # a schedule is drawn without importing torch
    from strategies.parameters.placements import Slot

Collective = Literal["all_gather", "reduce_scatter", "all_reduce"]


@dataclass(frozen=True)
class JobCosts:
    """The time that one chunk takes for one micro-batch. By default, one matrix product per weight each."""

    forward: float = 1.0
    backward_input: float = 1.0
    backward_weight: float = 1.0
    transfer: float = 0.0  # until its output or gradient reaches another rank, which keeps neither rank busy

    @property
    def backward(self) -> float:
        return self.backward_input + self.backward_weight


@dataclass(frozen=True)
class Work:
    flops: float = 0.0  # of matrix products
    num_bytes: float = 0.0  # read and written by all else
    num_operations: float = 0.0  # calls into PyTorch

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops, self.num_bytes + other.num_bytes, self.num_operations + other.num_operations
        )

    def __mul__(self, factor: float) -> "Work":
        return Work(self.flops * factor, self.num_bytes * factor, self.num_operations * factor)


@dataclass(frozen=True)
class Link:
    bytes_per_second: float  # that a rank sends, while it receives as much
    latency: float
    overlap: float = 1.0  # the share of a transfer's time in which the processor is free to compute

    def send_seconds(self, num_bytes: float) -> float:
        return self.latency + num_bytes / self.bytes_per_second

    def seconds(self, kind: Collective, num_bytes: float, size: int) -> float:
        """Round a ring of `size` ranks. `num_bytes` is the full tensor's."""
        return (2 if kind == "all_reduce" else 1) * (size - 1) * self.send_seconds(num_bytes / size)

    def exposed(self, seconds: float, beside: float) -> float:
        """What is left of a transfer's `seconds` when `beside` seconds of computing run with it."""
        return seconds - min(seconds * self.overlap, beside)


@dataclass(frozen=True)
class Device:
    """What one rank has."""

    name: str
    is_gpu: bool
    memory_bytes: float
    flops: float  # a second, in fp32
    half_flops: float  # in bf16 or fp16
    bytes_per_second: float
    operation_seconds: float
    inside: Link  # a node
    between: Link  # nodes
    ranks_per_node: int
    host_bytes_per_second: float = 25e9  # each way, about what PCIe 4 gives

    def seconds(self, work: Work, is_half: bool = False) -> float:
        busy = work.flops / (self.half_flops if is_half else self.flops) + work.num_bytes / self.bytes_per_second
        calls = work.num_operations * self.operation_seconds
        return max(busy, calls) if self.is_gpu else busy + calls  # a GPU's host runs ahead of it

    def link(self, stride: int, size: int) -> Link:
        """For a group of `size` ranks that are `stride` apart. Each member in a node lends its own way out."""
        if stride * size <= self.ranks_per_node:
            return self.inside
        rate = self.between.bytes_per_second * max(1, self.ranks_per_node // stride)
        return Link(min(rate, self.inside.bytes_per_second), self.between.latency, self.between.overlap)


def weights_cost(slots: "Iterable[Slot]") -> float:
    """Multiply-adds for one token in forward: one for each weight of a matrix. An embedding is only a look-up."""
    matrices = (slot for slot in slots if slot.get().ndim > 1 and "Embedding" not in type(slot.module).__name__)
    return float(sum(map(_num_weights, matrices)))


def _num_weights(slot: "Slot") -> int:
    """A quantized layer keeps its matrix as bytes."""
    sizes = [getattr(slot.module, name, None) for name in ("out_features", "in_features")]
    is_bytes = slot.get().dtype.itemsize == 1 or type(slot.get()).__name__ == "Params4bit"
    return sizes[0] * sizes[1] if is_bytes and sizes[0] and sizes[1] else slot.get().numel()
