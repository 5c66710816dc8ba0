"""Where accelerate and `TrainingArguments` keep what they know of the processes and devices."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from accelerate.state import AcceleratorState, GradientState, PartialState

_LAUNCH_VARIABLE = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(ACCELERATE|PMI|OMPI|MV2|MPI)_\w+")


def forget_device(args: Any) -> None:
    """The next read of `args.device` chooses it again, and joins the process group."""
    del args._setup_devices  # a cached property


def use_one_gpu(args: Any) -> None:
    args._n_gpu = 1


def mark_as_prepared(model: Any) -> None:
    """So that `accelerator.prepare` leaves it alone from now on."""
    model._is_accelerate_prepared = True


def forget_preparation(model: Any) -> None:
    """For a copy of a model that an accelerator has prepared."""
    for name in ("_is_accelerate_prepared", "_original_forward"):
        vars(model).pop(name, None)


def forward_below_autocast(model: Any) -> Any:
    return getattr(model, "_original_forward", model.forward)


@contextlib.contextmanager
def as_only_process() -> Iterator[None]:
    """Inside, new arguments and accelerators see no launcher, and share no state with those that exist."""
    hidden = _pop_launch_variables()
    try:
        with contextlib.ExitStack() as stack:
            for cls in (PartialState, AcceleratorState, GradientState):
                # An instance takes this dict as its `__dict__` when it is built, so older ones keep the old dict.
                stack.enter_context(mock.patch.object(cls, "_shared_state", {}))
            yield
    finally:
        _pop_launch_variables()
        os.environ.update(hidden)


def _pop_launch_variables() -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(os.environ) if _LAUNCH_VARIABLE.fullmatch(name)}
