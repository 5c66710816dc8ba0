"""How the ranks that share a layer's experts agree on which rows go where."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from strategies import compat
from strategies.expert.exchange import all_to_all, share_counts
from strategies.expert.load import ExpertLoad
from strategies.mesh.collectives import Group
from strategies.ops.products import LayerState, Products
from strategies.refusal import Refusal


class AllToAllPlan(NamedTuple):
    """How the rows of one call of a layer travel to their experts and back."""

    send: Callable[[Tensor], Tensor]  # takes rows that are sorted by expert
    send_back: Callable[[Tensor], Tensor]
    ids: Tensor  # of the rows that arrive, among this rank's experts
    needs_gradient: bool  # whether any rank's rows do; then all ranks must join the backward's all-to-all


class AllToAllPlanner:
    """One for each model. `shares[layer][rank]` is the range of experts that a rank holds."""

    def __init__(self, group: Group, state: LayerState, shares: Sequence[Sequence[range]]) -> None:
        self.group = group
        self.shares = shares
        self.load = ExpertLoad(shares)
        self._products = Products(state, [], group)  # for its handle, by which an operator finds the group

    def find(self, layer: int, experts: nn.Module, ids: Tensor, needs_gradient: bool) -> AllToAllPlan:
        """`ids` has the expert of each row. Collective."""
        handle = self._products.handle
        rank = self.group.rank
        shares = self.shares[layer]
        counts, needs_gradient = self._count(layer, ids.long(), needs_gradient)
        if experts.training and not compat.is_in_backward():
            self.load.add(layer, counts[rank])
        leaving = counts[rank].tolist()
        arriving = counts[:, shares[rank].start : shares[rank].stop]
        sent = [sum(leaving[share.start : share.stop]) for share in shares]
        received = arriving.sum(1).tolist()
        repeats = arriving.flatten().to(ids.device, non_blocking=True)  # rows arrive by sender, and then by expert
        return AllToAllPlan(
            lambda rows: all_to_all(handle, rows, sent, received),
            lambda rows: all_to_all(handle, rows, received, sent),
            torch.repeat_interleave(repeats, output_size=sum(received)) % len(shares[rank]),
            needs_gradient,
        )

    def _count(self, layer: int, ids: Tensor, needs_gradient: bool) -> tuple[Tensor, bool]:
        """All-gathers (ranks, experts) counts of rows.

        Two more numbers ride along to save a collective: the layer's index, and whether the rows need a gradient.
        """
        message = ids.new_zeros(self.load.most_experts + 2).scatter_add_(0, ids, torch.ones_like(ids))
        message[-2:-1].fill_(layer)
        message[-1:].fill_(needs_gradient)
        messages = share_counts(self._products.handle, message)
        if (messages[:, -2] != layer).any():
            raise Refusal(
                "The ranks that share a layer's experts have reached different layers, so their batches take "
                "different paths through the model. Use sharding in place of expert_parallel_degree."
            )
        return messages[:, :-2], bool(messages[:, -1].any())
