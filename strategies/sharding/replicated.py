"""Plain data parallelism: every replica holds all weights.

Gradients accumulate in flat buckets. In the step's last backward, each bucket is all-reduced in place
as soon as it is full, beside the rest of that backward. Nothing else is sent.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from strategies.mesh.collectives import Pending
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.registry import register
from strategies.sharding.base import DataParallel, DeferredGradient, Part, Reduction

MAX_IN_FLIGHT = 2  # a reduction on gloo holds a second copy of its bucket
ALIGNMENT_BYTES = 256  # cuBLAS has slower kernels for a dW whose address is less aligned


@dataclass(eq=False)
class _Bucket:
    dtype: torch.dtype
    offsets: dict[Tensor, int] = field(default_factory=dict)  # of each parameter's gradient
    num_elements: int = 0
    awaited: set[Tensor] = field(default_factory=set)  # parameters whose last gradient has not come yet

    def add(self, parameter: Tensor) -> None:
        alignment = ALIGNMENT_BYTES // self.dtype.itemsize
        offset = math.ceil(self.num_elements / alignment) * alignment
        self.offsets[parameter] = offset
        self.num_elements = offset + parameter.numel()

    def allocate(self) -> None:
        self.flat = torch.zeros(self.num_elements, dtype=self.dtype, device=next(iter(self.offsets)).device)
        self.awaited = set(self.offsets)
        for parameter, offset in self.offsets.items():
            strides = torch.empty_like(parameter, device="meta").stride()
            _set_gradient(parameter, self.flat.as_strided(parameter.shape, strides, offset))


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter.grad = None  # `grad_dtype` cannot change while there is a gradient of another
    parameter.grad_dtype = gradient.dtype  # type: ignore[attr-defined]
    parameter.grad = gradient


@register("sharding", "none")
class Replicated(DataParallel):
    def __init__(self, part: Part, topology: Topology, reduction: Reduction) -> None:
        super().__init__(part, topology, reduction)
        self._parameters = dict.fromkeys(part.parameters())
        self._unsent: deque[_Bucket] = deque()
        self._in_flight: deque[Pending] = deque()
        self._bucket_of: dict[Tensor, _Bucket] = {}
        self._step_hooks = Patches()
        self._reached: set[Tensor] = set()
        self._is_last = False
        self._sums: dict[Tensor, Tensor | None] = {}  # gradients that were sent during backward
        self._late: dict[Tensor, Tensor] = {}

    def begin_step(self) -> None:
        self._reached = set()
        self._is_last = False
        is_alone = self.topology.gradient.size == 1
        # Backward meets the parameters roughly last to first.
        for parameter in reversed([p for p in self._parameters if p.requires_grad]):
            dtype = self.reduction.dtype or parameter.dtype
            if is_alone and dtype == parameter.dtype:  # nothing to reduce, and no wider sum to keep
                continue
            bucket = self._unsent[-1] if self._unsent else None
            num_bytes = (bucket.num_elements + parameter.numel()) * dtype.itemsize if bucket else 0
            if bucket is None or bucket.dtype != dtype or num_bytes > self.reduction.bucket_bytes:
                self._unsent.append(bucket := _Bucket(dtype))
            bucket.add(parameter)
            hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
            self._step_hooks.keep(hook, "a full bucket is all-reduced at once")
        for bucket in self._unsent:
            self._bucket_of |= dict.fromkeys(bucket.offsets, bucket)
            bucket.allocate()

    def holds(self, weight: Tensor) -> bool:
        return weight in self._parameters

    def before_backward(self, output: Tensor, *, is_complete: bool, is_last: bool) -> Tensor:
        # A replica that waited for a bucket could hold up the all-to-all which another needs in order to fill it.
        self._is_last = is_last and is_complete and not self.topology.layout.experts_span_replicas
        return output

    def run_deferred(self, gradients: Sequence[DeferredGradient], *, is_last: bool) -> None:
        for _, accumulate in gradients:
            accumulate()

    def finish_step(self) -> set[Tensor]:
        while self._unsent:
            self._send_next()
        while self._in_flight:
            self._in_flight.popleft().wait()
        self._step_hooks.undo()
        self._late = {parameter: parameter.grad for parameter in self._sums if parameter.grad is not None}
        self.has_late_gradients = bool(self._late)
        while self._sums:
            parameter, total = self._sums.popitem()
            parameter.grad = total
        for parameter in self._parameters:
            if parameter.grad is None:
                continue
            if parameter not in self._bucket_of:
                self._reached.add(parameter)
            elif parameter.grad.dtype != parameter.dtype:
                _set_gradient(parameter, parameter.grad.to(parameter.dtype))
        self._bucket_of = {}
        return self._reached

    def take_late_gradients(self) -> None:
        while self._late:
            parameter, late = self._late.popitem()
            assert parameter.grad is not None
            parameter.grad.add_(late)
            self._reached.add(parameter)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._reached.add(parameter)
        if not self._is_last:
            return
        self._bucket_of[parameter].awaited.discard(parameter)
        # Replicas may fill their buckets in different orders, and must still send them in one.
        while self._unsent and not self._unsent[0].awaited:
            for each in self._unsent[0].offsets:  # a late gradient must not be written into a bucket that is on its way
                self._sums[each] = each.grad
                each.grad = None
            self._send_next()

    def _send_next(self) -> None:
        if len(self._in_flight) == MAX_IN_FLIGHT:
            self._in_flight.popleft().wait()
        self._in_flight.append(self.topology.gradient.all_reduce(self._unsent.popleft().flat))
