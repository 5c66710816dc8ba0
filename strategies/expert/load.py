"""How evenly the routers spread their tokens. The counts are on the host anyway, so keeping them costs no wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.mesh.collectives import Group


class ExpertLoad:
    """`shares[layer][rank]` is the range of experts that a rank holds."""

    def __init__(self, shares: Sequence[Sequence[range]]) -> None:
        self.shares = shares
        self.most_experts = max(layer[-1].stop for layer in shares)
        self._counts = torch.zeros(len(shares), self.most_experts, dtype=torch.int64, device="cpu")

    def add(self, layer: int, counts: Tensor) -> None:
        """The rows that this rank sent to each expert."""
        self._counts[layer] += counts

    def take(self, cpu_world: Group) -> dict[str, float]:
        """Of the training since the last call. A load of 1 is an even share. Collective."""
        totals = cpu_world.all_reduce(self._counts.clone()).wait().tolist()
        self._counts.zero_()
        layers = [(row[: shares[-1].stop], shares) for row, shares in zip(totals, self.shares, strict=True) if any(row)]
        if not layers:
            return {}
        by_expert = [counts for counts, _ in layers]
        by_rank = [[sum(counts[share.start : share.stop]) for share in shares] for counts, shares in layers]
        return {
            "experts/max_load": max(max(counts) * len(counts) / sum(counts) for counts in by_expert),
            # Each layer waits for its busiest rank.
            "experts/rank_load": sum(map(max, by_rank)) * len(by_rank[0]) / sum(map(sum, by_rank)),
            "experts/unused": sum(counts.count(0) for counts in by_expert) / sum(map(len, by_expert)),
        }
