"""Pack short sequences into long ones, and pad them into batches.

Positions restart at each document and there is no attention mask. From that, transformers builds a mask
in which no document sees another.
"""

from collections.abc import Iterable, Iterator

import torch

from recipes.common.rows.formats import IGNORED
from recipes.common.tokens import TokenSequence

# Model types that are tested to build that mask. Others may ignore positions, or carry state past them.
PACKABLE_MODEL_TYPES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "starcoder2",
)

_NUM_OPEN_PACKS = 16


def packed(sequences: Iterable[TokenSequence], max_length: int) -> Iterator[TokenSequence]:
    """Best fit among a few open packs: nearly as tight as sorting, and it works on a stream."""

    def size(pack: TokenSequence) -> int:
        return len(pack["input_ids"])

    packs: list[TokenSequence] = []
    for sequence in sequences:
        packs.sort(key=size, reverse=True)
        pack = next((pack for pack in packs if size(pack) + size(sequence) <= max_length), None)
        if pack is None:
            if len(packs) == _NUM_OPEN_PACKS:
                yield packs.pop(0)
            pack = {"input_ids": [], "labels": [], "position_ids": []}
            packs.append(pack)
        pack["input_ids"] += sequence["input_ids"]
        pack["labels"] += sequence["labels"]
        pack["position_ids"] += range(size(sequence))
    yield from packs


def collate(sequences: list[TokenSequence]) -> dict[str, torch.Tensor]:
    """Pads on the right, where no real token looks, so any token id will do."""
    length = max(len(sequence["input_ids"]) for sequence in sequences)
    rows = []
    for sequence in sequences:
        gap = length - len(sequence["input_ids"])
        row = {"input_ids": sequence["input_ids"] + [0] * gap, "labels": sequence["labels"] + [IGNORED] * gap}
        if "position_ids" in sequence:
            row["position_ids"] = sequence["position_ids"] + list(range(gap))
        else:
            row["attention_mask"] = [1] * (length - gap) + [0] * gap
        rows.append(row)
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
