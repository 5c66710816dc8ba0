"""Assigns attention heads to ranks. Pure arithmetic."""

from typing import NamedTuple

from strategies.mesh.layout import split_evenly


class HeadShare(NamedTuple):
    query: range
    key_value: range
    num_copies: int = 1  # ranks that hold these key-value heads
    is_first_copy: bool = True


def split_heads(num_heads: int, num_kv_heads: int, degree: int) -> list[HeadShare]:
    """Whole key-value groups, unevenly where need be. With too few, ranks share one and split its queries."""
    group = num_heads // num_kv_heads
    if num_kv_heads >= degree:
        return [HeadShare(range(kv.start * group, kv.stop * group), kv) for kv in split_evenly(num_kv_heads, degree)]
    return [
        HeadShare(range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1), len(ranks), copy == 0)
        for kv, ranks in enumerate(split_evenly(degree, num_kv_heads))
        for copy, part in enumerate(split_evenly(group, len(ranks)))
    ]
