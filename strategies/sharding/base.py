"""The interface of a data-parallel policy, and the part of a model that one wraps. It knows nothing of pipelines."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.parameters.placements import Slot

SHARD_AXES = ("sharding", "context")

# A weight, and the call that adds one micro-batch's term to its gradient.
DeferredGradient = tuple[Tensor, Callable[[], None]]


class _WriteThrough(dict):
    """A module's parameter table whose changes reach the module that really owns the parameter."""

    def __init__(self, slot: Slot) -> None:
        super().__init__({slot.name: slot.get()})
        self.slot = slot

    def __setitem__(self, name: str, parameter: Tensor) -> None:
        super().__setitem__(name, parameter)
        self.slot.set(parameter)


class Part(nn.Module):
    """A part of a model as an ordinary module: some whole layers, and root weights such as an embedding.

    The root weights are registered one by one, since their owner may also own other parts' layers.
    `left_out` are weights within the layers that other parts hold. `stacks` divides the layers by the list that
    they are in, each with the module that loops over it, where that loop runs no other part's layers.
    `gather_dtypes` has the layers that may be gathered in another dtype than their weights'.
    `patches` takes the hooks that a policy sets on the model.
    """

    def __init__(
        self,
        members: Sequence[nn.Module | Slot],
        left_out: Collection[Slot] = (),
        stacks: Sequence[tuple[nn.Module | None, list[nn.Module]]] = (),
        gather_dtypes: Mapping[nn.Module, torch.dtype] | None = None,
        patches: Patches | None = None,
    ) -> None:
        super().__init__()
        self.patches = Patches() if patches is None else patches
        self.gather_dtypes = gather_dtypes or {}
        self.layers = [member for member in members if isinstance(member, nn.Module)]
        self.root_slots = [member for member in members if isinstance(member, Slot)]
        self.left_out = left_out
        self.stacks = stacks or [(None, self.layers)]
        for index, member in enumerate(members):
            if isinstance(member, Slot):
                holder = nn.Module()
                holder._parameters = _WriteThrough(member)
                member = holder
            self.add_module(str(index), member)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """All but those in `left_out`."""
        others = {slot.get() for slot in self.left_out}
        return (each for each in super().named_parameters(*args, **kwargs) if each[1] not in others)

    def forward(self, produce: Callable[[], Tensor | None]) -> Tensor | None:
        """The model's own forward does the computing. This call is for the hooks that hang on it."""
        return produce()


@dataclass(frozen=True)
class Reduction:
    dtype: torch.dtype | None = None  # of accumulation and reduction; None keeps each parameter's own
    bucket_bytes: int = 25 * 2**20


def sharding_mesh(topology: Topology) -> DeviceMesh:
    """Two axes even where the data degree is 1: FSDP2 then keeps the running sum of a step's reduce-scatters in one
    flat buffer of the reduction's dtype."""
    replicate_axes = [axis for axis in topology.layout.gradient_axes if axis not in SHARD_AXES]
    return topology.mesh_over(data=replicate_axes, sharding=SHARD_AXES)


class DataParallel(ABC):
    """Sums a part's gradients over the replicas. Registered under the kind `sharding`.

    A step is `begin_step`, then any interleaving of `before_forward`, `before_backward` and
    `run_deferred`, then `finish_step`. All replicas make the same calls in the same order.

    A user's code may add to a gradient whose reduction has begun, as a tiled loss does. Such a *late* gradient is
    kept apart, and reduced in a second round: `begin_step`, `take_late_gradients`, `finish_step`.
    """

    shards_parameters = False  # along dim 0, as `torch.chunk` does, between steps
    has_late_gradients = False  # on this rank, after `finish_step`

    def __init__(self, part: Part, topology: Topology, reduction: Reduction) -> None:
        self.part = part
        self.topology = topology
        self.reduction = reduction

    @abstractmethod
    def begin_step(self) -> None: ...

    @abstractmethod
    def holds(self, weight: Tensor) -> bool:
        """Whether `weight`, as a forward saw it, is one of the part's."""

    def before_forward(self) -> None:  # noqa: B027
        """Unshard the root weights, until the next backward or `release`."""

    @abstractmethod
    def before_backward(self, output: Tensor, *, is_complete: bool, is_last: bool) -> Tensor:
        """Return the tensor to run backward from.

        `is_complete`: this backward finishes a micro-batch's weight gradients, with none deferred.
        `is_last`: no more gradients follow in this step. It is a hint; `finish_step` must do without it.
        """

    def after_failed_backward(self) -> None:  # noqa: B027
        """It raised, as for lack of memory. `finish_step` must still leave no gradient anywhere but in `.grad`."""

    @abstractmethod
    def run_deferred(self, gradients: Sequence[DeferredGradient], *, is_last: bool) -> None:
        """Finish the weight gradients of a micro-batch whose backward was not complete."""

    @abstractmethod
    def finish_step(self) -> set[Tensor]:
        """Leave the sums in `.grad`, and return the parameters that this rank's backward passes reached."""

    def expect_user_code(self) -> None:  # noqa: B027
        """Until `finish_step`, there may be backward passes that `before_backward` doesn't announce."""

    def take_late_gradients(self) -> None:  # noqa: B027
        """Make them this round's gradients."""

    def skip_forward(self) -> None:  # noqa: B027
        """Do the communication of a forward, for a replica that has not called the model where others may have."""

    def nested_call(self) -> contextlib.AbstractContextManager[None]:
        """Wraps a call of the model from inside a backward pass."""
        return contextlib.nullcontext()

    def release(self) -> None:  # noqa: B027
        """Drop full copies of sharded weights."""
