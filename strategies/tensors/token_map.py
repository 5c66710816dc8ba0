"""Which of a micro-batch's tokens the layers hold, and which of them see each other.

Between the first layer and the last, a rank may hold a subset of the tokens, laid end to end: the documents, then
any padding after them that is kept, then any before them. A document may leave out a beginning that another one holds
(`prefixes.py`). Context parallelism splits each row of what that leaves, and sequence parallelism what is left then.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies.tensors.host_copy import to_device


class TokenMap:
    """One for each model."""

    whole_shape: tuple[int, ...] = ()  # (batch, length) of the micro-batch in the layers now
    shape: tuple[int, ...] = ()  # of a context rank's part of it
    cut_length = 0  # of the whole rows, while a layer runs on such a part
    are_split = False  # among ranks, so a layer cannot tell these from its input

    def enter(self, shape: tuple[int, ...]) -> None:
        self.whole_shape = self.shape = tuple(shape)

    @property
    def num_tokens(self) -> int:
        return self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class Runs:
    """Runs of tokens, end to end."""

    lengths: Tensor  # on the CPU
    edges: Tensor  # on the device
    total: int
    # At least 2. FlashAttention takes a bound of 1 for decoding, and then expects exactly one query in every run.
    max_length: int

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> Self:
        edges = to_device(F.pad(lengths.cumsum(0), (1, 0)).int(), device)
        return cls(lengths, edges, int(lengths.sum()), max(int(lengths.max()), 2))


@dataclass(frozen=True)
class Documents:
    """Stands for a causal attention mask. A token sees those of its document up to itself, within `window`.

    Padding after a document sees the document, and padding before one sees nothing.
    """

    texts: Runs
    tails: Runs  # the padding after each text
    order: Tensor | None  # the place of each token among the rows', or None if they lie in this order already
    window: int | None = None
    has_kernel: bool = False
    host_order: Tensor | None = None  # `order`, on the CPU
    # Where texts share their beginnings, `texts` has only the tokens that each one owns. These have whole texts.
    keys: Runs | None = None
    key_tokens: Tensor | None = None  # where each lies among the tokens of `texts`

    def in_order(self) -> Self:
        return replace(self, order=None, host_order=None)


def has_plain_padding(is_real: Tensor, document_ids: Tensor | None) -> bool:
    """Some token is real, and no padding lies between a row's real tokens. Packed rows have none at all."""
    if is_real.all():
        return True
    num_starts = is_real[:, 0].int() + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
    return document_ids is None and int(num_starts.max()) == 1


def find_documents(
    is_real: Tensor, document_ids: Tensor | None, is_kept: Tensor, device: torch.device
) -> Documents | None:
    """From (rows, length) tensors on the CPU. None unless their padding is plain."""
    if not has_plain_padding(is_real, document_ids):
        return None
    if document_ids is not None:
        is_first = F.pad(document_ids.diff(dim=1) != 0, (1, 0), value=True).flatten()
        lengths = F.pad(is_first.nonzero()[:, 0], (0, 1), value=len(is_first)).diff()
        return Documents(Runs.of(lengths, device), Runs.of(torch.zeros_like(lengths), device), None)
    is_started = is_real.cumsum(1) > 0
    is_tail = is_started & ~is_real & (is_kept.flip(1).cumsum(1).flip(1) > 0)  # up to the last that is kept
    has_text = is_real.any(1)
    texts, tails = (Runs.of(part.sum(1)[has_text], device) for part in (is_real, is_tail))
    order = torch.cat([part.flatten().nonzero()[:, 0] for part in (is_real, is_tail, is_kept & ~is_started)])
    if is_real.all():
        return Documents(texts, tails, None)
    return Documents(texts, tails, to_device(order, device), host_order=order)
