"""The index of boxes, as pure functions."""

import random

import pytest
import torch

from benchmarks.checkpoints import simulate
from trainer_ext.weights.index import Index, box_at


def test_the_check_of_a_tiling_agrees_with_counting_elements():
    chance, verdicts = random.Random(0), []
    for _ in range(500):
        shape = [chance.randint(1, 3) for _ in range(chance.randint(0, 3))]
        boxes = [([0] * len(shape), list(shape))]
        for _ in range(chance.randint(0, 5) if shape else 0):
            (offsets, sizes), dim = chance.choice(boxes), chance.randrange(len(shape))
            boxes.append((list(offsets), list(sizes)))
            sizes[dim] = chance.randint(0, sizes[dim])
            boxes[-1][0][dim] += sizes[dim]
            boxes[-1][1][dim] -= sizes[dim]
        if chance.random() < 0.5:  # a moved box leaves the count of elements as it was
            offsets, sizes = chance.choice(boxes)
            offsets[:] = [chance.randint(0, full - size) for full, size in zip(shape, sizes, strict=True)]
        counts = torch.zeros(shape)
        for box in boxes:
            counts[box_at(*box)] += 1
        index = Index([{"tensors": {"w": {"shape": shape, "dtype": "F32", "cut": 0}}, "cuts": {0: [boxes]}}])
        verdicts.append(bool((counts == 1).all()))
        if verdicts[-1]:
            index.check()
        else:
            with pytest.raises(ValueError, match="overlap or leave a gap"):
                index.check()
    assert 20 < sum(verdicts) < 480


def test_the_index_grows_with_tensors_plus_ranks(tmp_path):
    def size(num_layers, num_ranks):
        return simulate(tmp_path, num_layers, num_ranks).index_bytes

    assert size(8, 16) - size(2, 16) == size(8, 4) - size(2, 4)
