"""Compares what each rank recorded with the run in one process."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trainer_ext.checking.recording import Parts, TrainingTrace

TOLERANCE = 1e-3  # of a tensor's norm; fp32 rounding gives about a thousandth of that
_NEGLIGIBLE = 1e-3  # of the step's largest gradient. Some, such as a key bias's, are nothing but rounding.
_WEIGHT_ROUNDING = 1e-6


class Difference(NamedTuple):
    step: int
    kind: str  # gradient, update or logged value
    name: str
    rank: int
    error: float


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the layout agrees with one process. `first_difference` names a tensor, or a logged value."""

    layout: str
    num_steps: int
    num_tensors: int
    largest_error: float
    differences: list[Difference]  # by step, and within one in the order of backward

    @property
    def agrees(self) -> bool:
        return not self.differences

    @property
    def first_difference(self) -> str | None:
        return self.differences[0].name if self.differences else None

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        if self.agrees:
            return (
                f"{self.layout}\n\nThe layout agrees with one process: the losses, and the gradients and updates of "
                f"{self.num_tensors} tensors, over {self.num_steps} steps. "
                f"The largest error is {self.largest_error:.0e}."
            )
        step, kind, name, rank, error = self.differences[0]
        count = len({each.name for each in self.differences if each[:2] == (step, kind)})
        size = f"off by {error:.2g} of its size" if math.isfinite(error) else "missing on one side, or not finite"
        others = f" In all, {count} {kind}s differ in that step." * (count > 1)
        return (
            f"{self.layout}\n\nThe layout DIFFERS from one process. The first difference is in step {step}, on rank "
            f"{rank}: the {kind} of {name} is {size}.{others}"
        )


def compare(ranks: Sequence[TrainingTrace], alone: TrainingTrace) -> Verdict:
    if not any(boxes for parts in alone.gradients for boxes in parts.values()):
        raise ValueError("The run in one process gave no gradient, so there is nothing to compare. Check the data.")
    errors = list(_errors(ranks, alone))
    differences = [each for each in errors if not each.error <= TOLERANCE]
    largest = max(each.error for each in errors)
    return Verdict(ranks[0].layout, len(alone.gradients), len(alone.start), largest, differences)


def _errors(ranks: Sequence[TrainingTrace], alone: TrainingTrace) -> Iterator[Difference]:
    """Every rank's copy is compared, so replicas that drift apart show too."""
    names = list(alone.backward_order | dict.fromkeys(alone.start))
    telling = set()
    for index, parts in enumerate(alone.gradients):
        wanted = _full_tensors(parts)
        floor = _NEGLIGIBLE * max((_norm(tensor) for tensor in wanted.values()), default=0)
        telling |= {name for name, tensor in wanted.items() if _norm(tensor) > floor}
        for name in names:
            for rank, each in enumerate(ranks):
                if name in each.start:
                    boxes = each.gradients[index][name] if index < len(each.gradients) else []
                    yield Difference(index + 1, "gradient", name, rank, _error(boxes, wanted.get(name), floor))
        for key in ("loss", "grad_norm"):
            for rank, each in enumerate(ranks if index < len(alone.logs) and key in alone.logs[index] else ()):
                got = float(each.logs[index].get(key, math.nan)) if index < len(each.logs) else math.nan
                want = float(alone.logs[index][key])
                yield Difference(index + 1, "logged value", key, rank, abs(got - want) / (abs(want) or 1))

    start = _full_tensors(alone.start)
    end = _full_tensors(alone.end)
    for name in filter(telling.__contains__, names):
        scale = _norm(end[name] - start[name]) + _norm(end[name]) * _WEIGHT_ROUNDING / TOLERANCE
        for rank, each in enumerate(ranks):
            if name in each.end:
                yield Difference(
                    len(alone.gradients), "update", name, rank, _distance(each.end[name], end[name]) / scale
                )


def _error(boxes: list[tuple[tuple[slice, ...], Tensor]], full: Tensor | None, floor: float) -> float:
    if full is None or not boxes:
        return 0.0 if full is None and not boxes else math.inf
    return _distance(boxes, full) / (max(_norm(full), floor) or 1)


def _distance(boxes: list[tuple[tuple[slice, ...], Tensor]], full: Tensor) -> float:
    return math.hypot(*(_norm(values - full[box]) for box, values in boxes))


def _full_tensors(parts: Parts) -> dict[str, Tensor]:
    return {name: boxes[0][1] for name, boxes in parts.items() if boxes}


def _norm(tensor: Tensor) -> float:
    return tensor.norm().item()
