"""Reads a small tensor on the host without leaving the device idle. Best of all, the host had it to begin with."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from strategies import compat

_known_values = WeakIdKeyDictionary()  # by tensor: its version, and what it held then


def note_values(tensor: Tensor, on_host: Tensor) -> None:
    """Until `tensor` is written to, `on_host` stands for it."""
    if not tensor.is_inference():  # which has no version
        _known_values[tensor] = compat.version_of(tensor), on_host


def known_values(tensor: Tensor) -> Tensor | None:
    version, on_host = _known_values.get(tensor, (None, None))
    return on_host if on_host is not None and version == compat.version_of(tensor) else None


def forget_values() -> None:
    """For when code may write through `.data`, which leaves no trace in a version."""
    _known_values.clear()


def read_on_host(tensor: Tensor) -> Tensor:
    """Waits for the device, unless the values are known."""
    on_host = known_values(tensor)
    return tensor.cpu() if on_host is None else on_host


class HostCopy:
    """Start it early. `get` then waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._source = tensor
        self._known_version = compat.version_of(tensor)
        on_host = known_values(tensor)
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda) if on_host is None else on_host
        self._event = None
        if on_host is None and tensor.is_cuda:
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
