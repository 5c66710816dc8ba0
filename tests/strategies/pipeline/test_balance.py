import itertools
import random

from strategies.pipeline.balance import Segment, balance, choose_edges

V = {0: 0, 1: 1, 2: 1, 3: 0}


def halves(num_layers, head):
    pieces = [Segment(place + half, cost, cost) for place in range(num_layers) for half, cost in ((0, 0.3), (0.5, 0.7))]
    return [*pieces, Segment(num_layers, head, head)]


def by_stage(pieces, edges, stage_of, field):
    totals = dict.fromkeys(stage_of.values(), 0)
    for piece in pieces:
        totals[stage_of[sum(edge <= piece.start for edge in edges) - 1]] += getattr(piece, field)
    return list(totals.values())


def test_a_cut_within_a_layer_evens_out_a_head():
    pieces = halves(8, 1.4)
    assert [round(load, 6) for load in by_stage(pieces, choose_edges(pieces, V, 0), V, "cost")] == [4.7, 4.7]
    assert choose_edges(halves(8, 0.1), V, 0) == [0, 2, 4, 6]


def test_memory_comes_before_speed():
    pieces, line = [Segment(0, 1, 6), *(Segment(place, 1, 1) for place in range(1, 6)), Segment(6, 6, 5)], {0: 0, 1: 1}
    assert [choose_edges(pieces, line, 0, limit) for limit in (11, 10, 9, 1)] == [[0, 6], [0, 5], [0, 4], [0, 3]]


def test_moving_the_edges_keeps_them_in_order_and_never_slows_the_busiest_stage():
    source = random.Random(0)
    for _ in range(200):
        num_stages, num_chunks, min_last = source.randint(2, 4), source.randint(1, 3), source.randint(0, 1)
        stage_of = {chunk: chunk % num_stages for chunk in range(num_stages * num_chunks)}
        costs = [*(source.uniform(0.5, 2) for _ in range(len(stage_of) + source.randint(0, 9))), source.uniform(0, 6)]
        pieces = [Segment(place, cost, 0) for place, cost in enumerate(costs)]
        edges = choose_edges(pieces, stage_of, min_last)
        assert edges == sorted(set(edges)) and edges[0] == 0 and edges[-1] <= len(costs) - 1 - min_last
        even = [0, *itertools.accumulate(balance(costs[:-1], costs[-1], len(stage_of), min_last)[:-1])]
        assert max(by_stage(pieces, edges, stage_of, "cost")) <= max(by_stage(pieces, even, stage_of, "cost"))
