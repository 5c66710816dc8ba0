"""Parameters that stay in their files until they are used. A split model reads only this rank's shards of them."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.parameters.placements import Placement, Placements, named_slots, placeholder
from strategies.tensors.checksum import raw_bytes
from strategies.tensors.stand_in import AUTOGRAD, arguments_read, reads_no_values
from trainer_ext.upstream import loading
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.state import TensorSource, held_boxes


class LazyParameter(nn.Parameter):
    """Takes no memory. Whatever needs its values first turns it, in place, into an ordinary parameter."""

    is_unread = True
    source: TensorSource
    key: str

    @classmethod
    def like(cls, tensor: Tensor, source: TensorSource, key: str) -> "LazyParameter":
        lazy = cls(placeholder(tensor.shape, tensor.dtype, torch.device("cpu")), tensor.requires_grad)
        vars(lazy).update({"source": source, "key": key, loading.IS_INITIALIZED: True})
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.called_name(func)
        if not reads_no_values(name, AUTOGRAD):
            for argument in arguments_read(name, args, kwargs or {}):
                if isinstance(argument, LazyParameter):
                    argument.load()
        with compat.without_subclass_dispatch():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyParameter":
        return memo.setdefault(id(self), LazyParameter.like(self, self.source, self.key))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    def load(self) -> None:
        with torch.inference_mode(False):
            values = read_full(self.source, self.key, self.dtype)
        del self.source, self.key
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values


def read_full(source: TensorSource, key: str, dtype: torch.dtype) -> Tensor:
    full = torch.empty(source.meta_state_dict[key].shape, dtype=dtype, device="cpu")
    source.read_into({key: Boxes.full(full)})
    return full


def identify_weights(model: nn.Module) -> str:
    """A hash that changes with any weight. One that is still in its files counts by their paths, sizes and dates."""
    digest = hashlib.sha256(str(getattr(getattr(model, "config", None), "quantization_config", None)).encode())
    for name, slot in named_slots(model):
        tensor = slot.get()
        digest.update(f"{name} {tensor.dtype}".encode())
        if isinstance(tensor, LazyParameter):
            digest.update(f"{tensor.key} {tensor.source.identity}".encode())  # type: ignore[attr-defined]
        else:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


class UnreadWeights:
    """Loads a model's lazy parameters while it is being split. Building one is collective.

    They are meta tensors while the model is cut, get memory once it is known what this rank keeps, and get
    their values last.
    """

    def __init__(self, placements: Placements) -> None:
        self.placements = placements
        topology = placements.topology
        self._origins: dict[Placement, tuple[TensorSource, str]] = {}
        # A weight that one rank has read may have been changed there, so all treat it as an ordinary one.
        are_read = topology.cpu_world.any([not isinstance(p.tensor, LazyParameter) for p in placements.parameters])
        for placement, is_read in zip(placements.parameters, are_read, strict=True):
            if not isinstance(lazy := placement.tensor, LazyParameter):
                continue
            if is_read or not topology.layout.splits_model:
                lazy.load()
            else:
                self._origins[placement] = lazy.source, lazy.key
                placement.replace(torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"))

    def allocate(self) -> None:
        """Host memory costs nothing until it is written, and sharding drops it unwritten."""
        topology = self.placements.topology
        device = "cpu" if topology.sharding.size > 1 or topology.layout.on_host else topology.device
        for placement in filter(self.placements.is_held, self._origins):
            placement.replace(torch.empty_like(placement.tensor, device=device))

    def read(self) -> None:
        """Collective."""
        with sharing_errors(self.placements.topology.cpu_world):
            for placement in filter(self.placements.is_held, self._origins):
                source, key = self._origins[placement]
                source.read_into({key: held_boxes(self.placements, placement, placement.tensor)})


@contextlib.contextmanager
def stand_in_weights(model: nn.Module) -> Iterator[None]:
    """For a trial forward. All lazy matrices are views of one block of noise, the size of the largest."""
    slots = defaultdict(list)
    for _, slot in named_slots(model):
        if isinstance(lazy := slot.get(), LazyParameter):
            slots[lazy].append(slot)
    noise: dict[torch.dtype, Tensor] = {}
    try:
        for lazy in sorted(slots, key=Tensor.numel, reverse=True):
            if lazy.ndim < 2:  # noise in place of a norm's scale would shrink all outputs to nothing
                values = read_full(lazy.source, lazy.key, lazy.dtype)
            else:
                if lazy.dtype not in noise:
                    generator = torch.Generator().manual_seed(0)
                    noise[lazy.dtype] = lazy.new_empty(lazy.numel()).uniform_(-0.03, 0.03, generator=generator)
                values = noise[lazy.dtype][: lazy.numel()].view(lazy.shape)
            stand_in = nn.Parameter(values, lazy.requires_grad)
            for slot in slots[lazy]:
                slot.set(stand_in)
        yield
    finally:
        for lazy, own in slots.items():
            for slot in own:
                slot.set(lazy)
