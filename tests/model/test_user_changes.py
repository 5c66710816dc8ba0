"""Whatever a user has done to the model, the result is the upstream Trainer's, or on several ranks a refusal.

`make test-changes` runs many cases. CHANGES_SEED chooses others.
"""

import os
import sys
from collections import Counter

import pytest
from parity import CP2, PP2, SP2, STAGE1, STAGE3, TP2, assert_alike
from ranks import run_ranks
from user_changes import outcome

FIRST_SEED = int(os.environ.get("CHANGES_SEED", 0))
NUM_BLOCKS = int(os.environ.get("CHANGES_BLOCKS", 1))  # of each layout
NUM_CASES = int(os.environ.get("CHANGES_CASES", 4))  # in a block, which is one set of processes
LAYOUTS = {
    "one process": (1, {}),
    "offload": (1, {"offload": "optimizer,parameters,activations"}),
    "data": (2, {}),
    "stage 1": (2, STAGE1),
    "stage 3": (2, STAGE3),
    "tensor": (2, TP2),
    "sequence": (2, SP2),
    "context": (2, CP2),
    "pipeline": (2, PP2),
    "experts": (2, {"expert_parallel_degree": 2}),
    "tensor and stage 3": (4, TP2 | STAGE3),
    "sequence and context": (4, SP2 | CP2),
    "sequence and pipeline": (4, SP2 | PP2),
}


def verdicts(seeds, num_ranks, layout):
    # Replicas and stages share a step's micro-batches, so they don't have one process's moments between them.
    has_substeps = num_ranks == 1 or layout in (TP2, SP2, CP2, SP2 | CP2)
    family = "mixtral" if "expert_parallel_degree" in layout else None

    def run_all(seeds, layout):
        for seed in seeds:
            print("seed", seed, file=sys.stderr)  # for a hang
            yield outcome(seed, layout, family, has_substeps)

    (wanted,) = run_ranks(1, lambda: dict(zip(seeds, run_all(seeds, None), strict=True)), limit_s=400)
    usable = [seed for seed in seeds if wanted[seed][0] == "trained"]
    yield from ["the upstream Trainer fails too"] * (len(seeds) - len(usable))
    everyones = run_ranks(num_ranks, lambda: list(run_all(usable, layout)), limit_s=60 + 10 * len(seeds))
    for seed, *ranks in zip(usable, *everyones, strict=True):
        _, want, story = wanted[seed]
        if (layout or num_ranks > 1) and all(status == "refused" for status, _, _ in ranks):
            print(f"refused {seed}: {story}: {ranks[0][1][:150]}")
            yield "refused"
            continue
        try:
            for status, got, _ in ranks:
                assert status == "trained", got
                assert_alike(got, want)
            yield "matches"
        except AssertionError as error:
            yield f"seed {seed}: {story}\n{str(error)[-900:]}"


@pytest.mark.wide(but=["one process-0", "tensor-0", "context-0", "pipeline-0"])
@pytest.mark.parametrize("block", range(NUM_BLOCKS))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_generated_changes(block, layout):
    first = FIRST_SEED + NUM_CASES * (block * len(LAYOUTS) + list(LAYOUTS).index(layout))
    counts = Counter(verdicts(range(first, first + NUM_CASES), *LAYOUTS[layout]))
    faults = [each for each in counts if each.startswith("seed")]
    print("\nverdicts:", layout, {name: count for name, count in counts.items() if name not in faults})
    assert not faults, "\n\n".join(faults)
    assert counts["matches"]


@pytest.mark.wide
def test_a_whole_layer_whose_backward_ends_after_sharding_has_freed_its_weights():
    assert list(verdicts([760200], 4, TP2 | STAGE3)) == ["matches"]
