"""Finds the code that has asked for something, through the libraries that only pass a call on."""

import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

_OURS = ("strategies", "trainer_ext")
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "numpy", *sys.stdlib_module_names} - {"__main__"}


def home_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def callers() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if home_of(frame) != __name__:
            yield frame
        frame = frame.f_back


def is_ours(frame: FrameType) -> bool:
    return home_of(frame).partition(".")[0] in _OURS


def is_library(frame: FrameType) -> bool:
    return home_of(frame).partition(".")[0] in _LIBRARIES


def users_line() -> str:
    """For a message: the innermost line that is neither ours nor a library's."""
    frame = next((each for each in callers() if not (is_ours(each) or is_library(each))), None)
    if frame is None:
        return "an unknown line"
    file = frame.f_code.co_filename
    source = linecache.getline(file, frame.f_lineno).strip()
    return f"{file}:{frame.f_lineno}" + (f" (`{source[:100]}`)" if source else "")
