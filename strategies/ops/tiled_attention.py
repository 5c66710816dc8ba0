"""Attention over runs of tokens with `scaled_dot_product_attention`, where the variable-length kernel cannot serve.

A tile is some queries of one run, and the keys that they see. Without a window it is the whole run. A CPU takes the
tiles one by one. A GPU would idle between such calls, so it takes all tiles of like size as one padded batch.
"""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from strategies import compat
from strategies.tensors.host_copy import to_device

_MIN_BLOCK = 256  # queries that share a band of keys, within a window
_MIN_BATCHED_LENGTH = 512  # shorter tiles all share a batch, since their padding costs less than another call


class _Tile(NamedTuple):
    text: int
    queries: range  # positions, counted from the text's start
    keys: range
    needs_mask: bool  # a window cuts it, or it follows a shared prefix, so it is not what `is_causal` means


class _Batch(NamedTuple):
    """Tiles, padded to one size."""

    queries: Tensor  # (tiles, queries): where each lies among all queries
    keys: Tensor  # (tiles, keys), likewise
    is_seen: Tensor | None  # (tiles, 1, queries or 1, keys), or None for a causal mask
    sees_nothing: Tensor | None  # (tiles, 1, queries, 1), for padding that its window has left behind


def attend_to_runs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: Tensor,
    key_lengths: Tensor,
    is_tail: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """All are (tokens, heads, width), and the lengths are on the CPU.

    A text's queries are its last tokens, and a tail's come after all its keys.
    """
    arguments = query, key, value, query_lengths, key_lengths, is_tail, window, scale
    if not torch.compiler.is_compiling():
        return _attend(*arguments, dropout)
    return _attend_outside_graph(*arguments, dropout) if dropout else _operator(*arguments)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: Tensor,
    key_lengths: Tensor,
    is_tail: bool,
    window: int | None,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    runs = tuple(query_lengths.tolist()), tuple(key_lengths.tolist()), is_tail, window
    attend = _one_by_one if query.is_cpu else _in_batches
    return attend(query, key, value, *runs, scale=scale, dropout_p=dropout)


_attend_outside_graph = torch.compiler.disable(_attend)


@functools.lru_cache(maxsize=4)  # the layers ask in turn, for texts and tails, with and without a window
def _tiles(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], is_tail: bool, window: int | None
) -> list[_Tile]:
    """In the order of their queries."""
    tiles = []
    for text, (num_queries, num_keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        queries = range(num_keys, num_keys + num_queries) if is_tail else range(num_keys - num_queries, num_keys)
        if window is None or queries.stop <= window:
            tiles.append(_Tile(text, queries, range(num_keys), needs_mask=not is_tail and queries.start > 0))
            continue
        block_size = max(window, _MIN_BLOCK)
        for start in range(0, num_queries, block_size):
            block = queries[start : start + block_size]
            last_key = min(block.stop, num_keys) - 1
            first_key = min(max(block.start - window + 1, 0), last_key)
            tiles.append(_Tile(text, block, range(first_key, last_key + 1), needs_mask=True))
    return [tile for tile in tiles if tile.queries]


def _is_seen(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    distances = query_positions[..., :, None] - key_positions[..., None, :]
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    is_tail: bool,
    window: int | None,
    **settings: Any,
) -> Tensor:
    tiles = _tiles(query_lengths, key_lengths, is_tail, window)
    settings["enable_gqa"] = query.shape[1] != key.shape[1]
    # Splits, since the backward of each slice would fill a tensor of all tokens.
    blocks = query.split_with_sizes([len(tile.queries) for tile in tiles])
    keys = key.split_with_sizes(key_lengths)
    values = value.split_with_sizes(key_lengths)
    outputs = []
    for tile, block in zip(tiles, blocks, strict=True):
        own_keys, own_values = keys[tile.text], values[tile.text]
        mask = None
        if tile.needs_mask:
            band = slice(tile.keys.start, tile.keys.stop)
            if window is not None:
                own_keys, own_values = own_keys[band], own_values[band]
            query_positions = torch.arange(tile.queries.start, tile.queries.stop, device=query.device)
            mask = _is_seen(query_positions, torch.arange(band.start, band.stop, device=query.device), window)
        output = F.scaled_dot_product_attention(
            block.transpose(0, 1)[None],
            own_keys.transpose(0, 1)[None],
            own_values.transpose(0, 1)[None],
            mask,
            is_causal=mask is None and not is_tail,
            **settings,
        )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs).contiguous()


