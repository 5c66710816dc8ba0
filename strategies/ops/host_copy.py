"""Reads a small tensor on the host without leaving the device idle."""

import torch
from torch import Tensor

from strategies import compat


class HostCopy:
    """Start it early. `get` then waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._source, self._known_version = tensor, compat.version_of(tensor)
        self._copy, self._event = tensor.to("cpu", non_blocking=tensor.is_cuda), None
        if tensor.is_cuda:
            self._event = torch.Event(tensor.device)
            self._event.record()

    def is_of(self, tensor: Tensor) -> bool:
        return tensor is self._source and compat.version_of(tensor) == self._known_version

    def get(self) -> Tensor:
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copy


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pageable memory, the host would wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
