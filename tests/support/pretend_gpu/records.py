"""What the pretend GPU has seen so far, and in whose code."""

import collections
import re
import sys

_findings = set()
_waits = collections.Counter()
_BLAMED = re.compile(r".*/((?:strategies|trainer_ext|recipes|benchmarks|transformers|accelerate|fsdp)/.*)")


def findings():
    """Each fault once, as "kind: what and where". The kinds are mixed devices, race, early free, NCCL and fused."""
    return sorted(_findings)


def waits():
    """How often the host would have waited for the device, by "file:function"."""
    return _waits.copy()


def report(kind, what):
    _findings.add(f"{kind}: {what}")


def count_wait():
    frame, file = _blamed_frame()
    _waits[f"{file}:{frame.f_code.co_qualname}"] += 1


def place():
    frame, file = _blamed_frame()
    return f"{file}:{frame.f_lineno}"


def _blamed_frame():
    """The innermost caller that is neither torch's plumbing nor the tests' harness."""
    frame = sys._getframe()
    while True:
        path = frame.f_globals.get("__file__") or ""  # a pickled function's code has lost the name of its file
        if "/tests/" in path:
            if "/tests/support/" not in path:
                return frame, path.rpartition("/")[2]
        elif match := _BLAMED.match(path):
            return frame, match[1]
        if frame.f_back is None:
            return frame, path
        frame = frame.f_back
