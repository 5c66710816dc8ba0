import itertools
import random

import torch
import torch.distributed as dist
from ranks import run_ranks

from strategies.mesh.attention_heads import split_heads
from strategies.mesh.collectives import GlooGroup, Group
from strategies.parameters.placements import Span, Split, cut_pieces
from strategies.pipeline.balance import balance


def test_pieces_describe_what_spans_and_sharding_leave():
    source = random.Random(0)
    for _ in range(300):
        shape = torch.Size(source.randint(4, 11) for _ in range(source.randint(1, 3)))
        dim, num_shards = source.randrange(len(shape)), source.randint(1, 6)
        edges = sorted(source.sample(range(shape[dim] + 1), 4))
        spans = tuple(Span(start, stop - start) for start, stop in (edges[:2], edges[2:]))
        whole = torch.arange(shape.numel()).view(shape)
        shards = torch.cat([whole.narrow(dim, span.start, span.length) for span in spans], dim).chunk(num_shards)
        for index in range(num_shards):
            pieces = cut_pieces(shape, [Split(dim, spans)], index, num_shards)
            assert sum(whole[p.full].numel() for p in pieces) == (shards[index].numel() if index < len(shards) else 0)
            assert all(torch.equal(shards[index][piece.local], whole[piece.full]) for piece in pieces)


def test_every_query_head_goes_to_one_rank_with_its_key_value_head():
    for num_kv_heads, group in itertools.product(range(1, 9), range(1, 7)):
        for degree in range(1, num_kv_heads * group + 1):
            shares = split_heads(num_kv_heads * group, num_kv_heads, degree)
            assert len(shares) == degree
            assert [head for share in shares for head in share.query] == list(range(num_kv_heads * group))
            assert [kv for s in shares if s.is_first_copy for kv in s.key_value] == list(range(num_kv_heads))
            for share in shares:
                assert {head // group for head in share.query} == set(share.key_value)
                assert share.num_copies == sum(other.key_value == share.key_value for other in shares)


def test_the_balance_is_the_best_cut():
    source = random.Random(0)
    for _ in range(100):
        costs = [source.uniform(0.5, 2) for _ in range(source.randint(2, 9))]
        head, num_chunks = source.uniform(0, 6), source.randint(2, min(4, len(costs)))

        def score(edges, costs=costs, head=head):
            loads = [sum(costs[start:stop]) for start, stop in itertools.pairwise([0, *edges, len(costs)])]
            return sum(load**2 for load in loads[:-1]) + (loads[-1] + head) ** 2

        best = min(map(score, itertools.combinations(range(1, len(costs) + 1), num_chunks - 1)))
        counts = balance(costs, head, num_chunks)
        assert sum(counts) == len(costs)
        assert score(list(itertools.accumulate(counts[:-1]))) <= best * (1 + 1e-9)


def test_the_head_counts_in_the_balance():
    assert balance([1] * 8, 0, 2) == [4, 4]
    assert balance([1] * 8, 2, 2) == [5, 3]
    assert balance([1] * 6, 6, 2) == [6, 0]
    assert balance([1] * 6, 6, 2, min_last=1) == [5, 1]


def test_send_recv_collectives_equal_the_native_ones():
    def compare():
        dist.init_process_group("gloo")
        ours, native = GlooGroup(dist.group.WORLD), Group(dist.group.WORLD)
        own = torch.arange(6.0 * ours.size).view(-1, 2) * (ours.rank + 1)
        total = own / (ours.rank + 1) * sum(range(1, ours.size + 1))
        for group in (ours, native):
            gathered = group.all_gather(own).wait().tensor_split(ours.size)
            assert all(torch.equal(part * (ours.rank + 1), own * (rank + 1)) for rank, part in enumerate(gathered))
            assert torch.allclose(group.reduce_scatter(own).wait(), total.tensor_split(ours.size)[ours.rank])
            assert torch.allclose(group.all_reduce(own.clone()).wait(), total)
        return ours.any([ours.rank == 1, False])

    for size in (2, 3):
        assert run_ranks(size, compare) == [[True, False]] * size
