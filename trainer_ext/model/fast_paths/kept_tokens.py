"""Moves tensors between a model's full rows and the tokens that its layers compute: real ones, and each one once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from strategies.compat import tree_map_only
from strategies.tensors.host_copy import to_device
from strategies.tensors.lazy_rows import LazyRows, TokenShard
from strategies.tensors.prefixes import SharedTokens, repeat_tokens
from strategies.tensors.token_map import Documents


class KeptTokens:
    """Of one call of a model. Its masks differ by their windows alone, so they all keep these."""

    def __init__(self, documents: Documents, token_shape: tuple[int, int], shared: SharedTokens | None) -> None:
        assert documents.order is not None and documents.host_order is not None
        self.documents = documents
        self.token_shape = token_shape
        self.shared = shared
        self.order = documents.order
        self.host_order = documents.host_order
        self.count = len(documents.host_order)

    def pick(self, tensor: Any) -> Tensor:
        """The kept tokens, as one row, of a tensor that has an entry for each token. Any other stays as it is."""
        rows, length = self.token_shape
        if tensor.ndim < 2 or tensor.shape[0] not in (1, rows) or tensor.shape[1] != length:
            return tensor
        order = self.order if len(tensor) == rows else self.order % length
        return tensor.flatten(0, 1).index_select(0, order)[None]

    def to_rows(self, hidden: Tensor) -> Tensor:
        """(1, tokens, width) to whole rows, with zeros for the tokens that were dropped."""
        if isinstance(hidden, LazyRows):
            return self._to_lazy_rows(hidden)
        rows, length = self.token_shape
        slots = self.order
        values = hidden[0]
        if self.shared is not None:
            slots, tokens = self._slots_and_tokens
            values = repeat_tokens(values, tokens)
        return hidden.new_zeros(rows, length, hidden.shape[-1]).index_put((slots // length, slots % length), values)

    def router_logits_to_rows(self, logits: Any) -> Any:
        """A layer's, which most models flatten. An auxiliary loss then counts a shared token once for each row."""
        if not isinstance(logits, Tensor) or logits.shape[:-1].numel() != self.count:
            return logits
        rows = self.to_rows(logits.reshape(1, self.count, -1))
        return rows.flatten(0, 1) if logits.ndim == 2 else rows

    @functools.cached_property
    def _slots_and_tokens(self) -> Tensor:
        assert self.shared is not None
        return to_device(torch.stack([self.shared.slots, self.shared.tokens]), self.order.device)

    def _to_lazy_rows(self, hidden: LazyRows) -> Tensor:
        """For a rank that has only some of the kept tokens."""
        inner = hidden.share
        if self.shared is None or inner.pick is NotImplemented:
            share = TokenShard(
                self.token_shape,
                lambda own: self.to_rows(inner.join(own)),
                lambda labels: inner.pick(labels.flatten()[self.host_order][None]),
                inner.add_up,
            )
            return LazyRows.of(hidden.own, share)

        # The head will run on this rank's tokens. One may have several labels, so it is repeated for each of its slots.
        own_tokens = inner.pick(torch.arange(self.count, device="cpu")[None])[0]
        is_own = torch.isin(self.shared.tokens, own_tokens)
        own_slots = self.shared.slots[is_own]
        sources = torch.searchsorted(own_tokens, self.shared.tokens[is_own])
        # Any one of a token's repeats can stand for it.
        repeats = torch.empty_like(own_tokens).index_put((sources,), torch.arange(len(sources), device="cpu"))
        sources, repeats = to_device(sources, hidden.device), to_device(repeats, hidden.device)
        share = TokenShard(
            self.token_shape,
            lambda own: self.to_rows(inner.join(own.index_select(1, repeats))),
            lambda labels: labels.flatten()[own_slots][None],
            inner.add_up,
        )
        return LazyRows.of(repeat_tokens(hidden.own[0], sources)[None], share)


class LayerMask:
    """What a layer gets in the end. It is no dataclass, since FSDP2 would search one for tensors in each call."""

    def __init__(self, documents: Documents) -> None:
        self.documents = documents


@dataclass
class DescribedMask:
    """What the model hands its layers in place of a mask."""

    find_in_rows: Callable[[], Documents | None]  # with all padding, for layers that need whole rows
    kept: KeptTokens | None  # None where no token may be left out
    window: int | None
    has_kernel: bool
    picked: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # keeps what has each id

    @functools.cached_property
    def for_rows(self) -> LayerMask:
        documents = self.find_in_rows()
        assert documents is not None
        return LayerMask(replace(documents, window=self.window, has_kernel=self.has_kernel))

    @functools.cached_property
    def for_kept_tokens(self) -> LayerMask:
        assert self.kept is not None
        return LayerMask(replace(self.kept.documents.in_order(), window=self.window, has_kernel=self.has_kernel))

    def pick(self, given: Any) -> Any:
        """A layer's argument, with the kept tokens of whatever has one entry a token, such as a rotary table."""
        if given is None or type(given) is bool:
            return given
        if given is self:
            return self.for_kept_tokens
        if not isinstance(given, Tensor | tuple):
            return tree_map_only(Tensor, self.pick, given)
        if id(given) not in self.picked:  # most layers are given the same ones
            assert self.kept is not None
            picked = tree_map_only(Tensor, self.pick, given) if isinstance(given, tuple) else self.kept.pick(given)
            self.picked[id(given)] = given, picked
        return self.picked[id(given)][1]
