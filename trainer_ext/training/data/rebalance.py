"""`train_sampling_strategy="batch_rebalance"` on several replicas.

That sampler cuts a step's rows into micro-batches of about equal padded cost, and its cuts depend on the number of
processes. Here it cuts as for one process. We only choose which replica runs each micro-batch, by its computed tokens.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from strategies.refusal import Refusal


def balanced_order(costs: Sequence[int], num_replicas: int) -> list[int]:
    """The micro-batches in the order in which they are dealt: replica r gets those at r, r + `num_replicas` and so on.

    Each round has the costliest that are left, since sharded replicas wait for each other in every round. Within it,
    the replica with the least work so far takes the costliest.
    """
    by_cost = sorted(range(len(costs)), key=lambda index: -costs[index])
    loads = [0] * num_replicas
    order = []
    for start in range(0, len(costs), num_replicas):
        takers = sorted(range(num_replicas), key=loads.__getitem__)
        dealt = dict(zip(takers, by_cost[start : start + num_replicas], strict=True))
        for replica in range(num_replicas):
            loads[replica] += costs[dealt[replica]]
            order.append(dealt[replica])
    return order


class RebalancedBatches:
    """A batch sampler. `sampler` is transformers' `BatchRebalanceSampler`, for one process."""

    def __init__(self, sampler: Any, num_replicas: int, skips_padding: bool) -> None:
        self.sampler = sampler
        self.num_replicas = num_replicas
        self.skips_padding = skips_padding

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.sampler)
        for step in zip(*[batches] * self.sampler.grad_accum, strict=True):
            yield from (step[index] for index in balanced_order(list(map(self.cost, step)), self.num_replicas))

    def cost(self, rows: list[int]) -> int:
        lengths = [self.sampler.lengths[row] for row in rows]
        return sum(lengths) if self.skips_padding else len(lengths) * max(lengths)


def is_rebalancing(loader: Any) -> bool:
    return _upstream_class(getattr(loader, "batch_sampler", None)) is not None


def as_in_one_process(loader: Any, args: Any, num_replicas: int, skips_padding: bool) -> DataLoader:
    """For a loader that `is_rebalancing`. `args` has one process's `gradient_accumulation_steps`."""
    given = loader.batch_sampler
    num_micro_batches = args.gradient_accumulation_steps
    num_rows = args.train_batch_size * num_micro_batches
    if (given.grad_accum, given.effective_batch_size) != (num_micro_batches, num_rows * given.dp_size):
        raise Refusal(
            f"The BatchRebalanceSampler doesn't make the {num_micro_batches} micro-batches of {num_rows} rows in all "
            'that a step has over the replicas. Set train_sampling_strategy="batch_rebalance", which builds one.'
        )
    sampler = copy.copy(given)
    settings = {name: getattr(given, name) for name in ("lengths", "grad_accum", "shuffle", "seed", "drop_last")}
    _upstream_class(given).__init__(sampler, effective_batch_size=num_rows, dp_size=1, rank=0, **settings)
    rebalanced = copy.copy(loader)
    # A loader refuses a new sampler as an attribute.
    vars(rebalanced)["batch_sampler"] = RebalancedBatches(sampler, num_replicas, skips_padding)
    return rebalanced


def _upstream_class(sampler: Any) -> Any:
    """By its name, since older versions of transformers have none."""
    return next((cls for cls in type(sampler).__mro__ if cls.__name__ == "BatchRebalanceSampler"), None)
