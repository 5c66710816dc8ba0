"""Ulysses: an all-to-all on each side of the model's own attention kernel, which sees whole rows and some heads."""

from typing import Any

from torch import Tensor

from strategies.context.access import Kernel
from strategies.context.exchange import Exchange
from strategies.context.masks import DeferredMask, attend_in_tiles
from strategies.ops.casts import compute_dtype
from strategies.ops.heads import split_heads
from strategies.overlay import Overlay

SINKS, POSITIONS = "s_aux", "position_ids"  # the tensors that a kernel may take, beside its mask


class Ulysses:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange

    @property
    def is_on(self) -> bool:
        return self.exchange.tokens.cut_length > 0

    def __call__(
        self, kernel: Kernel, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> tuple[Tensor, None]:
        """Takes (rows, heads, own tokens, width), and returns (rows, own tokens, heads, width)."""
        exchange, own_length = self.exchange, query.shape[2]
        shares = split_heads(int(query.shape[1]), int(key.shape[1]), exchange.group.size)
        queries, keys = [share.query for share in shares], [share.key_value for share in shares]
        dtype = compute_dtype(value)  # autocast would cast them next, and half as much is sent
        query = self._to_rows(query.to(dtype), queries)
        key, value = self._to_rows(key.to(dtype), keys), self._to_rows(value.to(dtype), keys)

        own, local = queries[exchange.group.rank], {"num_key_value_groups": query.shape[1] // key.shape[1]}
        if settings.get(SINKS) is not None:
            local["sinks"] = settings[SINKS] = settings[SINKS][own.start : own.stop]
        # Flash attention takes these two for each token, so they were cut with the rest.
        if settings.get(POSITIONS) is not None:
            settings[POSITIONS] = self._whole(settings[POSITIONS])
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = self._whole(mask)
        if isinstance(mask, DeferredMask):
            output = attend_in_tiles(kernel, Overlay(module, **local), query, key, value, mask, settings)
        else:
            output = kernel(Overlay(module, **local), query, key, value, mask, **settings)[0]
        width = output.shape[-1]
        output = exchange.to_tokens(output.flatten(2), spans_of(queries, width), own_length)
        return output.unflatten(2, (-1, width)), None

    def _whole(self, own: Tensor) -> Tensor:
        return self.exchange.gather(own, self.exchange.tokens.cut_length, own.ndim - 1)

    def _to_rows(self, own: Tensor, heads: list[range]) -> Tensor:
        width, length = own.shape[-1], self.exchange.tokens.cut_length
        rows = self.exchange.to_rows(own.transpose(1, 2).flatten(2), spans_of(heads, width), length)
        return rows.unflatten(2, (-1, width)).transpose(1, 2)


def spans_of(heads: list[range], width: int) -> list[tuple[int, int]]:
    return [(each.start * width, each.stop * width) for each in heads]
