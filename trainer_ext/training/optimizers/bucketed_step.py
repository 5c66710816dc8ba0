"""Runs an optimizer's own step bucket by bucket, with only one bucket's parameters and state on the device.

Meanwhile the optimizer holds plain stand-ins for its parameters, of which only the bucket's have values and gradients.
The next bucket is copied from the host beside the update, and the last one back. The update itself runs on the device
with the optimizer's own kernels, so offloading changes no bit of it.
"""

import contextlib
import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor

from strategies import compat
from strategies.modules.patches import Patches
from strategies.offload.link import HostLink, Transfer
from strategies.parameters.placements import Placements, local_part
from trainer_ext.training.optimizers.whole_matrices import WholeMatrices

BUCKET_BYTES = 2**28  # of the weights that a rank updates in one bucket, unless one alone is larger


class _Bucket(NamedTuple):
    """On the device once `transfer` is done. Both are by parameter."""

    parts: dict[Tensor, list[Tensor]]  # this rank's parts of the weight and of its gradient
    states: dict[Tensor, dict[str, Any]]
    transfer: Transfer


class BucketedOptimizerStep:
    """Building one puts it in place of `optimizer.step`. Between steps the state lies under the real parameters."""

    def __init__(
        self, optimizer: optim.Optimizer, placements: Placements, owners: WholeMatrices | None, offloads_state: bool
    ) -> None:
        self.optimizer = optimizer
        self.placements = placements
        self.owners = owners
        self.offloads_state = offloads_state
        self.link = HostLink(placements.topology.device)
        self._placement_of = {placement.tensor: placement for placement in placements.parameters}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._own_step = inspect.unwrap(type(optimizer).step)  # without its hooks, which run once a step
        self.patches = Patches()
        why = "it is stepped in buckets"
        self.patches.set(optimizer, "step", compat.as_optimizer_step(optimizer, self.step), why)
        self.patches.set(optimizer, "_bucketed_step", self, why)
        if optimizer.state:
            saved = optimizer.state_dict()
            parameters = self._parameters()
            kept = {number: state for number, state in saved["state"].items() if self._keeps(parameters[number])}
            self.load_state_dict(saved | {"state": _map_tensors(kept, local_part)})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # The empty bucket at the end lets the loop prefetch without a special case.
        buckets = [*self._plan_buckets(), []]
        copy_to_host = Transfer(())
        with self._with_stand_ins() as states:
            following = self._fetch(buckets[0], states)
            for parameters in buckets[1:]:
                bucket = following
                following = self._fetch(parameters, states)
                bucket.transfer.wait()
                self._update(bucket)
                copy_to_host.wait()  # frees the bucket before this one, so that at most three are on the device
                copy_to_host = self._put_back(bucket, states)
            copy_to_host.wait()
        self.link.synchronize()  # the host reads these tensors next, and no stream orders that
        return loss

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A parameter at a time, since an optimizer moves what it loads to the device."""
        optimizer = self.optimizer
        parameters = self._parameters()
        with self._with_stand_ins() as states:
            states.clear()
            optimizer.load_state_dict(saved | {"state": {}})
            while saved["state"]:
                number, state = saved["state"].popitem()
                optimizer.load_state_dict(saved | {"state": {number: state}})
                loaded = {parameters[number]: optimizer.state.pop(self._stand_ins[parameters[number]])}
                self._put_back(_Bucket({}, loaded, Transfer(())), states).wait()
        self.link.synchronize()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _keeps(self, parameter: Tensor) -> bool:
        return self.owners is None or self.owners.keeps(self._placement_of.get(parameter))

    def _plan_buckets(self) -> Iterator[list[Tensor]]:
        """A bucket has work for every owner of whole matrices, and is alike on the ranks that share them."""
        by_owner: dict[int | None, list[list[Tensor]]] = defaultdict(list)
        filled: dict[int | None, int] = {}
        for parameter in (parameter for parameter in self._parameters() if parameter.grad is not None):
            placement = self._placement_of.get(parameter)
            owner = None
            size = local_part(parameter).nbytes
            if self.owners and placement and placement in self.owners:
                owner = self.owners.rank_of(placement)
                size = placement.shape.numel() * parameter.dtype.itemsize
            if filled.get(owner, BUCKET_BYTES + 1) + size > BUCKET_BYTES:
                by_owner[owner].append([])
                filled[owner] = 0
            by_owner[owner][-1].append(parameter)
            filled[owner] += size
        return (list(itertools.chain(*bucket)) for bucket in itertools.zip_longest(*by_owner.values(), fillvalue=()))

    @contextlib.contextmanager
    def _with_stand_ins(self) -> Iterator[dict[Tensor, Any]]:
        """Gives the state by real parameter. Each stand-in has its parameter's place, which some optimizers go by."""
        optimizer = self.optimizer
        states = optimizer.state
        lists = [group["params"] for group in optimizer.param_groups]
        for parameter in itertools.chain(*lists):
            if parameter not in self._stand_ins:
                self._stand_ins[parameter] = nn.Parameter(self._empty_for(parameter), parameter.requires_grad)
        _follow_overrides(optimizer, self._stand_ins)
        optimizer.state = defaultdict(dict)
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = [self._stand_ins[parameter] for parameter in parameters]
        try:
            yield states
        finally:
            optimizer.state = states
            for group, parameters in zip(optimizer.param_groups, lists, strict=True):
                group["params"] = parameters

    def _empty_for(self, parameter: Tensor) -> Tensor:
        return torch.empty(0, dtype=parameter.dtype, device=self._device_of(parameter))

    def _device_of(self, parameter: Tensor) -> torch.device:
        """One process may have a model across several devices, or optimize a tensor that lies elsewhere."""
        return self.link.device if self.placements.topology.layout.on_host else parameter.device

    def _fetch(self, parameters: list[Tensor], states: dict[Tensor, Any]) -> _Bucket:
        pairs = []

        def to_device(tensor: Tensor) -> Tensor:
            on_device = torch.empty_like(tensor, device=self.link.device)
            pairs.append((on_device, tensor))
            return on_device

        parts = {}
        for parameter in parameters:
            own = [local_part(parameter), local_part(parameter.grad)]  # type: ignore[arg-type]
            is_on_host = self.placements.topology.layout.on_host and parameter.is_cpu
            parts[parameter] = list(map(to_device, own)) if is_on_host else own
        own_states = {
            parameter: _map_tensors(states.get(parameter, {}), lambda t: to_device(t) if is_offloaded(t) else t)
            for parameter in filter(self._keeps, parameters)
        }
        return _Bucket(parts, own_states, self.link.to_device(pairs))

    def _update(self, bucket: _Bucket) -> None:
        optimizer = self.optimizer
        owners = self.owners
        placement_of = self._placement_of
        cut = {placement_of[p]: own for p, own in bucket.parts.items() if owners and placement_of[p] in owners}
        wholes = owners.gather(cut) if owners else {}
        tensors = {p: wholes.get(placement_of.get(p), bucket.parts[p]) for p in bucket.states}  # type: ignore[arg-type]
        try:
            for parameter, (weight, gradient) in tensors.items():
                stand_in = self._stand_ins[parameter]
                stand_in.data = weight
                stand_in.grad = gradient
                optimizer.state[stand_in] = bucket.states[parameter]
            self._own_step(optimizer)
            for parameter, (weight, _) in tensors.items():
                stand_in = self._stand_ins[parameter]
                bucket.states[parameter] = optimizer.state.pop(stand_in)
                if stand_in.data_ptr() != weight.data_ptr():  # the optimizer has set `.data`
                    weight.copy_(stand_in)
        finally:
            for parameter in tensors:
                self._stand_ins[parameter].grad = None
                self._stand_ins[parameter].data = self._empty_for(parameter)
        if owners:
            owners.scatter({placement: weight for placement, (weight, _) in wholes.items()}, cut)

    def _put_back(self, bucket: _Bucket, states: dict[Tensor, Any]) -> Transfer:
        link = self.link
        pairs = []

        def to_host(tensor: Tensor) -> Tensor:
            if not self.offloads_state or tensor.device.type != link.device.type:
                return tensor
            on_host = link.room_on_host(tensor)
            vars(on_host)["is_offloaded"] = True
            pairs.append((on_host, tensor))
            return on_host

        for parameter, (weight, _) in bucket.parts.items():
            if weight.data_ptr() != (own := local_part(parameter)).data_ptr():
                pairs.append((own, weight))
            torch.autograd.graph.increment_version(parameter)  # autograd saw only its stand-in change
        states.update({parameter: _map_tensors(state, to_host) for parameter, state in bucket.states.items() if state})
        return link.to_host(pairs)


