"""Ulysses: an all-to-all on each side of the model's own attention kernel, which sees whole rows and some heads.

A rank works through its heads in a few batches. While the kernel runs on one, the next batch's inputs arrive and the
last one's outputs leave.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strategies.context.access import Kernel
from strategies.context.exchange import Exchange
from strategies.context.masks import DeferredMask, attend_in_tiles
from strategies.mesh.attention_heads import HeadShare, split_heads
from strategies.mesh.layout import split_evenly
from strategies.modules.overlay import Overlay
from strategies.ops.casts import compute_dtype

# The tensors that a kernel may take, beside its mask.
SINKS = "s_aux"
POSITIONS = "position_ids"
MAX_HEAD_BATCHES = 4
MIN_HEAD_BATCH = 2**15  # heads x tokens. A kernel on fewer would leave much of a GPU idle.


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
        exchange = self.exchange
        own_length = query.shape[2]
        shares = split_heads(int(query.shape[1]), int(key.shape[1]), exchange.group.size)
        queries = [share.query for share in shares]
        keys = [share.key_value for share in shares]
        dtype = compute_dtype(value)  # autocast would cast them next, and half as much is sent
        query = query.to(dtype)
        key = key.to(dtype)
        value = value.to(dtype)
        # Flash attention takes these two for each token, so they were cut with the rest.
        if settings.get(POSITIONS) is not None:
            settings[POSITIONS] = self._whole(settings[POSITIONS])
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = self._whole(mask)
        num_batches = self._count_head_batches(shares, len(query), mask)
        if num_batches > 1:
            attend = functools.partial(_attend, kernel, module, mask, settings)
            return self._in_head_batches(attend, num_batches, shares, query, key, value), None
        rows = self._to_rows(query, queries), self._to_rows(key, keys), self._to_rows(value, keys)
        output = _attend(kernel, module, mask, settings, queries[exchange.group.rank], *rows)
        width = output.shape[-1]
        output = exchange.to_tokens(output.flatten(2), spans_of(queries, width), own_length)
        return output.unflatten(2, (-1, width)), None

    def _count_head_batches(self, shares: list[HeadShare], num_rows: int, mask: Any) -> int:
        """All ranks need batches of one size. A deferred mask gets one, since each would build its tiles again."""
        if not self.exchange.may_overlap or isinstance(mask, DeferredMask):
            return 1
        (num_heads, num_keys), *others = {(len(share.query), len(share.key_value)) for share in shares}
        most = min(MAX_HEAD_BATCHES, num_heads * num_rows * self.exchange.tokens.cut_length // MIN_HEAD_BATCH)
        fitting = (n for n in range(most, 1, -1) if num_heads % n == 0 and (num_keys % n == 0 or n % num_keys == 0))
        return 1 if others else next(fitting, 1)

    def _in_head_batches(
        self, attend: Callable[..., Tensor], count: int, shares: list[HeadShare], *inputs: Tensor
    ) -> Tensor:
        exchange = self.exchange
        own_length = inputs[0].shape[2]
        own = shares[exchange.group.rank]
        queries = [share.query for share in shares]
        keys = [share.key_value for share in shares]
        num_key_batches = math.gcd(count, len(own.key_value))  # several batches may share a key head
        parts = list(map(_head_batches_of, inputs, (queries, keys, keys), (count, num_key_batches, num_key_batches)))
        # All transfers start before the first kernel, in the same order on every rank.
        arriving = []
        for batch in range(count):
            reuses_keys = batch % (count // num_key_batches) > 0
            new = parts[:1] if reuses_keys else parts
            arriving.append([self._start_to_rows(*each[batch * len(each) // count]) for each in new])
        leaving = []
        rows = list[Tensor]()
        size = len(own.query) // count
        for batch, waits in enumerate(arriving):
            rows[: len(waits)] = [wait() for wait in waits]  # the query, and the key and value if they are new
            output = attend(own.query[batch * size : (batch + 1) * size], *rows)
            spans = spans_of(split_evenly(size * len(shares), len(shares)), output.shape[-1])
            leaving.append(exchange.start(output.flatten(2), spans, own_length, to_rows=False))
        # (rows, own tokens, ranks, batches, heads, width), which flattens to the heads in their first order.
        return torch.stack([wait().unflatten(2, (len(shares), size, -1)) for wait in leaving], 3).flatten(2, 4)

    def _whole(self, own: Tensor) -> Tensor:
        return self.exchange.gather(own, self.exchange.tokens.cut_length, own.ndim - 1)

    def _to_rows(self, own: Tensor, heads: list[range]) -> Tensor:
        width = own.shape[-1]
        length = self.exchange.tokens.cut_length
        rows = self.exchange.to_rows(own.transpose(1, 2).flatten(2), spans_of(heads, width), length)
        return rows.unflatten(2, (-1, width)).transpose(1, 2)

    def _start_to_rows(self, own: Tensor, heads: list[range]) -> Callable[[], Tensor]:
        width = own.shape[-1]
        length = self.exchange.tokens.cut_length
        wait = self.exchange.start(own.movedim(-2, 1).flatten(2), spans_of(heads, width), length, to_rows=True)
        return lambda: wait().unflatten(2, (-1, width)).transpose(1, 2)


def _head_batches_of(tensor: Tensor, heads: list[range], count: int) -> list[tuple[Tensor, list[range]]]:
    """For each batch, the heads that all ranks take in it, and which of those are whose."""
    if count == 1:
        return [(tensor, heads)]
    in_batch = split_evenly(tensor.shape[1] // count, len(heads))
    return [(part, in_batch) for part in tensor.unflatten(1, (len(heads), count, -1)).unbind(2)]


def _attend(kernel: Kernel, module: Any, mask: Any, settings: dict[str, Any], heads: range, *rows: Tensor) -> Tensor:
    query, key, value = rows
    local = {"num_key_value_groups": query.shape[1] // key.shape[1]}
    if settings.get(SINKS) is not None:
        settings = settings | {SINKS: settings[SINKS][heads.start : heads.stop]}
        local["sinks"] = settings[SINKS]
    if isinstance(mask, DeferredMask):
        return attend_in_tiles(kernel, Overlay(module, **local), query, key, value, mask, settings)
    return kernel(Overlay(module, **local), query, key, value, mask, **settings)[0]


def spans_of(heads: list[range], width: int) -> list[tuple[int, int]]:
    return [(each.start * width, each.stop * width) for each in heads]
