"""Balances a pipeline: chooses where its chunks begin, so that the stages fit in memory and do equal work."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MIN_GAIN = 0.03  # of the busiest stage's work. Costs are estimates, and a cut within a layer sends one more tensor.
_MAX_MOVED = 64  # chunks; the search is cubic in their number


class Segment(NamedTuple):
    """What lies between two places where a model can be cut."""

    start: float  # in layers
    cost: float
    num_bytes: float  # of weights, gradients and optimizer state


def balance(layer_costs: Sequence[float], head_cost: float, num_chunks: int, min_last: int = 0) -> list[int]:
    """Layer counts that make the chunks' costs as even as possible: the least sum of squares.

    The last chunk also runs the head, and where that is a chunk's worth of work it may get no layer.
    """
    num_layers = len(layer_costs)
    before = [0.0, *itertools.accumulate(layer_costs)]
    # For each count of layers placed so far: the least sum of squares, and the counts that reach it.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for chunk in range(num_chunks):
        is_last = chunk == num_chunks - 1
        extended: dict[int, tuple[float, list[int]]] = {}
        for start, (total, counts) in best.items():
            for stop in [num_layers] if is_last else range(start + 1, num_layers + 1 - min_last):
                cost = total + (before[stop] - before[start] + head_cost * is_last) ** 2
                # On a tie the earlier chunks get fewer layers, as they hold more activations.
                if cost < extended.get(stop, (math.inf,))[0] * (1 - 1e-12):
                    extended[stop] = (cost, [*counts, stop - start])
        best = extended
    return best[num_layers][1]


def choose_edges(
    segments: Sequence[Segment], stage_of: Mapping[int, int], min_last: int, max_bytes: float = math.inf
) -> list[float]:
    """Where each chunk starts. The last segment is the head, and its chunk gets at least `min_last` others.

    It begins with even chunks of whole layers, and moves their edges so that the stages fit into `max_bytes`, and then
    so that they are even. A stage may have several chunks.
    """
    by_layer = itertools.groupby(segments, lambda segment: int(segment.start))
    *layer_costs, head_cost = (sum(segment.cost for segment in each) for _, each in by_layer)
    edges = [0, *itertools.accumulate(balance(layer_costs, head_cost, len(stage_of), min_last)[:-1])]
    starts = [segment.start for segment in segments]
    # Prefix sums. A `cut` below lists the index of each chunk's first segment, and then the number of segments.
    costs = [0.0, *itertools.accumulate(segment.cost for segment in segments)]
    sizes = [0.0, *itertools.accumulate(segment.num_bytes for segment in segments)]

    def by_stage(before: list[float], cut: list[int]) -> list[float]:
        totals = [0.0] * len(set(stage_of.values()))
        for chunk, (start, stop) in enumerate(itertools.pairwise(cut)):
            totals[stage_of[chunk]] += before[stop] - before[start]
        return totals

    def score(cut: list[int]) -> tuple[float, ...]:
        excess = sum(max(size - max_bytes, 0) ** 2 for size in by_stage(sizes, cut))
        unevenness = sum((costs[stop] - costs[start]) ** 2 for start, stop in itertools.pairwise(cut))
        imbalance = sum(load**2 for load in by_stage(costs, cut))
        return excess, float(f"{imbalance:.9e}"), unevenness  # rounded, so that a tie is seen as one

    def neighbours(cut: list[int]) -> list[list[int]]:
        limits = [*cut[:-1], len(segments) - min_last]
        return [
            [*cut[:chunk], cut[chunk] + step, *cut[chunk + 1 :]]
            for chunk, step in itertools.product(range(1, len(cut) - 1), (-2, -1, 1, 2))
            if limits[chunk - 1] < cut[chunk] + step < limits[chunk + 1]
        ]

    first = cut = [*(bisect.bisect_left(starts, edge) for edge in edges), len(segments)]
    while len(stage_of) <= _MAX_MOVED and (best := min([cut, *neighbours(cut)], key=score)) is not cut:
        cut = best
    is_faster = max(by_stage(costs, cut)) < (1 - MIN_GAIN) * max(by_stage(costs, first))
    fits_better = score(cut)[0] < score(first)[0]
    chosen = cut if is_faster or fits_better else first
    return [starts[index] for index in chosen[:-1]]


def layer_ranges(counts: Sequence[int]) -> list[range]:
    return [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(counts)])]
