"""Where each storage pretends to be, and which streams have used its bytes. Races and early frees show here."""

import contextlib
import threading
import weakref

import torch
from torch import Tensor

from pretend_gpu import records
from pretend_gpu.streams import HOST, MAIN, current_stream


class _ThreadState(threading.local):
    is_in_kernel = False  # then tensors admit that they are on the CPU
    crossing = None  # inside a `to` between host and device: (whether to the device, whether non-blocking)


class _Usage:
    """In bytes, of each storage as it was made."""

    now = 0
    peak = 0


thread = _ThreadState()
usage = _Usage()
_freed_in_use = []  # (the block, its user, the user's tick, a description)


class Block:
    """The notes on one storage."""

    def __init__(self, num_bytes):
        self.num_bytes = num_bytes
        # None for what C++ made from no tensor, such as autograd's zeros. It takes the side of what it meets.
        self.is_on_gpu = False
        self.is_pinned = False
        self.stream = current_stream()
        self.recorded_streams = set()
        self.uses = {}  # (stream, first byte, end, whether it wrote): (the stream's tick, where)

    def put(self, is_on_gpu):
        usage.now += self.num_bytes * (bool(is_on_gpu) - bool(self.is_on_gpu))
        usage.peak = max(usage.peak, usage.now)
        self.is_on_gpu = is_on_gpu
        if is_on_gpu and _freed_in_use:
            _check_reuse(self.stream)

    def free(self):
        if not self.is_on_gpu:
            return  # the allocator of pinned memory waits for its copies
        usage.now -= self.num_bytes
        for (user, *_), (tick, where) in self.uses.items():
            is_guarded = user.is_nccl or user in self.recorded_streams
            if not is_guarded and not self.stream.is_after(user, tick):
                _freed_in_use.append((self, user, tick, f"at {records.place()}, while in use by {where}"))


def _check_reuse(stream):
    """The allocator hands a freed block to the next tensor that is made on the block's own stream."""
    for entry in [each for each in _freed_in_use if each[0].stream is stream]:
        _freed_in_use.remove(entry)
        _, user, tick, description = entry
        if not stream.is_after(user, tick):
            records.report("early free", description)


def block_of(tensor):
    """None for a tensor without memory of its own."""
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
        if tensor.is_meta or tensor.layout != torch.strided:
            return None
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return None
        storage = tensor.untyped_storage()
    if "block" not in vars(storage):
        storage.block = Block(storage.nbytes())
        weakref.finalize(storage, storage.block.free).atexit = False
    return storage.block


def is_on_gpu(tensor):
    if thread.is_in_kernel:
        return False
    block = block_of(tensor)
    return bool(block.is_on_gpu) if block else vars(tensor).get("_wraps_gpu_tensor", False)


def tensors_in(value):
    """Those with memory, at any depth of lists."""
    if isinstance(value, Tensor):
        return [value] if block_of(value) else []
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def touch(stream, read, written):
    """One piece of work. It races with earlier work on the same bytes that it is not after, if either one writes."""
    tick = stream.tick()
    for tensors, writes in ((read, False), (written, True)):
        for tensor in tensors:
            block = block_of(tensor)
            if block is None or not tensor.numel():
                continue
            start, end = _byte_range(tensor)
            for (other, other_start, other_end, wrote), (other_tick, where) in block.uses.items():
                conflicts = other is not stream and (writes or wrote) and other_start < end and start < other_end
                if conflicts and not stream.is_after(other, other_tick):
                    records.report("race", f"{records.place()} does not wait for {where}")
            if stream is not HOST:  # whose work is done as it returns
                # Finding the caller is slow, and nearly all work is of this kind.
                where = "the main stream" if stream is MAIN and block.is_on_gpu else records.place()
                block.uses[stream, start, end, writes] = tick, where


def _byte_range(tensor):
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


@contextlib.contextmanager
def thread_state(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


def in_kernel():
    """Around the CPU code that does a GPU kernel's work."""
    return thread_state("is_in_kernel", True)
