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
