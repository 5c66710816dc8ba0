"""How much of sequence parallelism's communication, or of context parallelism's, is hidden on a slow link.

The rate is chosen so that, without overlap, the link adds about 35% of a step. The settings take turns.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
from typing import Any

from benchmarks.layouts import ours
from benchmarks.link import NoNamespace, enter_own_namespace, rate_limited
from benchmarks.report import describe_machine, positive
from benchmarks.run import Contender, Run
from benchmarks.trainers import train_ours
from benchmarks.workload import W, Workload
from strategies.context import attention

LINK_SHARE = 0.35
# The limiter lets 256 KB through at once after a pause, which would itself hide much of a small transfer.
WORKLOAD = dataclasses.replace(W, num_layers=4, micro_batch_size=8, num_micro_batches=1)
# Few weights and many tokens, so that nearly all that is sent is the attention's.
LONG_ROWS = Workload("llama", 256, 256, 2, 16, 4, 512, sequence_length=4096, micro_batch_size=4, num_micro_batches=1)
SEQUENCE = {"tensor_parallel_degree": 2, "sequence_parallel": True}


def train_all_heads_at_once(*args: Any, **layout: Any) -> None:
    attention.MAX_HEAD_BATCHES = 1
    train_ours(*args, **layout)


CASES = {
    "sequence": (
        WORKLOAD,
        ours("no overlap", **SEQUENCE, tensor_parallel_overlap=False),
        ours("defaults", **SEQUENCE),
        ours("forward split", **SEQUENCE, tensor_parallel_split_forward=True),
    ),
    "context": (
        LONG_ROWS,
        Contender("no overlap", functools.partial(train_all_heads_at_once, context_parallel_degree=2)),
        ours("defaults", context_parallel_degree=2),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=positive, default=9, help="turns of each setting (default: 9)")
    parser.add_argument("--of", choices=CASES, default="sequence", help="the kind of parallelism")
    options = parser.parse_args()
    repeats, (workload, *contenders) = options.repeats, CASES[options.of]
    try:
        enter_own_namespace()
    except NoNamespace as reason:
        print(f"Skipped: {reason}.")
        return

    with contextlib.ExitStack() as stack:
        runs = {}
        for contender in contenders:
            runs[contender.name] = stack.enter_context(Run(contender, workload, 2 * repeats + 3, "retain"))
            runs[contender.name].advance(2)
        plain = runs["no overlap"]
        (trial,) = plain.advance(1)
        rate = 2 * trial.sent_bytes / (trial.seconds * LINK_SHARE / (1 - LINK_SHARE))
        free, limited = [], {name: [] for name in runs}
        for _ in range(repeats):
            free.append(plain.advance(1)[0].seconds)
            with rate_limited(rate):
                for name, run in runs.items():
                    limited[name].append(run.advance(1)[0].seconds)
        for run in runs.values():
            run.check_agrees_with(plain)

    exposed, baseline = statistics.median(limited["no overlap"]), statistics.median(free)
    print(f"{describe_machine()}.\n")
    print(f"Unlimited, a step takes {baseline:.2f} s. At {8 * rate / 1e9:.2f} Gbit/s, the link takes")
    print(f"{1 - baseline / exposed:.0%} of a step without overlap.\n")
    print("| setting | seconds a step (range) | link time hidden |\n| --- | --- | --- |")
    for name, seconds in limited.items():
        median = statistics.median(seconds)
        hidden = (exposed - median) / (exposed - baseline)
        print(f"| {name} | {median:.2f} ({min(seconds):.2f}-{max(seconds):.2f}) | {hidden:.0%} |")


if __name__ == "__main__":
    main()
