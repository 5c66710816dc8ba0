"""A rank's heads in batches, whose all-to-alls overlap with the kernel."""

import pytest
from families import small
from parity import CP2, Script, compare_all, packed

from strategies.context import attention

pytestmark = pytest.mark.parity


class InHeadBatches(Script):
    """However short the rows are. It returns how many batches were taken."""

    def outcome(self, layout, folder):
        attention.MIN_HEAD_BATCH, counts, own = 1, set(), attention.Ulysses._in_head_batches
        attention.Ulysses._in_head_batches = lambda *args: (counts.add(args[2]), own(*args))[1]
        outcome = super().outcome(layout, folder)
        attention.Ulysses._in_head_batches = own
        assert layout is None or counts == {self.count}, counts
        return outcome


def in_batches(count, family, heads, keys, args=None, **changes):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": keys}
    script = InHeadBatches(**vars(small(family, args, **sizes, **changes)))
    script.count = count
    return script


def test_any_ratio_of_keys_to_head_batches(tmp_path):
    scripts = {
        "a key for two batches": in_batches(4, "llama", 8, 4, {"activation_checkpointing": True}),
        "one key for all ranks": in_batches(3, "llama", 6, 1, hidden_size=48),
        "two keys a batch, and sinks": in_batches(4, "gpt_oss", 16, 16),
        "packed": in_batches(2, "qwen3", 4, 2),
    }
    scripts["packed"].extras = {"data_collator": packed}
    compare_all(scripts, [CP2], tmp_path, ranks=2)
