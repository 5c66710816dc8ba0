"""Activation offload: the tensors that layers save for backward are kept in host memory.

As a layer ends, the copy of what it saved begins. The device's memory is freed once the next layer has ended. In
backward, a layer's first read prefetches the layer below. So the device holds two layers' worth at any depth. Under
checkpointing, a layer saves its input alone.

Whole storages are copied, so views of one tensor are copied once, and come back with their strides.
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
from strategies.modules.layer_hooks import Party, after_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, with_hidden_input
from strategies.offload.link import HostLink, Transfer
from strategies.parameters.placements import named_slots


class _Storage:
    """One storage, as bytes. It lives as long as autograd keeps a tensor in it."""

    def __init__(self, storage: torch.UntypedStorage, link: HostLink) -> None:
        self.on_device: Tensor | None = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.on_host = link.room_on_host(self.on_device)


class _SavedTensor:
    """What autograd keeps in place of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = compat.version_of(tensor)
        self.layer: _LayerActivations | None = None

    @property
    def is_changed(self) -> bool:
        return self.tensor is not None and compat.version_of(self.tensor) != self.version

    def release(self, memory: _Storage) -> None:
        """Keeps only how to rebuild the view. A tensor that was written to stays, so that `get` raises."""
        if self.tensor is not None and not self.is_changed:
            tensor = self.tensor
            self.tensor = None
            self._memory = memory
            self._dtype = tensor.dtype
            self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get(self) -> Tensor:
        if self.is_changed:
            raise RuntimeError("A tensor that backward needs has been modified by an inplace operation.")
        if self.layer is not None:
            self.layer.wait_on_device()
        if self.tensor is not None:
            return self.tensor
        held = self._memory.on_device
        assert held is not None
        return held.new_empty(0, dtype=self._dtype).set_(held.untyped_storage(), *self._view)  # type: ignore[call-overload]


class _LayerActivations:
    """What one call of one layer saved."""

    def __init__(
        self, link: HostLink, index: int, by_storage: dict[Any, list[_SavedTensor]], below: "_LayerActivations | None"
    ):
        self.link = link
        self.index = index
        # References are weak, so that memory is freed as soon as autograd drops what it saved.
        self._below = below and weakref.ref(below)
        self._offloading = [(_Storage(storage, link), weakref.WeakSet(saved)) for storage, saved in by_storage.items()]
        self._memories = [weakref.ref(memory) for memory, _ in self._offloading]
        pairs: list[Any] = [(each.on_host, each.on_device) for each, _ in self._offloading]
        self._transfer: Transfer = link.to_host(pairs)
        self._is_prefetched = False
        for saved in itertools.chain(*by_storage.values()):
            saved.layer = self

    def cancel_offload(self) -> None:
        self._offloading = []
        self._is_prefetched = True

    def finish_offload(self) -> None:
        self._transfer.wait()  # the compute stream must not reuse this memory before the copy has read it
        while self._offloading:
            memory, savers = self._offloading.pop()
            memory.on_device = None
            for saved in savers:
                saved.release(memory)

    def prefetch(self) -> None:
        if not self._is_prefetched:
            self._is_prefetched = True
            pairs = []
            for memory in filter(None, (each() for each in self._memories)):
                memory.on_device = torch.empty_like(memory.on_host, device=self.link.device)
                pairs.append((memory.on_device, memory.on_host))
            self._transfer = self.link.to_device(pairs)

    def wait_on_device(self) -> None:
        self.prefetch()
        if below := self._below and self._below():
            below.prefetch()
        self._transfer.wait()


class ActivationOffload:
    def __init__(self, structure: ModelStructure, device: torch.device) -> None:
        self.link = HostLink(device)
        self._base = structure.base
        self._layers = structure.layers
        in_layers = {slot for layer in self._layers for _, slot in named_slots(layer)}
        self._root_slots = [slot for _, slot in named_slots(structure.model) if slot not in in_layers]
        self._unsent: weakref.WeakSet[_SavedTensor] = weakref.WeakSet()
        self._last: _LayerActivations | None = None  # still being copied to the host

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around forward and backward. What is saved after the last layer is soon needed, and stays."""
        why = "what a layer saved is offloaded as it ends"
        with Patches() as patches:
            patches.keep(self._base.register_forward_pre_hook(lambda *_: self._unsent.clear()), why)
            for index, layer in enumerate(self._layers):
                hook = functools.partial(self._after_layer, index)
                patches.keep(after_layer(layer, Party.OFFLOAD, hook, with_kwargs=True), why)
            try:
                with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                    yield
            finally:
                self._finish_last_offload()

    def _pack(self, tensor: Tensor) -> _SavedTensor:
        saved = _SavedTensor(tensor)
        # Bytes alone would lose a conjugate's or a negative's flag.
        is_plain = _has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())
        if is_plain and tensor.device.type == self.link.device.type:
            self._unsent.add(saved)
        return saved

    def _unpack(self, saved: _SavedTensor) -> Tensor:
        if saved.layer is not None:
            self._finish_last_offload(wanted=saved.layer)
        return saved.get()

    def _finish_last_offload(self, wanted: _LayerActivations | None = None) -> None:
        """Frees the newest layer's activations on the device, unless they are the ones that backward wants."""
        last = self._last
        self._last = None
        if last is not None and last is wanted:
            last.cancel_offload()
        elif last is not None:
            last.finish_offload()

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
        self._finish_last_offload()
        self._last = _LayerActivations(self.link, index, by_storage, last if last and last.index == index - 1 else None)


def _has_storage(tensor: Any) -> bool:
    return compat.is_plain_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _storages(tensors: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if _has_storage(tensor)}
