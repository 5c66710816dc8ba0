"""What travels with a micro-batch from chunk to chunk, beside its tensors: a record of what the modules have returned.

The record holds shapes in place of tensors, so it is small. It goes to every chunk, over the CPU group.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Origin(NamedTuple):
    """Names an activation by the module that made it. The name is the same in every call of a model."""

    model: int  # 0 is the trained one
    module: str
    invocation: int  # counts the module's runs within one call of the model
    number: int  # among the tensors in that run's effects


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Takes a tensor's place in the record."""

    origin: Origin
    shape: tuple[int, ...]
    dtype: torch.dtype
    readers: frozenset[int]  # the chunks that it is sent to


@dataclass(slots=True)
class Effects:
    """All that one run of a module hands to the code after it."""

    output: Any
    writes: dict[Any, dict[Any, Any]]  # for each list or mapping that it shares with others, the entries that it set
    kept: dict[Any, dict[Any, Any]]  # likewise for the places in which a user's hook or `forward` keeps values

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.output, self.writes, self.kept


@dataclass
class ModelCall:
    """One call of a model."""

    model: int
    fingerprint: Any  # of its arguments, by which later chunks see that they make the same call
    effects: dict[tuple[str, int], Effects] = field(default_factory=dict)  # by module and invocation
    rng_state: Any = None  # as it reached its first layer
    token_shape: tuple[int, ...] = ()  # of the last stack's input


@dataclass
class LossPattern:
    """How a loss function uses the model, as far as the steps so far have shown. It only grows."""

    num_calls: int = 1  # the most for one micro-batch
    num_generations: int = 0  # calls of `generate`, likewise
    is_chained: bool = False  # a call takes what an earlier one returned
    readers: dict[Origin, frozenset[int]] = field(default_factory=dict)  # the chunks that read each activation
    skips: frozenset[tuple[int, int]] = frozenset()  # skip connections: chunks that send to others than the next

    def add_reader(self, origin: Origin, chunk: int) -> None:
        self.readers[origin] = self.readers.get(origin, frozenset()) | {chunk}

    def __or__(self, other: "LossPattern") -> "LossPattern":
        readers = dict(self.readers)
        for origin, chunks in other.readers.items():
            readers[origin] = chunks | readers.get(origin, frozenset())
        return LossPattern(
            max(self.num_calls, other.num_calls),
            max(self.num_generations, other.num_generations),
            self.is_chained or other.is_chained,
            readers,
            self.skips | other.skips,
        )


@dataclass
class MicroBatchRecord:
    rng_state: Any = None  # as the first chunk began
    calls: list[ModelCall] = field(default_factory=list)
    discovered: LossPattern = field(default_factory=LossPattern)  # what this micro-batch showed of the loss
    needs_rerun: bool = False  # a chunk lacked something, so the micro-batch must run again
    is_abandoned: bool = False  # later chunks don't run it
    refusal: str | None = None
    notes: dict[Any, Any] = field(default_factory=dict)  # for whoever runs the chunks
