"""What travels with a micro-batch: a record of what the modules have returned so far, and the tensors that are needed.

The record is small, and passes through every chunk on the CPU. It holds shapes in place of tensors.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Origin(NamedTuple):
    """Names a tensor alike in every call of a model."""

    model: int  # 0 is the trained one
    module: str
    invocation: int  # of the module, within the call
    number: int  # among the tensors that it left behind


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Takes a tensor's place in the record."""

    origin: Origin
    shape: tuple[int, ...]
    dtype: torch.dtype
    readers: frozenset[int]  # the chunks that get it


@dataclass(slots=True)
class Effects:
    """Of one call of a module."""

    output: Any
    writes: dict[Any, dict[Any, Any]]  # for each list or mapping that it shares with others, the entries that it set


@dataclass
class ModelCall:
    """One call of a model."""

    model: int
    arguments: Any  # their fingerprint
    effects: dict[tuple[str, int], Effects] = field(default_factory=dict)  # by module and turn
    rng_state: Any = None  # as it reached its first layer
    token_shape: tuple[int, ...] = ()  # of the last stack's input


@dataclass
class LossPattern:
    """What is known of a loss. A step that shows more is run again, and so it only grows."""

    num_calls: int = 1  # the most for one micro-batch
    num_generations: int = 0
    is_chained: bool = False  # a call takes what an earlier one returned
    readers: dict[Origin, frozenset[int]] = field(default_factory=dict)
    skips: frozenset[tuple[int, int]] = frozenset()  # pairs of chunks that send past those between them

    def add_reader(self, origin: Origin, chunk: int) -> None:
        self.readers[origin] = self.readers.get(origin, frozenset()) | {chunk}

    def __or__(self, other: "LossPattern") -> "LossPattern":
        none = frozenset[int]()
        return LossPattern(
            max(self.num_calls, other.num_calls),
            max(self.num_generations, other.num_generations),
            self.is_chained or other.is_chained,
            {
                key: self.readers.get(key, none) | other.readers.get(key, none)
                for key in {*self.readers, *other.readers}
            },
            self.skips | other.skips,
        )


@dataclass
class MicroBatchRecord:
    rng_state: Any = None  # as the first chunk began
    calls: list[ModelCall] = field(default_factory=list)
    discovered: LossPattern = field(default_factory=LossPattern)
    needs_rerun: bool = False  # a chunk lacked something, so the micro-batch must run again with `discovered`
    is_abandoned: bool = False  # later chunks don't run it
    refusal: str | None = None
    notes: dict[Any, Any] = field(default_factory=dict)  # for whoever runs the chunks
