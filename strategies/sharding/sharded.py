"""Sharding stages 1 to 3: three policies of FSDP2's one mechanism.

Between steps a rank holds one block of each weight, gradient and optimizer state. Weights are
all-gathered and gradients reduce-scattered within the sharding group, one layer at a time; the data
group then all-reduces the blocks, once a step.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from strategies import compat
from strategies.mesh.collectives import GlooGroup, Group
from strategies.mesh.topology import Topology
from strategies.modules.layer_hooks import Party, before_layer
from strategies.parameters.placements import Slot, named_slots
from strategies.registry import register
from strategies.sharding.base import SHARD_AXES, DataParallel, DeferredGradient, Part, Reduction, sharding_mesh
from strategies.sharding.order import LayerOrder


class _Collective:
    """Wraps one of our collectives in the interface of FSDP2's custom ones."""

    def __init__(self, start: Any) -> None:
        self.start = start

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.start(input_tensor, out=output_tensor).wait()


class Sharded(DataParallel):
    shards_parameters = True
    reduces_each_micro_batch: bool  # or else full gradients accumulate until the step's last
    gathers_for_each_use: bool  # or else full weights stay until the step ends

    def __init__(self, part: Part, topology: Topology, reduction: Reduction) -> None:
        super().__init__(part, topology, reduction)
        make_unit = functools.partial(compat.fully_shard, mesh=sharding_mesh(topology))
        uncast = MixedPrecisionPolicy(reduce_dtype=reduction.dtype)
        self._units: list[Any] = [*part.layers, part]
        self._slots: dict[nn.Module, list[Slot]] = {part: part.root_slots}
        outside_layers = {*part.root_slots, *part.left_out}
        all_slots = [*part.root_slots, *(slot for layer in part.layers for _, slot in named_slots(layer))]
        hooks = {slot: compat.gradient_hooks(slot.get()) for slot in all_slots}
        # The root weights stay on the device, since they are gathered for all of a micro-batch anyway.
        resting = CPUOffloadPolicy(topology.device.type == "cuda") if topology.layout.on_host else OffloadPolicy()
        make_layer = functools.partial(
            make_unit, reshard_after_forward=self.gathers_for_each_use, offload_policy=resting
        )
        for layer in part.layers:
            slots = [slot for _, slot in named_slots(layer) if isinstance(slot.get(), nn.Parameter)]
            self._slots[layer] = [slot for slot in slots if slot not in outside_layers]
            ignored: Any = {slot.get() for slot in slots if slot in outside_layers}
            policy = uncast
            if dtype := part.gather_dtypes.get(layer):  # gathered in 16 bits, and by default still reduced in fp32
                policy = MixedPrecisionPolicy(dtype, reduction.dtype or torch.float32, cast_forward_inputs=False)
            make_layer(layer, ignored_params=ignored, mp_policy=policy)
        make_unit(part, reshard_after_forward=False, mp_policy=uncast)
        self._shards = {slot: slot.get() for slots in self._slots.values() for slot in slots}
        for slot, shard in self._shards.items():  # FSDP2's new parameters lack the user's hooks
            compat.set_gradient_hooks(shard, hooks[slot])
        self._gathered: dict[nn.Module, tuple[list[Tensor], list[Tensor]]] = {}  # full parameters, and their shards
        self._unit_of: dict[int, nn.Module] = {}  # by the id of a trained full parameter
        self._full_tensors: dict[nn.Module, list[Tensor]] = defaultdict(list)  # by unit
        self._reached: dict[int, Tensor] = {}  # shards by id, since a tensor's hash is a Python call
        self._policy: tuple[bool, bool] | None = None  # the arguments that the units' flags were last set for
        self._reduces = self._has_unreduced = self._has_run = self._expects_user_code = False
        self._reduced: set[nn.Module] | None = None  # the units so far, in a backward that may reduce each only once
        self._configure_units(topology.along(SHARD_AXES))
        self._order = LayerOrder(part, self._watch_unsharded_parameters)

    def _configure_units(self, group: Group) -> None:
        layers = self.part.layers
        for index, unit in enumerate(self._units):
            # Gradients are summed and never averaged, since the loss is already divided by the global count.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            compat.before_fsdp_post_backward(unit, functools.partial(self._before_reduction, unit))
            if isinstance(group, GlooGroup):
                unit.set_custom_all_gather(_Collective(group.all_gather))
                unit.set_custom_reduce_scatter(_Collective(group.reduce_scatter))
            # FSDP2 would guess the order from the last forward, but several may be in flight.
            # `LayerOrder` sets the forward prefetch.
            if layers:
                unit.set_modules_to_backward_prefetch([self._units[index - 1]])
            # After FSDP2's own hook, which has gathered the parameters by then.
            hook = before_layer(unit, Party.FSDP2, self._watch_unsharded_parameters)
            self.part.patches.keep(hook, "gathered parameters get their gradient's dtype and hooks")

    def begin_step(self) -> None:
        self._reached = {}
        self.release()

    def expect_user_code(self) -> None:
        self._expects_user_code = True
        if self.topology.layout.pipeline == 1:  # its schedule decides what backward starts from
            self._order.side_doors.start_watching()

    def holds(self, weight: Tensor) -> bool:
        return id(weight) in self._unit_of

    def before_forward(self) -> None:
        self._order.reset()
        self.part(lambda: None)  # FSDP2's hooks gather the root weights
        self._has_run = True
        if self._expects_user_code:  # it may run a backward pass, and then call the model again
            self._set_flags(self.reduces_each_micro_batch, is_last=False)
            self._units[-1].set_reshard_after_backward(False, recurse=False)

    def skip_forward(self) -> None:
        self._order.skip_forward()

    def nested_call(self) -> contextlib.AbstractContextManager[None]:
        return self._order.nested_call(reshards=self.gathers_for_each_use)

    def before_backward(self, output: Tensor, *, is_complete: bool, is_last: bool) -> Tensor:
        self._set_policy(is_complete, is_last and is_complete)
        if self._reduces and not self.reduces_each_micro_batch:
            self._reduced = set()
        # As the root unit's output, it gets the hook with which FSDP2 begins a backward pass.
        return self._order.watch_backward(self.part(output.clone))

    def after_failed_backward(self) -> None:
        self._has_unreduced = True

    def run_deferred(self, gradients: Sequence[DeferredGradient], *, is_last: bool) -> None:
        self._set_policy(True, is_last)
        by_unit = defaultdict(list)
        for weight, accumulate in gradients:
            by_unit[self._unit_of[id(weight)]].append(accumulate)
        # A layer at a time, so that stages 2 and 3 never hold many full gradients.
        for unit in (*reversed(self.part.layers), self.part):
            for accumulate in by_unit.pop(unit, ()):
                accumulate()
            compat.run_fsdp_post_backward(unit)
        compat.end_fsdp_iteration(self.part)

    def finish_step(self) -> set[Tensor]:
        self._reduced = None
        if self._has_unreduced:
            self.run_deferred((), is_last=True)
        self.release()
        self.has_late_gradients = self._expects_user_code and bool(self._late_shards())
        self._order.side_doors.is_watching = self._expects_user_code = False
        return set(self._reached.values())

    def take_late_gradients(self) -> None:
        self._reached = {id(shard): shard for shard in self._late_shards()}
        self._has_unreduced = True

    def _late_shards(self) -> list[Tensor]:
        pairs = [pair for fulls, shards in self._gathered.values() for pair in zip(fulls, shards, strict=True)]
        return [shard for full, shard in pairs if full.grad is not None]

    def release(self) -> None:
        if self._has_run and not self._has_unreduced:
            self._reduces = self._has_run = False
            self._policy = None
            for unit in self._units:
                unit.set_requires_gradient_sync(False, recurse=False)
                compat.spare_ungathered_from_post_backward(unit)
            compat.end_fsdp_iteration(self.part)  # drops any prefetch, which the next update would make stale
        for unit in self._units:
            unit.reshard()

    def _set_policy(self, is_complete: bool, is_last: bool) -> None:
        self._has_unreduced = not is_last
        self._reduces = is_last or (is_complete and self.reduces_each_micro_batch)
        if self._policy != (self._reduces, is_last):
            self._set_flags(self._reduces, is_last)
        elif self._expects_user_code:
            self._units[-1].set_reshard_after_backward(self.gathers_for_each_use, recurse=False)

    def _set_flags(self, reduces: bool, is_last: bool) -> None:
        self._reduces = reduces
        if self._policy == (reduces, is_last):
            return
        self._policy = reduces, is_last
        # A second pass through a layer would gather it again, and not all replicas may make that pass.
        reshards = self.gathers_for_each_use or (is_last and not self._expects_user_code)
        for unit in self._units:
            unit.set_requires_gradient_sync(reduces, recurse=False)
            unit.set_requires_all_reduce(is_last, recurse=False)
            unit.set_reshard_after_backward(reshards, recurse=False)

    def _watch_unsharded_parameters(self, unit: nn.Module, _: Any = None) -> None:
        """FSDP2 makes each full parameter at its first gather, and keeps the object from then on."""
        if unit not in self._gathered:
            slots = self._slots[unit]
            self._gathered[unit] = [slot.get() for slot in slots], [self._shards[slot] for slot in slots]
        fulls, shards = self._gathered[unit]
        has_hooks = compat.any_has_gradient_hooks(fulls + shards)
        for full, shard in zip(fulls, shards, strict=True):
            if has_hooks:  # the user's are on the shard, which autograd never sees
                compat.set_gradient_hooks(full, (compat.gradient_hooks(shard)[0], compat.gradient_hooks(full)[1]))
            if full.requires_grad and id(full) not in self._unit_of:
                self._unit_of[id(full)] = unit
                self._full_tensors[unit].append(full)
                full.grad_dtype = self.reduction.dtype or shard.dtype  # type: ignore[attr-defined]
                full.register_post_accumulate_grad_hook(functools.partial(self._note_reached, shard))

    def _note_reached(self, shard: Tensor, _: Tensor) -> None:
        self._reached[id(shard)] = shard

    def _before_reduction(self, unit: Any) -> None:
        if self._reduced is not None and self._expects_user_code:
            if unit in self._reduced:  # the loss called the model again, and other replicas' may not have
                unit.set_requires_gradient_sync(False, recurse=False)
                return
            self._reduced.add(unit)
        # FSDP2 packs the gradients that exist, so replicas that used different parameters would sum unrelated ones.
        for full in self._full_tensors[unit] if self._reduces else ():
            if full.requires_grad and full.grad is None:
                full.grad = torch.zeros(full.shape, dtype=full.grad_dtype, device=full.device)  # type: ignore[attr-defined]


@register("sharding", "stage1")
class Stage1(Sharded):
    reduces_each_micro_batch = False
    gathers_for_each_use = False


@register("sharding", "stage2")
class Stage2(Sharded):
    reduces_each_micro_batch = True
    gathers_for_each_use = False


@register("sharding", "stage3")
class Stage3(Sharded):
    reduces_each_micro_batch = True
    gathers_for_each_use = True
