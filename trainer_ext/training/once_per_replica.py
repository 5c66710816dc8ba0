"""Runs code that may answer differently each time, such as a judge or a tool, on the first rank of each replica.

The replica's other ranks wait for its result. The code may call a split model, which needs them all. So the first rank
announces each such call, and the others make it too, with its arguments, its random numbers and its modules' switches.
"""

import functools
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from transformers import Cache

from strategies.compat import tree_leaves
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.pipeline.interception import intercept_calls
from strategies.refusal import Refusal
from strategies.tensors.lazy_rows import LazyRows
from trainer_ext.runtime.rng import RngState

Method = tuple[Any, str]  # an object, and the name of a method that all ranks must call
Switches = dict[tuple[int, str], Any]  # by a module's index and its attribute


class _Call(NamedTuple):
    method: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_grad: bool
    autocast_dtype: torch.dtype | None


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


class OncePerReplica:
    """`split_models` gives the models whose calls need all ranks, and `methods` names the other calls that do."""

    def __init__(
        self, topology: Topology, split_models: Callable[[], list[nn.Module]], methods: Sequence[Method]
    ) -> None:
        self.topology = topology
        self.split_models = split_models
        self.methods = [*methods, (torch.distributed, "broadcast_object_list")]  # accelerate's spans all ranks
        self._is_running = False

    def __call__(self, function: Callable[[], Any], may_call_models: bool = True) -> Any:
        """Every rank of the replica gets what `function` returns or raises on the first. Collective."""
        if self.topology.cpu_model.size == 1 or self._is_running:
            return function()
        run = _Run(self.topology, self.split_models(), self.methods) if may_call_models else _Run(self.topology)
        self._is_running = True
        try:
            return run.lead(function) if self.topology.cpu_model.rank == 0 else run.follow()
        finally:
            self._is_running = False


class _Run:
    def __init__(self, topology: Topology, models: Sequence[nn.Module] = (), methods: Sequence[Method] = ()) -> None:
        self.group = topology.cpu_model
        self.device = topology.device
        self.modules = [module for model in models for module in model.modules()]
        self.methods = [*methods, *(method for model in models for method in _entry_points(model))]
        self._switches: Switches = {}
        self._lock = threading.RLock()  # asynchronous rewards and tools run on another thread
        self._is_in_call = False
        self._have_all_failed = False

    def lead(self, function: Callable[[], Any]) -> Any:
        self._switches = _switches_of(self.modules)
        try:
            with self._announcing_calls():
                value = function()
            self._send(_Outcome(value))
        except Exception as error:
            if not self._have_all_failed:
                self._send(_Outcome(error=_portable(error)))
            raise
        return value

    def follow(self) -> Any:
        while isinstance(message := self._receive(), _Call):
            owner, name = self.methods[message.method]
            autocast = torch.autocast(self.device.type, message.autocast_dtype, message.autocast_dtype is not None)
            with torch.set_grad_enabled(message.has_grad), autocast:
                _made_whole(getattr(owner, name)(*message.args, **message.kwargs))
        if message.error is not None:
            raise message.error
        return message.value

    def _announcing_calls(self) -> Patches:
        patches = Patches()
        why = "the replica's other ranks make the call too"
        for index, (owner, name) in enumerate(self.methods):
            if name == "__call__":
                intercept_calls(patches, [owner], functools.partial(self._call_module, index), why)
            else:
                patches.set(owner, name, functools.partial(self._call, index, getattr(owner, name)), why)
        return patches

    def _call_module(self, index: int, _: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._call(index, call, *args, **kwargs)

    def _call(self, index: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._is_in_call or kwargs.get("group") is not None:  # a group of the caller's choice is its own affair
                return call(*args, **kwargs)
            if any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
                raise Refusal(
                    "A reward, tool or rollout function runs on one rank of each replica, and that rank has only its "
                    "part of a key-value cache. Call model.generate, or the model on whole rows."
                )
            kind = self.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            self._send(_Call(index, args, kwargs, torch.is_grad_enabled(), dtype))
            self._is_in_call = True
            try:
                return _made_whole(call(*args, **kwargs))
            except Exception:
                self._have_all_failed = True  # the others made the same call, and no longer listen
                raise
            finally:
                self._is_in_call = False

    def _send(self, message: _Call | _Outcome) -> None:
        switches = _switches_of(self.modules)
        changed = {key: value for key, value in switches.items() if self._switches.get(key) != value}
        buffer = io.BytesIO()
        _Pickler(buffer).dump((message, changed, RngState.capture(self.device)))
        self._switches = switches
        self.group.broadcast_object(buffer.getvalue(), 0)

    def _receive(self) -> _Call | _Outcome:
        message, changed, rng_state = pickle.loads(self.group.broadcast_object(None, 0))
        for (index, name), value in changed.items():
            vars(self.modules[index])[name] = value
        rng_state.restore(self.device)
        return message


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor arrives on the receiver's device. A plain pickle would name the sender's."""
        if isinstance(value, Tensor) and (not value.is_cpu or value.grad_fn is not None):
            return _to_device, (value.detach().cpu(), value.device.type)
        return super().reducer_override(value)


def _to_device(tensor: Tensor, kind: str) -> Tensor:
    return tensor.to(kind)


def _entry_points(model: nn.Module) -> Iterator[Method]:
    """The model, and its parts around the layers. A single layer's input is no whole value to hand over."""
    structure = ModelStructure.of(model)
    inner = {module for layer in structure.layers for module in layer.modules()}
    yield from ((module, "__call__") for module in model.modules() if module not in inner)
    yield from ((each, "generate") for each in dict.fromkeys([model, structure.core]) if hasattr(each, "generate"))


def _switches_of(modules: Sequence[nn.Module]) -> Switches:
    """Such as `training`, whether activations are checkpointed, and which adapters are on."""
    return {
        (index, name): value[:] if type(value) is list else value
        for index, module in enumerate(modules)
        for name, value in vars(module).items()
        if type(value) is bool or (type(value) is list and all(type(each) is str for each in value))
    }


def _made_whole(result: Any) -> Any:
    """The first rank alone will read it, and could not gather it then."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, LazyRows):
            leaf.whole()
    return result


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # any class may define its own pickling
        return RuntimeError(f"{type(error).__name__}: {error}")