def _in_batches(query: Tensor, key: Tensor, value: Tensor, *runs: Any, **settings: Any) -> Tensor:
    def gather(tokens: Tensor, places: Tensor) -> Tensor:
        return tokens.index_select(0, places.flatten()).view(*places.shape, *tokens.shape[1:]).transpose(1, 2)

    # With fewer key-value heads, a call in fp32 or with a mask would build all its scores.
    if (num_groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(num_groups, 1), value.repeat_interleave(num_groups, 1)
    batches, slots = _batches(*runs, query.device)
    outputs = []
    with sdpa_kernel(_backends()):
        for batch in batches:
            inputs = gather(query, batch.queries), gather(key, batch.keys), gather(value, batch.keys)
            output = F.scaled_dot_product_attention(*inputs, batch.is_seen, is_causal=batch.is_seen is None, **settings)
            if batch.sees_nothing is not None:
                output = output.masked_fill(batch.sees_nothing, 0)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, slots)


def _backends() -> list[SDPBackend]:
    """Those that the user allows, but not cuDNN, which builds a plan for each new shape."""
    is_allowed = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: True,
    }
    return list(itertools.compress(is_allowed, is_allowed.values()))


@functools.lru_cache(maxsize=4)
def _batches(
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    is_tail: bool,
    window: int | None,
    device: torch.device,
) -> tuple[list[_Batch], Tensor]:
    """Also the slot of each query among the batches' outputs, laid end to end.

    Tiles share a batch if their lengths round up to one power of two, so padding at most doubles a long one.
    """
    query_starts = [0, *itertools.accumulate(query_lengths)]
    key_starts = [0, *itertools.accumulate(key_lengths)]
    by_size = defaultdict(list)
    for tile in _tiles(query_lengths, key_lengths, is_tail, window):
        length = max(len(tile.queries), len(tile.keys), _MIN_BATCHED_LENGTH)
        # Whole texts stay apart from those after a shared prefix, whose mask would cost them the causal kernel.
        by_size[(length - 1).bit_length(), window is None and tile.needs_mask].append(tile)

    batches = []
    filled = []
    for tiles in by_size.values():
        query_positions, is_query = _padded([tile.queries for tile in tiles])
        key_positions, is_key = _padded([tile.keys for tile in tiles])
        query_offsets = [query_starts[tile.text + (not is_tail)] - key_lengths[tile.text] for tile in tiles]
        queries = query_positions + torch.tensor(query_offsets, device="cpu")[:, None]
        keys = key_positions + torch.tensor([key_starts[tile.text] for tile in tiles], device="cpu")[:, None]
        filled.append(queries.where(is_query, query_starts[-1]).flatten())

        is_seen = sees_nothing = None
        if any(tile.needs_mask for tile in tiles):
            is_seen = _is_seen(to_device(query_positions, device), to_device(key_positions, device), window)
            is_seen = (is_seen & to_device(is_key, device)[:, None])[:, None]
            # Kernels disagree on a query that sees nothing. It is shown everything, and its output is zeroed.
            sees_nothing = ~is_seen.any(-1, keepdim=True)
            is_seen |= sees_nothing
        elif is_tail:
            is_seen = to_device(is_key, device)[:, None, None]
        # Padding reads the tokens that follow. No real query sees it, and its own outputs are dropped.
        places = to_device(queries % query_starts[-1], device), to_device(keys % key_starts[-1], device)
        batches.append(_Batch(*places, is_seen, sees_nothing))
    return batches, to_device(torch.cat(filled).argsort()[: query_starts[-1]], device)


def _padded(ranges: list[range]) -> tuple[Tensor, Tensor]:
    """Each range counted on to the length of the longest, and which of those numbers are its own."""
    starts, stops = torch.tensor([(each.start, each.stop) for each in ranges], device="cpu").T
    numbers = starts[:, None] + torch.arange(max(map(len, ranges)), device="cpu")
    return numbers, numbers < stops[:, None]


@torch.library.custom_op("trainer_ext::attend_to_runs", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: Tensor,
    key_lengths: Tensor,
    is_tail: bool,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """A compiler would unroll the loop for each batch anew."""
    return _attend(query, key, value, query_lengths, key_lengths, is_tail, window, scale)


@torch.library.custom_op("trainer_ext::attend_to_runs_backward", mutates_args=())
def _backward_operator(
    grad: Tensor, saved: list[Tensor], is_tail: bool, window: int | None, scale: float | None
) -> list[Tensor]:
    with compat.autograd_inside_operator():
        query, key, value = [each.detach().requires_grad_() for each in saved[:3]]
        output = _attend(query, key, value, saved[3], saved[4], is_tail, window, scale)
        return [each.contiguous() for each in torch.autograd.grad(output, (query, key, value), grad)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_operator.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_backward_operator.register_fake(lambda grad, saved, *_: [each.new_empty(each.shape) for each in saved[:3]])
_operator.register_autograd(
    lambda ctx, grad: (*_backward_operator(grad, list(ctx.saved_tensors), *ctx.settings), *[None] * 5),
    setup_context=_save,
)
