"""Parses the `offload` option, and the word "offload" in `sharding`."""

import re

OFFLOADS = ("optimizer", "parameters", "activations")


def words_of(given: object) -> list[str]:
    text = " ".join(map(str, given)) if isinstance(given, list | tuple | set | frozenset) else str(given or "none")
    return re.split(r"[\s,+]+", text.lower().strip())


def read_offload(offload: object, sharding: object) -> tuple[str, ...]:
    """In one order. A word that means nothing is left out, for `offload_problems` to report."""
    words = words_of(offload) + ["optimizer"] * ("offload" in words_of(sharding))
    return tuple(kind for kind in OFFLOADS if kind in words)


def offload_problems(offload: object, stage: str | None) -> list[str]:
    words = words_of(offload)
    if set(words) - {*OFFLOADS, "none", ""}:
        return [f'offload={offload!r} is unknown. It can name {", ".join(OFFLOADS)}, as in "optimizer,activations".']
    if "parameters" in words and stage not in (None, "stage3"):
        return [
            f'offload="parameters" cannot be combined with sharding={stage!r}, which keeps whole weights on the '
            'device through a step. Use "stage3", or leave sharding out.'
        ]
    return []
