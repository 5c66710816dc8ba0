"""Whatever a user has done to the model, the result is the upstream Trainer's, or on a split layout a refusal.

`make test-changes` runs many cases. CHANGES_SEED chooses others.
"""

import os
from collections import Counter

import pytest
from parity import assert_alike
from ranks import run_ranks
from user_changes import outcome

FIRST_SEED = int(os.environ.get("CHANGES_SEED", 0))
NUM_BLOCKS = int(os.environ.get("CHANGES_BLOCKS", 1))  # of each layout
CASES_AT_ONCE = 10  # in one set of processes
LAYOUTS = {"one process": (1, {}), "data": (2, {})}


def verdicts(seeds, num_ranks, layout):
    def run_all(layout):
        return [outcome(seed, layout, has_replicas=num_ranks > 1) for seed in seeds]

    (wanted,) = run_ranks(1, run_all, None, limit_s=400)
    usable = [seed for seed, want in zip(seeds, wanted, strict=True) if want[0] == "trained"]
    yield from ["the upstream Trainer fails too"] * (len(seeds) - len(usable))
    wanted, seeds = [want for want in wanted if want[0] == "trained"], usable
    for seed, (_, want, story), *ranks in zip(
        seeds, wanted, *run_ranks(num_ranks, run_all, layout, limit_s=400), strict=True
    ):
        if num_ranks > 1 and all(status == "refused" for status, _, _ in ranks):
            yield "refused"
            continue
        try:
            for status, got, _ in ranks:
                assert status == "trained", got
                assert_alike(got, want)
            yield "matches"
        except AssertionError as error:
            yield f"seed {seed}: {story}\n{str(error)[-900:]}"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block", range(NUM_BLOCKS))
def test_generated_changes(block, layout):
    first = FIRST_SEED + CASES_AT_ONCE * (block * len(LAYOUTS) + list(LAYOUTS).index(layout))
    counts = Counter(verdicts(range(first, first + CASES_AT_ONCE), *LAYOUTS[layout]))
    faults = [each for each in counts if each.startswith("seed")]
    print("\nverdicts:", {name: count for name, count in counts.items() if name not in faults})
    assert not faults, "\n\n".join(faults)
    assert counts["matches"] >= CASES_AT_ONCE / 2
