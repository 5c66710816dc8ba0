"""The index arithmetic of the width split, against brute force."""

import random

import pytest
import torch
import torch.nn.functional as F

from strategies.conv.geometry import SlidingKernel, halos, runs
from strategies.mesh.layout import split_evenly


def cases(count=1500):
    """A window, a width and a number of ranks such that each rank has an input and an output column."""
    draw = random.Random(0).randint
    for _ in range(count):
        window = SlidingKernel(draw(1, 8), draw(1, 5), draw(1, 4), draw(0, 9), draw(0, 9))
        width, num_ranks = draw(1, 60), draw(1, 6)
        if min(width, window.output_width(width)) >= num_ranks:
            yield window, width, num_ranks


def taps(window, output):
    return [output * window.stride - window.left + tap * window.dilation for tap in range(window.size)]


def test_every_column_that_an_output_reads_is_its_ranks_own_or_in_one_halo():
    for window, width, num_ranks in cases():
        found, owned = halos(window, width, num_ranks), split_evenly(width, num_ranks)
        assert len({(halo.owner, halo.reader) for halo in found}) == len(found)
        assert all(halo.columns and set(halo.columns) <= set(owned[halo.owner]) for halo in found)
        for rank, outputs in enumerate(split_evenly(window.output_width(width), num_ranks)):
            borrowed = [halo for halo in found if halo.reader == rank]
            assert all(halo.outputs and set(halo.outputs) <= set(outputs) for halo in borrowed)
            for output in outputs:
                sources = [owned[rank], *(halo.columns for halo in borrowed if output in halo.outputs)]
                for column in taps(window, output):
                    assert sum(column in source for source in sources) == (0 <= column < width)


def test_a_frame_lands_on_the_ranks_outputs():
    for window, width, num_ranks in cases():
        shares = zip(split_evenly(width, num_ranks), split_evenly(window.output_width(width), num_ranks), strict=True)
        for columns, outputs in shares:
            padding, before, after = window.frame(columns, outputs)
            local = SlidingKernel(window.size, window.stride, window.dilation, padding, padding)
            assert min(padding, before, after) >= 0
            assert local.output_width(len(columns)) == before + len(outputs) + after
            assert [columns.start + tap for tap in taps(local, before)] == taps(window, outputs[0])


@pytest.mark.parametrize(("size", "stride", "halo_widths"), [(1, 1, []), (3, 1, [1, 1]), (3, 2, [1]), (7, 2, [2, 3])])
def test_a_resnets_layers_send_only_their_halos_and_crop_nothing(size, stride, halo_widths):
    window = SlidingKernel(size, stride, 1, size // 2, size // 2)
    assert [len(halo.columns) for halo in halos(window, 64, 2)] == halo_widths
    for columns, outputs in zip(split_evenly(64, 2), split_evenly(64 // stride, 2), strict=True):
        assert window.frame(columns, outputs) == (size // 2, 0, 0)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_output_width_is_torchs(ceil_mode):
    for window, width, _ in cases(400):
        padding = min(window.left, window.size // 2)
        pool = SlidingKernel(window.size, window.stride, window.dilation, padding, padding)
        if width + 2 * padding >= pool.extent:
            pooled = F.max_pool1d(torch.zeros(1, width), pool.size, pool.stride, padding, pool.dilation, ceil_mode)
            assert pool.output_width(width, ceil_mode) == pooled.shape[-1]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_runs_spell_the_padded_map(mode):
    for window, width, num_ranks in cases(400):
        left, right = min(window.left, width - 1), min(window.right, width - 1)
        columns = torch.arange(1.0, width + 1)
        strips, spelled = columns.tensor_split(num_ranks), []
        for part in split_evenly(left + width + right, num_ranks):
            for owner, start, length in runs(range(part.start - left, part.stop - left), width, num_ranks, mode):
                spelled += [0] * length if owner is None else strips[owner][start : start + length].tolist()
        assert spelled == F.pad(columns[None], (left, right), mode)[0].tolist()
