"""A tensor's checksum, by which ranks find out whether they hold the same values without sending them."""

import zlib

import torch
from torch import Tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    """In row-major order, for any dtype. It copies only a tensor that is on a device or not contiguous."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def tensor_checksum(tensor: Tensor, start: int = 0) -> int:
    """Of its values alone. `start` chains it to an earlier checksum."""
    return zlib.crc32(raw_bytes(tensor), start)


def device_checksum(tensor: Tensor) -> Tensor:
    """The sum of its elements' bits, which wraps around. It is weaker, but needs no copy and no wait for the device."""
    bits = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    return bits.sum(dtype=bits.dtype).int()
