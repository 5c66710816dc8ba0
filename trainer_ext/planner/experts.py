"""What expert parallelism makes of a traced layer. Routing is taken to be even.

A rank then gets as many rows as it sends, whatever the degree. So a layer is traced once, with one expert, and the
passes over a rank's other experts are added by formula.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from strategies.costs import Work
from strategies.expert.all_to_all_plan import AllToAllPlan
from strategies.expert.dispatch import Dispatch
from strategies.expert.shares import LayerExperts, experts_of
from strategies.mesh.collectives import Group
from strategies.ops.products import LayerState
from trainer_ext.planner.usage import Usage, Weights


def trace_dispatch(layer: nn.Module, state: LayerState, tensor: Group, note: Callable[[int], None]) -> set[Tensor]:
    """Changes a weightless `layer` for good, and returns its expert's weights. `note` gets each all-to-all's bytes."""

    def send(rows: Tensor) -> Tensor:
        note(rows.nbytes)
        return rows.clone()

    if (experts := experts_of(layer)) is None:
        return set()
    count = experts.module.num_experts
    forward = experts.called.forward
    slots = experts.keep(range(1))
    experts.called.forward = Dispatch(
        experts,
        state,
        tensor,
        lambda ids, needs_gradient: AllToAllPlan(send, send, torch.zeros_like(ids), needs_gradient),
    )
    if not experts.is_routed:  # a fake row cannot say whether it is zero, so each token is taken to choose one expert
        experts.called.forward = lambda rows: send(forward(send(rows[: len(rows) // count]))).repeat(count, 1)
    return {slot.get() for slot in slots}


def with_experts(usage: Usage, experts: LayerExperts, degree: int) -> Usage:
    """Each pass reads the weights. Backward also builds a gradient for each whole stack, and then adds it."""
    tensors = [slot.get() for slot in experts.splits(range(1))]
    held = Weights.of(tensors) / degree
    largest = max(tensor.nbytes for tensor in tensors) / degree
    folded = held.total * bool(experts.wrappers)  # peft adds its adapters into a copy, which backward needs
    return dataclasses.replace(
        usage,
        experts=held,
        forward=usage.forward + Work(0, held.total + 2 * folded),
        backward_input=usage.backward_input + Work(0, held.total + 4 * held.trained + 3 * folded),
        saved=usage.saved + folded,
        scratch=usage.scratch + largest * bool(held.trained),
    )
