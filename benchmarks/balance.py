"""How evenly replicas share a step's real tokens, with and without `train_sampling_strategy="batch_rebalance"`."""

from collections.abc import Iterable

import numpy as np
from transformers.trainer_pt_utils import BatchRebalanceSampler

from trainer_ext.training.data.rebalance import RebalancedBatches

NUM_REPLICAS, NUM_ROWS, NUM_STEPS = 8, 4, 100
MEDIAN, SIGMA, LONGEST = 400, 1.0, 8192


def fullest_over_mean(lengths: np.ndarray, batches: Iterable[list[int]]) -> str:
    """Batches are dealt to the replicas in turn."""
    loads = np.array([lengths[rows].sum() for rows in batches]).reshape(NUM_STEPS, -1, NUM_REPLICAS).sum(1)
    return f"{loads.max(1).sum() / loads.mean(1).sum():.2f}"


def main() -> None:
    print(
        f"The fullest of {NUM_REPLICAS} replicas over their mean, in {NUM_STEPS} steps. Micro-batches have {NUM_ROWS} "
        f"rows on average. Lengths are log-normal, with a median of {MEDIAN} and a sigma of {SIGMA}, "
        f"up to {LONGEST:,}.\n"
    )
    print("| micro-batches on a replica | random | batch_rebalance, dealt in turn | and dealt by real tokens |")
    print("| --- | --- | --- | --- |")
    for count in (1, 2, 4, 8):
        num_micro_batches = count * NUM_REPLICAS
        size = NUM_STEPS * num_micro_batches * NUM_ROWS
        lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN), SIGMA, size).clip(2, LONGEST).astype(int)
        sampler = BatchRebalanceSampler(lengths.tolist(), num_micro_batches * NUM_ROWS, 1, num_micro_batches)
        orders = np.arange(size).reshape(-1, NUM_ROWS).tolist(), sampler, RebalancedBatches(sampler, NUM_REPLICAS, True)
        print(f"| {count} | {' | '.join(fullest_over_mean(lengths, order) for order in orders)} |")


if __name__ == "__main__":
    main()
