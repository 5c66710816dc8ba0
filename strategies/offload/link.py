"""Copies between a device and pinned host memory, which run beside the device's work.

On a CPU the same copies are made, at once, so that one code path serves and is tested on both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]  # each a target and its source


class Transfer:
    """Holds its tensors until it is waited for, or the allocator could hand their memory on too early."""

    def __init__(self, pairs: Pairs, event: Any = None) -> None:
        self._pairs = pairs
        self._event = event

    def wait(self) -> None:
        """Makes the current stream wait for the copy. The host does not block."""
        if self._event is not None and self._pairs:
            self._event.wait()
        self._pairs = ()

    __del__ = wait


class HostLink:
    """A stream for each direction. A copy starts once the work that was queued before it is done."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        is_gpu = device.type == "cuda"
        self._to_host_stream = torch.cuda.Stream(device) if is_gpu else None
        self._to_device_stream = torch.cuda.Stream(device) if is_gpu else None

    def room_on_host(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=self._to_host_stream is not None)

    def to_host(self, pairs: Pairs) -> Transfer:
        return self._copy(pairs, self._to_host_stream)

    def to_device(self, pairs: Pairs) -> Transfer:
        return self._copy(pairs, self._to_device_stream)

    def synchronize(self) -> None:
        """After this, the host may read what was sent to it."""
        if self._to_host_stream is not None:
            self._to_host_stream.synchronize()

    @torch.no_grad()
    def _copy(self, pairs: Pairs, stream: Any) -> Transfer:
        if stream is None:
            for target, source in pairs:
                target.copy_(source)
            return Transfer(pairs)
        # The compute stream may still be writing a source, or using the memory that a target was given.
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return Transfer(pairs, stream.record_event())
