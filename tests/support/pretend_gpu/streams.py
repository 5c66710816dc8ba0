"""Streams and events, as vector clocks.

All work really runs at once, in the host's order. A stream's clock says how much of each stream's work a GPU would
be sure to have finished before that stream's next piece. Only waits advance it.
"""

import collections
import contextlib
import time
import warnings

import torch

from pretend_gpu import records

GPU = torch.device("cuda", 0)


class Stream:
    device = GPU

    def __init__(self, *_, is_nccl=False, **__):
        self.clock = collections.Counter()
        self.is_nccl = is_nccl
        _streams.append(self)

    def tick(self):
        """Queue one more piece of work. Whatever the host has waited for is done before it."""
        self.clock |= HOST.clock
        self.clock[self] += 1
        return self.clock[self]

    def is_after(self, other, tick):
        return max(self.clock[other], HOST.clock[other]) >= tick

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        message = "called a synchronizing CUDA operation"
        if _sync_debug_mode == 2:
            raise RuntimeError(message)
        if _sync_debug_mode == 1:
            warnings.warn(message, stacklevel=2)
        _host_waits_for(self.clock)

    def is_capturing(self):
        return False


class Event:
    def __init__(self, *_, **__):
        self.clock = collections.Counter()
        self.time = None

    def record(self, stream=None):
        self.clock = (stream or _current).clock.copy()
        self.time = time.perf_counter()

    def wait(self, stream=None):
        (stream or _current).wait_event(self)

    def query(self):
        """The device is as slow as can be: it has finished only what the host has waited for."""
        return not self.clock - HOST.clock

    def synchronize(self):
        _host_waits_for(self.clock)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


_streams = []
_sync_debug_mode = 0
HOST = Stream()
MAIN = _current = Stream()


def current_stream(_device=None):
    return _current


@contextlib.contextmanager
def on_stream(stream):
    global _current
    before = _current
    _current = stream or before
    try:
        yield
    finally:
        _current = before


def synchronize(_device=None):
    _host_waits_for(*(each.clock for each in _streams))


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def get_sync_debug_mode():
    return _sync_debug_mode


def _host_waits_for(*clocks):
    records.count_wait()
    for clock in clocks:
        HOST.clock |= clock
