"""The arithmetic of expert parallelism, as seeded properties."""

import collections
import math
import random

import pytest

from strategies.expert.shares import share_experts
from strategies.mesh.layout import RANK_ORDERS, Layout
from trainer_ext.config.options import ParallelOptions, divisors


def test_the_experts_see_every_rank_once_and_stay_within_a_stage():
    draw = random.Random(0)
    for _ in range(200):
        degrees = {axis: draw.choice([1, 1, 2, 3, 4]) for axis in Layout.declared_axes()}
        degree = draw.choice(divisors(math.prod(degrees.values()) // degrees["pipeline"]))
        dense = Layout(**degrees, order=draw.choice(RANK_ORDERS), expert=degree)
        layout, ranks = dense.of_experts(), range(dense.world_size)
        assert layout.world_size == dense.world_size
        assert [layout.rank_at(**layout.coordinates(rank)) for rank in ranks] == list(ranks)
        assert all(layout.coordinates(rank)["pipeline"] == dense.coordinates(rank)["pipeline"] for rank in ranks)
        # A process group numbers its ranks in the world's order.
        group = [layout.rank_at(expert=place) for place in range(degree)]
        assert group == sorted(group)
        assert dense.experts_span_replicas == (len(set(map(dense.replica_of, group))) > 1)


def test_neighbours_share_the_experts():
    layout = Layout(data=2, sharding=2, tensor=2, expert=4).of_experts()
    assert [layout.coordinates(rank)["expert"] for rank in range(8)] == [0, 1, 2, 3] * 2
    assert (layout.data, layout.sharding, layout.tensor) == (2, 1, 1)


def test_ranks_take_turns_at_the_experts_that_are_left_over():
    draw = random.Random(0)
    for _ in range(200):
        degree = draw.randint(2, 12)
        num_experts, held = draw.randint(degree, 70), collections.Counter()
        for layer in range(draw.randint(1, 30)):
            shares = share_experts(num_experts, degree, layer)
            assert [expert for share in shares for expert in share] == list(range(num_experts))
            held.update(dict(enumerate(map(len, shares))))
            assert max(held.values()) - min(held.values()) <= 1


def test_the_degree_must_divide_a_stage():
    with pytest.raises(ValueError, match=r"in a pipeline stage, which is 4\. It can be 1, 2 or 4"):
        ParallelOptions(expert_parallel_degree=8, pipeline_parallel_degree=2).resolve(8)
