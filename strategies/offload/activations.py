"""What the layers save for backward waits in host memory.

As a layer ends, what it saved starts for the host, and leaves the device once the next layer has ended. In backward,
a layer's first read starts the return of the layer below. So the device holds two layers' worth at any depth. Under
checkpointing, a layer saves its input alone.

Memory travels by the storage, so views of one tensor are copied once, and come back with their strides.
"""

import contextlib
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.modules.stack import ModelStructure, with_hidden_input
from strategies.offload.link import HostLink, Transfer
from strategies.parameters.placements import named_slots


class _Memory:
    """One storage, as bytes. It lives as long as autograd keeps a tensor in it."""

    def __init__(self, storage: torch.UntypedStorage, link: HostLink) -> None:
        self.on_device: Tensor | None = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.on_host = link.room_on_host(self.on_device)


class _Saved:
    """What autograd keeps in place of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = compat.version_of(tensor)
        self.shipment: _Shipment | None = None

    @property
    def is_changed(self) -> bool:
        return self.tensor is not None and compat.version_of(self.tensor) != self.version

    def give_up(self, memory: _Memory) -> None:
        """One that was written to stays, so that `get` raises as autograd would."""
        if self.tensor is not None and not self.is_changed:
            tensor = self.tensor
            self.tensor = None
            self._memory = memory
            self._dtype = tensor.dtype
            self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get(self) -> Tensor:
        if self.is_changed:
            raise RuntimeError("A tensor that backward needs has been modified by an inplace operation.")
        if self.shipment is not None:
            self.shipment.arrive()
        if self.tensor is not None:
            return self.tensor
        held = self._memory.on_device
        assert held is not None
        return held.new_empty(0, dtype=self._dtype).set_(held.untyped_storage(), *self._view)  # type: ignore[call-overload]


class _Shipment:
    """What one call of one layer saved."""

    def __init__(self, link: HostLink, index: int, by_storage: dict[Any, list[_Saved]], below: "_Shipment | None"):
        self.link = link
        self.index = index
        self._below = below and weakref.ref(below)
        self._leaving = [(_Memory(storage, link), weakref.WeakSet(saved)) for storage, saved in by_storage.items()]
        self._memories = [weakref.ref(memory) for memory, _ in self._leaving]
        self._transfer: Transfer = link.to_host([(each.on_host, each.on_device) for each, _ in self._leaving])  # type: ignore[misc]
        self._is_recalled = False
        for saved in itertools.chain(*by_storage.values()):
            saved.shipment = self

    def stay(self) -> None:
        self._leaving = []
        self._is_recalled = True

    def leave(self) -> None:
        self._transfer.wait()
        while self._leaving:
            memory, savers = self._leaving.pop()
            memory.on_device = None
            for saved in savers:
                saved.give_up(memory)

    def recall(self) -> None:
        if not self._is_recalled:
            self._is_recalled = True
            pairs = []
            for memory in filter(None, (each() for each in self._memories)):
                memory.on_device = torch.empty_like(memory.on_host, device=self.link.device)
                pairs.append((memory.on_device, memory.on_host))
            self._transfer = self.link.to_device(pairs)

    def arrive(self) -> None:
        self.recall()
        if below := self._below and self._below():
            below.recall()
        self._transfer.wait()


class ActivationOffload:
    def __init__(self, structure: ModelStructure, device: torch.device) -> None:
        self.link = HostLink(device)
        self._base = structure.base
        self._layers = structure.layers
        in_layers = {slot for layer in self._layers for _, slot in named_slots(layer)}
        self._root_slots = [slot for _, slot in named_slots(structure.model) if slot not in in_layers]
        self._unsent: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._last: _Shipment | None = None  # on its way out

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around forward and backward. What is saved after the last layer is soon needed, and stays."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._settle)
            stack.enter_context(self._base.register_forward_pre_hook(lambda *_: self._unsent.clear()))
            for index, layer in enumerate(self._layers):
                hook = functools.partial(self._after_layer, index)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
            yield

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        # Bytes alone would lose a conjugate's or a negative's flag.
        is_plain = _has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())
        if is_plain and tensor.device.type == self.link.device.type:
            self._unsent.add(saved)
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.shipment is not None:
            self._settle(wanted=saved.shipment)
        return saved.get()

    def _settle(self, wanted: _Shipment | None = None) -> None:
        """The newest shipment leaves, unless backward has already come for it."""
        last = self._last
        self._last = None
        if last is not None and last is wanted:
            last.stay()
        elif last is not None:
            last.leave()

    def _after_layer(self, index: int, layer: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if compat.is_in_backward() or not self._unsent:
            return
        # Weights, masks and rotary tables stay on the device in any case.
        others = compat.tree_leaves(with_hidden_input(args, kwargs, None))  # type: ignore[arg-type]
        staying = _storages([*layer.parameters(), *layer.buffers(), *others, *(s.get() for s in self._root_slots)])
        by_storage = defaultdict(list)
        for saved in self._unsent:
            assert saved.tensor is not None
            storage = saved.tensor.untyped_storage()
            if storage.nbytes() and storage not in staying:  # sharding has emptied the weights that it gathered
                by_storage[storage].append(saved)
        self._unsent.clear()
        last = self._last
        self._settle()
        self._last = _Shipment(self.link, index, by_storage, last if last and last.index == index - 1 else None)


def _has_storage(tensor: Any) -> bool:
    return compat.is_plain_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _storages(tensors: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if _has_storage(tensor)}
