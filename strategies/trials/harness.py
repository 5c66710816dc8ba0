"""Runs a trial. It tells "this model cannot", which is an answer, from "our code broke", which is raised."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from strategies.refusal import Refusal
from strategies.trials import randomness

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_OUR_PACKAGES = ("strategies", "trainer_ext")
_MODEL_LIBRARIES = ("transformers", "peft")
# What torch raises for arguments that don't fit. Our modes and tensor subclasses only pass the model's calls on.
_MISFITS = (RuntimeError, IndexError, ValueError, AssertionError)
_PASSING_ON = ("__torch_function__", "__torch_dispatch__")
_calling_foreign_code: set[CodeType] = set()


@dataclass(frozen=True)
class Failure:
    """Why the model did not pass, in words that fit after a colon. It is false, as `None` is."""

    reason: str

    def __bool__(self) -> bool:
        return False


def run_trial(trial: Callable[[], T], device: torch.device | None = None, has_gradients: bool = True) -> T | Failure:
    """With the same random numbers on every rank and in every run. The user's own draws stay as they were."""
    devices = {torch.device("cpu"), *([device] if device is not None and device.type != "meta" else [])}
    states = {each: randomness.get_state(each) for each in devices}
    try:
        for each in devices:
            randomness.set_state(each, randomness.seeded_state(each, 0))
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            return attempt(trial)
    finally:
        for each, state in states.items():
            randomness.set_state(each, state)


def attempt(step: Callable[[], T]) -> T | Failure:
    """One try within a trial. It fails by raising `Refusal`, or when the model's own code raises anything."""
    try:
        return step()
    except Refusal as refusal:
        return Failure(str(refusal))
    except Exception as error:
        if not is_foreign(error):
            raise
        return Failure(f"a trial raised {error!r}")


def calls_foreign_code(function: Function) -> Function:
    """Marks a few lines of ours that only call into a model or a kernel, so that their errors are not our bugs."""
    _calling_foreign_code.add(function.__code__)
    return function


@calls_foreign_code
def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], given: Sequence[Tensor] | None = None, **settings: bool
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`. Backward through the model is the model's code too, though no frame shows it."""
    return torch.autograd.grad(outputs, inputs, given, **settings)


def is_foreign(error: BaseException) -> bool:
    """Whether the error arose in the model's code, judged by what ran below our innermost frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not _only_passes_on(frame, error)]
    innermost = max((index for index, frame in enumerate(frames) if _package(frame) in _OUR_PACKAGES), default=0)
    if frames[innermost].f_code in _calling_foreign_code:
        return not isinstance(error, NameError)
    return any(map(_runs_the_model, frames[innermost + 1 :]))


def _only_passes_on(frame: FrameType, error: BaseException) -> bool:
    """Then the error belongs to whoever made the call, or asked for the attribute."""
    name = frame.f_code.co_name
    if name in _PASSING_ON:
        return isinstance(error, _MISFITS)
    return name == "__getattr__" and isinstance(error, AttributeError)


def _runs_the_model(frame: FrameType) -> bool:
    if _package(frame) in _MODEL_LIBRARIES:
        return True
    # Of torch's methods, only a call counts. A wrong name in `get_submodule` is the caller's fault.
    is_helper = _package(frame) == "torch" and frame.f_code.co_name not in ("_call_impl", "forward")
    return isinstance(frame.f_locals.get("self"), nn.Module) and not is_helper


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    """By the norm of the difference, over the norm of `want`."""
    got = got.detach().double()
    want = want.detach().double()
    return got.shape == want.shape and bool((got - want).norm() <= tolerance * want.norm())