def turns_of(optimizer: object) -> BucketedOptimizerStep | None:
    return getattr(getattr(optimizer, "optimizer", optimizer), "_bucketed_step", None)


def is_offloaded(tensor: Tensor) -> bool:
    """Whether we moved it to the host. An optimizer keeps a step count or paged memory there by itself."""
    return getattr(tensor, "is_offloaded", False)


def is_wrapper(value: object) -> bool:
    """A tensor subclass around other tensors, such as torchao's 8-bit state."""
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not isinstance(value, DTensor)


def _map_tensors(state: Any, function: Callable[[Tensor], Tensor]) -> Any:
    def one(tensor: Any) -> Tensor:
        if not is_wrapper(tensor):
            return function(tensor)
        names, settings = tensor.__tensor_flatten__()
        inner = {name: function(getattr(tensor, name)) for name in names}
        return type(tensor).__tensor_unflatten__(inner, settings, tensor.shape, tensor.stride())

    return compat.tree_map_only(Tensor, one, state)


def _follow_overrides(optimizer: Any, stand_ins: dict[Tensor, Tensor]) -> None:
    """bitsandbytes looks up a parameter's own settings, such as 32 bits for an embedding, by its id."""
    manager = getattr(optimizer, "mng", None)
    if manager is None or optimizer.initialized:
        return
    settings = {parameter: manager.pid2config.get(id(parameter)) for parameter in stand_ins}
    settings |= {module._parameters.get(name): own for module, name, own in manager.module_weight_config_triple}
    for parameter, stand_in in stand_ins.items():
        if own := settings[parameter]:
            manager.override_config(stand_in, key_value_dict=dict(own))
            weakref.finalize(stand_in, manager.pid2config.pop, id(stand_in), None)
    optimizer.initialized = True  # its own search would read a split embedding's weight, which gathers it
