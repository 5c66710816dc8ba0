"""`torch.cuda` and `torch.accelerator` for one H100. Its autocast and its random numbers are the CPU's."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import torch

from pretend_gpu import streams
from pretend_gpu.memory import usage

_PROPERTIES = SimpleNamespace(
    name="Pretend H100",
    total_memory=80 * 2**30,
    major=9,
    minor=0,
    multi_processor_count=132,
    clock_rate=1_980_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
_CONSTANT_ANSWERS = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "current_device_index": 0,
    "current_accelerator": streams.GPU,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_name": _PROPERTIES.name,
    "get_device_properties": _PROPERTIES,
    "device": contextlib.nullcontext(),
    # The CPU's generator stands in, and `torch.manual_seed` has seeded it already.
    **dict.fromkeys(["manual_seed", "manual_seed_all", "set_device", "set_device_index", "empty_cache", "init"]),
}


def install():
    functions = {name: _constant(answer) for name, answer in _CONSTANT_ANSWERS.items()}
    functions |= _stream_functions() | _memory_functions() | _random_functions()
    for module in (torch.cuda, torch.cuda.random, torch.accelerator):
        vars(module).update({name: function for name, function in functions.items() if hasattr(module, name)})
    torch.Event = streams.Event
    torch.Generator = _CpuGenerators("Generator", (), {})
    for owner, name in ((torch.autocast, "__init__"), (torch, "is_autocast_enabled"), (torch, "get_autocast_dtype")):
        setattr(owner, name, _with_cpu_for_cuda(getattr(owner, name)))
    _forget_that_there_was_no_gpu()


def _constant(answer):
    return lambda *_, **__: answer


def _stream_functions():
    names = ("Stream", "Event", "current_stream", "synchronize", "set_sync_debug_mode", "get_sync_debug_mode")
    return {name: getattr(streams, name) for name in names} | {"stream": streams.on_stream}


def _memory_functions():
    def reset_peak(device=None):
        usage.peak = usage.now

    def free_and_total(device=None):
        return _PROPERTIES.total_memory - usage.now, _PROPERTIES.total_memory

    return {
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: usage.now),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: usage.peak),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], free_and_total),
        "reset_peak_memory_stats": reset_peak,
    }


def _random_functions():
    return {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


class _CpuGenerators(type):
    """The class of a `torch.Generator` that makes the CPU's generator for any device."""

    real = torch.Generator

    def __call__(cls, device=None):
        return cls.real()

    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.real)


def _with_cpu_for_cuda(function):
    def swap(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    @functools.wraps(function)
    def swapped(*args, **kwargs):
        return function(*map(swap, args), **{name: swap(value) for name, value in kwargs.items()})

    return swapped


def _forget_that_there_was_no_gpu():
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for function in vars(sys.modules[name]).values() if name in sys.modules else ():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
