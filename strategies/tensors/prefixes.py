"""Finds the tokens that several texts of a micro-batch begin with, so that the layers compute them once.

In a causal model, equal tokens at equal positions, with equal tokens before them, have equal hidden states. So the
layers need only hold the nodes of a trie. Once the texts are sorted, each has its longest common prefix with the one
before it. It borrows those nodes and owns the rest, which makes one run of queries for each text. That run's keys are
the whole text, so attention is causal with the last query lined up with the last key.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from strategies.tensors.host_copy import to_device
from strategies.tensors.token_map import Documents, Runs

# Sharing costs a copy of every text's keys and values, and a mask where there is no variable-length kernel.
MIN_PREFIX = 8  # tokens
_MIN_SHARE = 1 / 16  # of a text, for its prefix; of all real tokens, for all prefixes together


@dataclass(frozen=True)
class SharedTokens:
    """`documents` holds each distinct token once. A slot is a place among the rows', counted row after row."""

    documents: Documents
    shape: torch.Size  # of the rows
    slots: Tensor  # on the CPU: those that the layers give a value for
    tokens: Tensor  # on the CPU: which of the layers' tokens each of those slots gets


def share_prefixes(documents: Documents, ids: Tensor, positions: Tensor) -> SharedTokens | None:
    """`ids` and `positions` are (rows, length), on the CPU. None where too little is shared to pay for it."""
    lengths = documents.texts.lengths.numpy()
    if len(lengths) < 2:
        return None
    order = np.arange(ids.numel()) if documents.host_order is None else documents.host_order.numpy()
    real, padding = np.split(order, [documents.texts.total])
    edges = lengths.cumsum()[:-1]
    # One number for each token and its position.
    texts = np.split((positions.long().numpy() << 32 | ids.numpy()).ravel()[real], edges)
    borrowed = _borrowed_prefixes(texts)
    if sum(count for _, _, count in borrowed) < _MIN_SHARE * len(real):
        return None

    is_own = np.ones(len(real), dtype=bool)
    own_flags = np.split(is_own, edges)  # views, as `paths` are
    for text, _, count in borrowed:
        own_flags[text][:count] = False
    nodes = is_own.cumsum() - 1
    paths = np.split(nodes, edges)
    for text, lender, count in borrowed:  # a lender's path is complete by now
        paths[text][:count] = paths[lender][:count]

    device = documents.texts.edges.device
    own_lengths = torch.from_numpy(np.array([flags.sum() for flags in own_flags]))
    host_order = torch.from_numpy(np.concatenate([real[is_own], padding]))
    distinct = replace(
        documents,
        texts=Runs.of(own_lengths, device),
        keys=documents.texts,
        key_tokens=to_device(torch.from_numpy(nodes), device),
        order=to_device(host_order, device),
        host_order=host_order,
    )
    tokens = np.concatenate([nodes, np.arange(distinct.texts.total, len(host_order))])
    return SharedTokens(distinct, ids.shape, torch.from_numpy(order), torch.from_numpy(tokens))


def _borrowed_prefixes(texts: list[np.ndarray]) -> list[tuple[int, int, int]]:
    """(text, lender, number of tokens). A lender that borrows too comes before the texts that it lends to."""
    if len({text[:MIN_PREFIX].tobytes() for text in texts}) == len(texts):  # the usual batch, with nothing to share
        return []
    borrowed = []
    for lender, text in itertools.pairwise(sorted(range(len(texts)), key=lambda index: texts[index].tobytes())):
        # A text keeps its last token, so that no run of queries is empty.
        limit = min(len(texts[lender]), len(texts[text]) - 1)
        differences = np.flatnonzero(texts[lender][:limit] != texts[text][:limit])
        count = int(differences[0]) if len(differences) else limit
        if count >= max(MIN_PREFIX, _MIN_SHARE * len(texts[text])):
            borrowed.append((text, lender, count))
    return borrowed


def repeat_tokens(tokens: Tensor, index: Tensor) -> Tensor:
    """`index_select` along the first dim. Backward adds many rows into one, which would lose too much in 16 bits."""
    if tokens.dtype.itemsize > 2 or not tokens.requires_grad:
        return tokens.index_select(0, index)
    return tokens.float().index_select(0, index).to(tokens.dtype)


def merge_equal_labels(targets: Tensor, shared: SharedTokens, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Of the slots that have one token and one label, the first keeps the label, and gets their number as its weight.

    `targets` is (rows, length), on the CPU. A token where texts branch has several labels, and keeps a slot for each.
    """
    slots = shared.slots.numpy()
    labels = targets.long().numpy().ravel()[slots]
    has_label = labels != ignore_index
    pairs = shared.tokens.numpy()[has_label] << 32 | labels[has_label]
    _, firsts, counts = np.unique(pairs, return_index=True, return_counts=True)
    weights = np.zeros(targets.numel(), dtype=np.int64)
    weights[slots[has_label][firsts]] = counts
    counted = torch.from_numpy(weights).view(targets.shape)
    return targets.where(counted > 0, ignore_index), counted
