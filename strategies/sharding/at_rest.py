"""Shows the optimizer one kind of DTensor, although some weights are not sharded as the model's others are.

Those are weights that stay whole, and experts, which have a mesh of their own. Between steps, or *at rest*, they are
wrapped as DTensors on the model's mesh, over the same memory. A fused optimizer takes no mixture of tensors, and
`Trainer` would group and clip the weights of each mesh apart, so that its results would depend on the layout.
"""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from strategies import compat
from strategies.mesh.topology import Topology
from strategies.parameters.placements import local_part, named_slots
from strategies.sharding.base import DataParallel, Part, Reduction, sharding_mesh

Wrap = Callable[[Part, Topology, Reduction], DataParallel]


def resting_on(topology: Topology, policy: type[DataParallel]) -> Wrap:
    """`policy`, with weights that rest on the mesh of a model that is sharded on `topology`."""
    return functools.partial(type(policy.__name__, (_AtRest, policy), {}), mesh=sharding_mesh(topology))


class _AtRest(DataParallel):
    def __init__(self, part: Part, topology: Topology, reduction: Reduction, mesh: DeviceMesh) -> None:
        super().__init__(part, topology, reduction)
        slots = [*part.root_slots, *(slot for layer in part.layers for _, slot in named_slots(layer))]
        self._mesh = mesh
        own = set(part.parameters())
        self._working = {slot: slot.get() for slot in slots if slot.get() in own}
        self._at_rest: dict[Tensor, Tensor] = {}
        for working in own:
            self._at_rest[working] = nn.Parameter(self._on_mesh(working), working.requires_grad)
            compat.set_gradient_hooks(self._at_rest[working], compat.gradient_hooks(working))
            compat.set_gradient_hooks(working, (None, None))
        self.release()

    def begin_step(self) -> None:
        for working, at_rest in self._at_rest.items():
            working.requires_grad_(at_rest.requires_grad)
            compat.set_gradient_hooks(working, (compat.gradient_hooks(at_rest)[0], None))
        super().begin_step()  # type: ignore[safe-super]

    def before_forward(self) -> None:
        for slot, working in self._working.items():
            if slot.get() is self._at_rest[working]:  # or else it is still gathered
                slot.set(working)
        super().before_forward()

    def finish_step(self) -> set[Tensor]:
        reached = super().finish_step()  # type: ignore[safe-super]
        for working, at_rest in self._at_rest.items():
            at_rest.grad = None if working.grad is None else self._on_mesh(working.grad)
            working.grad = None
        self.release()
        return {self._at_rest[working] for working in reached}

    def release(self) -> None:
        super().release()
        for slot, working in self._working.items():
            slot.set(self._at_rest[working])

    def _on_mesh(self, tensor: Tensor) -> Tensor:
        return compat.as_replicated(local_part(tensor), self._mesh)
