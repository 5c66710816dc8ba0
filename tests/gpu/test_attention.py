"""On a GPU, attention takes a few calls however many rows there are. The report's kernel cases check its values."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_calls import counting_kernel_calls
from parity import Script, assert_alike, assert_same_updates, text_rows, tiny_model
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


def test_rows_that_share_a_prefix_take_one_call_in_each_layer(tmp_path):
    (stem,) = text_rows(1, lengths=(20, 21))
    rows = [dict.fromkeys(row, stem["input_ids"] + row["input_ids"]) for row in text_rows(6, seed=1)]
    model = functools.partial(tiny_model, "qwen2", num_hidden_layers=2, use_sliding_window=True, sliding_window=9)
    args = {"bf16": True, "per_device_train_batch_size": 6, "max_steps": 1}
    script = Script(functools.partial(model, max_window_layers=1), rows, args, micro_batches=1)

    def train(trainer):
        with counting_kernel_calls() as calls:
            trainer.train()
        assert (calls["attention"], calls["attention backward"]) == (2, 2) and calls["fused loss"]
        assert trainer.state.log_history[0]["tokens/computed_share"] < 0.5

    (want,) = run_ranks(1, script.outcome, None, tmp_path / "upstream", device=GPU)
    (got,) = run_ranks(1, script.but(run=train).outcome, {}, tmp_path / "ours", device=GPU)
    assert_alike(got["logs"], want["logs"], 1e-2)
    assert_same_updates(tmp_path / "ours", tmp_path / "upstream", 5e-2)
