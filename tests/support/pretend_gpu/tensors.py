"""Lets Python code make tensors on "cuda", move them there and back, and ask where they are."""

import functools
import sys

import torch
from torch import Tensor

from pretend_gpu import records
from pretend_gpu.memory import block_of, is_on_gpu, thread, thread_state, touch
from pretend_gpu.streams import GPU, HOST, current_stream

_REAL = torch._C.TensorBase  # Tensor's base class, which keeps the methods that are replaced here
_FILLS = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_OTHER_FACTORIES = ("randperm", "arange", "linspace", "eye", "tensor", "as_tensor", "scalar_tensor", "empty_strided")
_FROM_PYTHON_DATA = ("tensor", "as_tensor", "new_tensor")


def install():
    torch.utils._device._device_constructors()  # cached now, so that `with torch.device(...)` knows the originals
    for name in (*_FILLS, *_OTHER_FACTORIES):
        setattr(torch, name, _factory(getattr(torch, name), follows_source=False))
    for name in _FILLS:
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), follows_source=True))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        setattr(Tensor, name, _factory(getattr(_REAL, name), follows_source=True))
    for name, answer in {"device": GPU, "is_cuda": True, "is_cpu": False}.items():
        setattr(Tensor, name, _Whereabouts(name, answer))
    for method in (to, cpu, cuda, type_as, pin_memory, is_pinned, get_device, record_stream, tolist, numpy):
        setattr(Tensor, method.__name__, method)
    torch.UntypedStorage.clone = _clone_storage
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)
    if compat := sys.modules.get("strategies.compat"):  # it took the original as it was imported
        compat.make_wrapper_subclass = _make_wrapper_subclass


def _names_gpu(device):
    """None where it names neither side, as "meta" does."""
    if device is None:
        return None
    return isinstance(device, int) or {"cuda": True, "cpu": False}.get(torch.device(device).type)


def _default_device():
    """Of the innermost `with torch.device(...)`, if any."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


class _Whereabouts:
    """A property that gives `answer` for a tensor on the pretend GPU."""

    def __init__(self, name, answer):
        self.__name__ = name  # by which `__torch_function__` knows a property
        self._real = getattr(_REAL, name)
        self._answer = answer

    def __get__(self, tensor, owner=None):
        if tensor is None:
            return self
        return self._answer if is_on_gpu(tensor) else self._real.__get__(tensor)


def _factory(make, follows_source):
    @functools.wraps(make)
    def factory(*args, **kwargs):
        if thread.is_in_kernel:
            return make(*args, **kwargs)
        if make.__name__ == "as_tensor" and isinstance(args[0], Tensor):
            return args[0].to(*args[1:], **kwargs)
        device = kwargs.get("device")
        if device is None and not follows_source:
            device = _default_device()
        wants_gpu = _names_gpu(device)
        wants_pinned = kwargs.pop("pin_memory", False)
        if wants_gpu is not None:
            kwargs["device"] = "cpu"
        elif follows_source and device is None:
            wants_gpu = is_on_gpu(args[0])
        result = make(*args, **kwargs)
        if block := block_of(result):
            block.put(bool(wants_gpu))
            block.is_pinned = wants_pinned
            if not wants_gpu:
                block.uses.clear()  # no stream filled it, even if it was made like a tensor on the device
            elif make.__name__ in _FROM_PYTHON_DATA:
                current_stream().synchronize()  # a copy from pageable memory
            elif "empty" not in make.__name__:
                touch(current_stream(), [], [result])
        return result

    return factory


def _clone_storage(storage):
    """For `deepcopy`. A storage's own device stays the CPU, so its own `clone` would leave the GPU."""
    with torch.no_grad():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _make_wrapper_subclass(cls, *args, **kwargs):
    wants_gpu = _names_gpu(kwargs.get("device"))
    wrapper = _REAL._make_wrapper_subclass(cls, *args, **kwargs | ({"device": "cpu"} if wants_gpu else {}))
    vars(wrapper)["_wraps_gpu_tensor"] = bool(wants_gpu)
    return wrapper


def to(self, *args, copy=False, **kwargs):
    if thread.is_in_kernel:
        return _REAL.to(self, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (GPU, *args[1:])
    device, dtype, is_non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    wants_gpu = _names_gpu(device)
    if wants_gpu is None:
        return _REAL.to(self, *args, copy=copy, **kwargs)

    settings = {"dtype": dtype or self.dtype}
    if memory_format is not None:
        settings["memory_format"] = memory_format
    if self.is_meta:
        settings["device"] = "cpu"  # which raises, as it would on a GPU
    block = block_of(self)
    if block and block.is_on_gpu is None:
        block.put(wants_gpu)
    if block is None or block.is_on_gpu == wants_gpu:
        return _REAL.to(self, **settings, copy=copy)
    with thread_state("crossing", (wants_gpu, is_non_blocking)):
        result = _REAL.to(self, **settings, copy=True)
    block_of(result).is_pinned = is_non_blocking and not wants_gpu
    return result


def cpu(self):
    return self.to("cpu")


def cuda(self, device=None, non_blocking=False):
    return self.to(GPU, non_blocking=non_blocking)


def type_as(self, other):
    return self.to(other)


def pin_memory(self, device=None):
    if is_on_gpu(self):
        raise RuntimeError("only dense CPU tensors can be pinned")
    if self.is_pinned():
        return self
    pinned = self.clone()
    block_of(pinned).put(False)
    block_of(pinned).is_pinned = True
    return pinned


def is_pinned(self):
    block = block_of(self)
    return bool(block and block.is_pinned)


def get_device(self):
    return GPU.index if is_on_gpu(self) else -1


def record_stream(self, stream):
    block_of(self).recorded_streams.add(stream)


def tolist(self):
    _read_on_host(self)
    return _REAL.tolist(self)


def numpy(self, *, force=False):
    if is_on_gpu(self) and not force:
        records.report("mixed devices", f"numpy at {records.place()}")
    _read_on_host(self)
    return _REAL.numpy(self, force=force)


def _read_on_host(tensor):
    if is_on_gpu(tensor):
        current_stream().synchronize()
    if not thread.is_in_kernel:
        with torch._C.DisableTorchFunction():
            touch(HOST, [tensor], [])
