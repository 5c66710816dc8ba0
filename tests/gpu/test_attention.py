"""On a GPU, attention takes a few calls however many rows there are. The report's kernel cases check its values."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_calls import counting_kernel_calls
from ranks import GPU, run_ranks

from strategies.ops.attention import attend, has_varlen_attention
from strategies.tensors.token_map import find_documents

pytest.importorskip("triton")
pytestmark = pytest.mark.parity

NUM_ROWS, LENGTH = 32, 40


def count_calls(dtype=torch.bfloat16, widths=(16, 16), window=None, dropout=0.0):
    """Of the variable-length kernel, and of `scaled_dot_product_attention`. Padding is kept."""
    device = torch.device("cuda", 0)
    is_real = torch.arange(LENGTH) < torch.arange(LENGTH, LENGTH - NUM_ROWS, -1)[:, None]
    documents = find_documents(is_real, None, torch.ones_like(is_real), device)
    documents = replace(documents, window=window, has_kernel=has_varlen_attention(device, dtype))
    shapes = (4, widths[0]), (2, widths[0]), (2, widths[1])
    inputs = [torch.randn(NUM_ROWS, heads, LENGTH, width, device=device).to(dtype) for heads, width in shapes]
    with (
        counting_kernel_calls() as calls,
        mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as plain,
    ):
        assert attend(*inputs, documents, None, dropout).isfinite().all()
    return calls["attention"], plain.call_count


def test_there_is_one_call_for_the_texts_and_one_for_the_padding_after_them():
    def count_all():
        return {
            "plain": count_calls(),
            "keys wider than values": count_calls(widths=(24, 16)),
            "an odd width": count_calls(widths=(20, 20)),
            "a window": count_calls(window=4),
            "dropout": count_calls(dropout=0.1),
            "fp32": count_calls(torch.float32),
            "too wide": count_calls(widths=(264, 264)),
        }

    (counts,) = run_ranks(1, count_all, device=GPU)
    assert list(counts.values()) == [(2, 0)] * 3 + [(1, 1)] + [(0, 2)] * 3, counts
