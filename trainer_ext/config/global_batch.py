"""`global_batch_size`, from which `gradient_accumulation_steps` follows on any number of ranks."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from strategies.mesh.layout import Layout
from trainer_ext.config.options import ParallelOptions, divisors
from trainer_ext.config.unsupported import accelerator_option
from trainer_ext.runtime.logs import logger


def fit_accumulation(args: Any, world_size: int) -> list[str]:
    """Sets `gradient_accumulation_steps`, or returns why no value gives the global batch."""
    size = getattr(args, "global_batch_size", None)
    num_rows = args.per_device_train_batch_size
    options = ParallelOptions.of(args)
    # The planner starts from a replica on each rank, and keeps the global batch whatever it chooses.
    replica_size = 1 if options.auto_parallel else math.prod(options.degrees(Layout().model_axes).values())
    num_replicas, remainder = divmod(world_size, replica_size)
    if remainder or not all(isinstance(each, Integral) and int(each) > 0 for each in (size, num_rows)):
        return []  # it is not set, or another check names the mistake
    assert size is not None
    if args.auto_find_batch_size:
        return ["auto_find_batch_size would change the batch that global_batch_size fixes. Leave one of them out."]
    accumulation = accelerator_option("gradient_accumulation_kwargs")(args.accelerator_config)
    if isinstance(accumulation, Mapping) and "num_steps" in accumulation:
        return ["accelerator_config's num_steps would change the batch that global_batch_size fixes. Leave one out."]
    if size % (num_rows * num_replicas):
        return [_why_not(size, num_rows, num_replicas, replica_size)]
    count = size // (num_rows * num_replicas)
    if args.gradient_accumulation_steps not in (1, count):
        logger.warning(
            f"global_batch_size={size} sets gradient_accumulation_steps to {count}, in place of "
            f"{args.gradient_accumulation_steps}."
        )
    args.gradient_accumulation_steps = count
    return []


def _why_not(size: int, num_rows: int, num_replicas: int, replica_size: int) -> str:
    fixes = []
    if size % num_rows == 0:
        counts = sorted(divisors(size // num_rows), key=lambda count: abs(count - num_replicas))[:6]
        fixes.append(f"the number of processes can be one of {[count * replica_size for count in sorted(counts)]}")
    if size % num_replicas == 0:
        fixes.append(f"per_device_train_batch_size can be {math.gcd(size // num_replicas, num_rows)}")
    at_once = num_rows * num_replicas
    fixes.append(f"global_batch_size can be {-(-size // at_once) * at_once}")
    return (
        f"global_batch_size={size} is no multiple of {at_once}, the rows that {num_replicas * replica_size} "
        f"process{'es' * (num_replicas * replica_size > 1)} take at once with per_device_train_batch_size={num_rows}. "
        f"To mend it, {', or '.join(fixes)}."
    )
