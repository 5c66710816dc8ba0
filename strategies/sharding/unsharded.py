"""Weights that stay whole among sharded ones."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from strategies import compat
from strategies.sharding.base import Part, Reduction, sharding_mesh
from strategies.sharding.replicated import Replicated
from strategies.topology import Topology


class Unsharded(Replicated):
    """Between steps they are replicated DTensors over the same memory, since a fused optimizer takes no mixture."""

    def __init__(self, part: Part, topology: Topology, reduction: Reduction) -> None:
        super().__init__(part, topology, reduction)
        self._mesh = sharding_mesh(topology)
        self._plain = {slot: slot.get() for slot in part.root_slots}
        self._at_rest: dict[Tensor, Tensor] = {}
        for plain in self._parameters:
            self._at_rest[plain] = nn.Parameter(self._replicate(plain.detach()), plain.requires_grad)
            compat.set_gradient_hooks(self._at_rest[plain], compat.gradient_hooks(plain))
            compat.set_gradient_hooks(plain, (None, None))
        self.release()

    def begin_step(self) -> None:
        for plain, at_rest in self._at_rest.items():
            plain.requires_grad_(at_rest.requires_grad)
            compat.set_gradient_hooks(plain, (compat.gradient_hooks(at_rest)[0], None))
        super().begin_step()

    def before_forward(self) -> None:
        for slot, plain in self._plain.items():
            slot.set(plain)

    def finish_step(self) -> set[Tensor]:
        reached = super().finish_step()
        for plain, at_rest in self._at_rest.items():
            at_rest.grad, plain.grad = None if plain.grad is None else self._replicate(plain.grad), None
        self.release()
        return {self._at_rest[plain] for plain in reached}

    def release(self) -> None:
        for slot, plain in self._plain.items():
            slot.set(self._at_rest[plain])

    def _replicate(self, tensor: Tensor) -> DTensor:
        replicas = [Replicate()] * self._mesh.ndim
        return DTensor.from_local(tensor, self._mesh, replicas, shape=tensor.shape, stride=tensor.stride())
