"""Runs cases, each within its deadline, and writes down how each ended as soon as it has."""

import contextlib
import fnmatch
import importlib.metadata
import importlib.util
import io
import json
import os
import platform
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ranks import run_ranks

_OUT_OF_TIME = "the report's time ran out; --resume goes on"
_PACKAGES = ["torch", "triton", "transformers", "accelerate", "peft", "trl", "liger_kernel", "bitsandbytes"]


@dataclass(frozen=True)
class Attempt:
    """What a case is given."""

    deadline: float
    earlier: dict[str, Any]  # the figures of the cases that have passed, by name

    def on_ranks(self, num_ranks: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """In new processes, so that a crash or a hang ends this case alone."""
        return run_ranks(num_ranks, _silently, function, *args, limit_s=round(self.deadline - time.monotonic()))


def _silently(function: Callable[..., Any], *args: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # trainers print their logs
        return function(*args)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Attempt], Any]  # returns its figures, or raises
    needs: Sequence[str] = ()  # packages
    limit_s: float = 150
    is_on_request: bool = False
    prepare: Callable[[Attempt], Any] | None = None  # work that would make it quicker, and may fail


def chosen(cases: list[Case], patterns: list[str] | None) -> list[Case]:
    if patterns is None:
        return [case for case in cases if not case.is_on_request]
    return [case for case in cases if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)]


def describe_machine() -> str:
    installed = filter(importlib.util.find_spec, _PACKAGES)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed)
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{gpus}, {len(os.sched_getaffinity(0))} CPU cores, Python {platform.python_version()}, {versions}"


class Journal:
    def __init__(self, file: Path, deadline: float, resumes: bool) -> None:
        self._file = file
        self._deadline = deadline
        self._lock = threading.Lock()
        self._results = json.loads(file.read_text())["cases"] if resumes and file.exists() else {}
        (machine,) = run_ranks(1, describe_machine)
        self.content = {"machine": machine, "cases": self._results}
        print(machine, flush=True)
        file.parent.mkdir(parents=True, exist_ok=True)

    @property
    def has_failures(self) -> bool:
        return any(result["status"] == "failed" for result in self._results.values())

    def prepare(self, case: Case) -> None:
        if case.prepare and case.name not in self._passed() and not self._why_skipped(case):
            with contextlib.suppress(AssertionError):  # the case itself will show what went wrong
                case.prepare(self._attempt(case))

    def run(self, case: Case) -> None:
        if case.name in self._passed():
            return
        started = time.monotonic()
        result = self._outcome(case)
        result["seconds"] = round(time.monotonic() - started, 1)
        with self._lock:
            self._results[case.name] = result
            self._file.write_text(json.dumps(self.content, indent=1) + "\n")
            last_line = result.get("reason", "").strip().rpartition("\n")[2]
            print(f"{result['status']:8}{result['seconds']:4.0f} s  {case.name}  {last_line[:200]}".strip(), flush=True)

    def _outcome(self, case: Case) -> dict[str, Any]:
        if reason := self._why_skipped(case):
            return {"status": "skipped", "reason": reason}
        try:
            return {"status": "passed", "figures": case.run(self._attempt(case))}
        except Exception:  # the other cases still run, and the file keeps the traceback
            if time.monotonic() >= self._deadline - 1:
                return {"status": "skipped", "reason": _OUT_OF_TIME}
            return {"status": "failed", "reason": traceback.format_exc()}

    def _why_skipped(self, case: Case) -> str | None:
        if missing := [name for name in case.needs if not importlib.util.find_spec(name)]:
            return f"needs {' and '.join(missing)}"
        return _OUT_OF_TIME if time.monotonic() >= self._deadline else None

    def _attempt(self, case: Case) -> Attempt:
        return Attempt(min(time.monotonic() + case.limit_s, self._deadline), self._passed())

    def _passed(self) -> dict[str, Any]:
        with self._lock:
            return {name: each["figures"] for name, each in self._results.items() if each["status"] == "passed"}
