"""Finds out whether an override of `training_step` only opens contexts around the upstream step.

A pipeline runs a step's forward once for each chunk, and its backward later. Contexts don't mind that. Anything else
may: a counter, a look at the loss or the gradients, a second pass. So the override is tried on a stand-in for the
trainer, in which all of these raise.
"""

import contextlib
from typing import Any, NoReturn

from transformers import Trainer

from strategies.trials.harness import calls_foreign_code, run_trial

_HARMLESS_ATTRIBUTES = ("args", "accelerator")
_HARMLESS_TYPES = (contextlib.AbstractContextManager, bool, int, float, str, type(None))


class _Touched(BaseException):
    """Not an `Exception`, so that a handler in the override lets it pass."""


class _Sealed:
    """Stands for the model, the batch or the loss. It may be passed on, and any other use raises."""

    def _touch(self, *_: Any) -> NoReturn:
        raise _Touched

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __ne__ = __repr__ = _touch


def only_opens_contexts(trainer: Trainer) -> bool:
    given = (_Sealed(), _Sealed(), _Sealed())
    loss = _Sealed()
    received: list[tuple[Any, ...]] = []

    class Upstream(Trainer):
        def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            received.append((model, inputs, num_items_in_batch))
            return loss

    class StandIn(type(trainer), Upstream):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            value = vars(trainer).get(name, contextlib.nullcontext())  # the planner asks before all are set
            return value if name in _HARMLESS_ATTRIBUTES or isinstance(value, _HARMLESS_TYPES) else _Sealed()

        def __setattr__(self, name: str, value: Any) -> None:
            raise _Touched

    @calls_foreign_code
    def run_step() -> Any:
        return object.__new__(StandIn).training_step(*given)

    try:
        returned = run_trial(run_step)
    except _Touched:
        return False
    return returned is loss and len(received) == 1 and all(a is b for a, b in zip(received[0], given, strict=True))
