"""Causal attention over `Documents`, with no length x length mask.

On a GPU it is torch's variable-length kernel, which is FlashAttention. What that cannot take runs in tiles.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import compat
from strategies.ops.casts import compute_dtype
from strategies.ops.tiled_attention import attend_to_runs
from strategies.tensors.prefixes import repeat_tokens, share_prefixes
from strategies.tensors.token_map import Documents, Runs, find_documents
from strategies.trials.harness import calls_foreign_code
from strategies.trials.kernels import kernel_trial

# Takes the queries, keys and values as (tokens, heads, width), and then the runs of the queries and of the keys.
VarlenKernel = Callable[[Tensor, Tensor, Tensor, Runs, Runs], Tensor]

_MAX_FLASH_WIDTH = 256
calls_foreign_code(compat.varlen_attention)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    scale: float | None,
    dropout: float = 0.0,
    kernel: VarlenKernel | None = None,
) -> Tensor:
    """Takes (rows, heads, length, width), and returns (rows, length, heads, width).

    `kernel` is a model's own flash attention, which has its own settings, and under which padding sees nothing.
    """
    num_rows, _, length, _ = query.shape
    dtype = compute_dtype(value)
    query, key, value = [each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value)]

    # Padding is never a key. It is a query only after a text, where it sees that text.
    order = documents.order
    num_keys = documents.texts.total
    num_queries = num_keys + (0 if kernel else documents.tails.total)
    if order is not None:
        query = query.index_select(0, order[:num_queries])
        key = key.index_select(0, order[:num_keys])
        value = value.index_select(0, order[:num_keys])
    elif num_keys < num_rows * length:  # even a slice of everything has a backward that copies
        query = query[:num_queries]
        key = key[:num_keys]
        value = value[:num_keys]
    if documents.key_tokens is not None:
        key = repeat_tokens(key, documents.key_tokens)
        value = repeat_tokens(value, documents.key_tokens)

    if kernel is not None:
        output = kernel(query, key, value, documents.texts, documents.keys or documents.texts)
    elif num_queries == num_keys:
        output = _attend_to_texts(query, key, value, documents, None, scale, dropout)
    else:
        in_texts = _attend_to_texts(query[:num_keys], key, value, documents, None, scale, dropout)
        in_tails = _attend_to_texts(query[num_keys:], key, value, documents, documents.tails, scale, dropout)
        output = torch.cat([in_texts, in_tails])

    if order is not None:
        output = output.new_zeros(num_rows * length, *output.shape[1:]).index_copy(0, order[:num_queries], output)
    elif num_queries < num_rows * length:
        output = F.pad(output, (0, 0, 0, 0, 0, num_rows * length - num_queries))
    return output.view(num_rows, length, *output.shape[1:])


def _attend_to_texts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    tails: Runs | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """The queries are the texts' own, or those of `tails`. All are (tokens, heads, width)."""
    keys = documents.keys or documents.texts
    window = documents.window
    is_tail = tails is not None
    queries = documents.texts if tails is None else tails
    # The kernel lines a window up with the last query and the last key, and a tail lies beyond its keys.
    if documents.has_kernel and not dropout and not (is_tail and window) and _fits_flash(query, value):
        # (keys to the left, keys to the right), where -1 is all of them.
        span = (-1, -1) if is_tail else (window - 1 if window else -1, 0)
        return _flash(query, key, value, queries, keys, scale, span)
    return attend_to_runs(query, key, value, queries.lengths, keys.lengths, is_tail, window, scale, dropout)


def _fits_flash(query: Tensor, value: Tensor) -> bool:
    """A user may rule it out with `sdpa_kernel`, as for second derivatives, which it doesn't have."""
    is_allowed = torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled()
    return is_allowed and query.dtype.itemsize == 2 and max(query.shape[-1], value.shape[-1]) <= _MAX_FLASH_WIDTH


def _flash(
    query: Tensor, key: Tensor, value: Tensor, queries: Runs, keys: Runs, scale: float | None, span: tuple[int, int]
) -> Tensor:
    """Zeros widen the heads to what the kernel takes: one width for keys and values, in multiples of 16 bytes."""
    value_width = value.shape[-1]
    width = -(-max(query.shape[-1], value_width) // 8) * 8
    if width > 192:  # some GPUs have no backward for the widths from there to 224
        width = _MAX_FLASH_WIDTH
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    # The kernel loads 16 bytes at a time, and doesn't check that a view's strides allow it.
    query, key, value = [
        each.contiguous() if each.shape[-1] == width else F.pad(each, (0, width - each.shape[-1]))
        for each in (query, key, value)
    ]
    sizes = queries.edges, keys.edges, queries.max_length, keys.max_length
    output = compat.varlen_attention(query, key, value, *sizes, scale=scale, window_size=span)
    return output if value_width == width else output[..., :value_width]


@kernel_trial("torch's variable-length attention", tolerance=2e-2)
def has_varlen_attention(random: Callable[..., Tensor]) -> list[tuple[Tensor, Tensor]]:
    """With grouped keys, and rows that have one pad on the right, some on the left and none. Two share a prefix."""
    inputs = [random(3, heads, 12, 32).requires_grad_() for heads in (4, 2, 2)]
    grad = random(3, 12, 4, 32)
    positions = torch.arange(12)
    is_real = torch.stack([positions < 11, positions >= 3, positions >= 0])
    documents = find_documents(is_real, None, torch.ones_like(is_real), grad.device)
    assert documents is not None
    ids = torch.stack([positions, positions, positions.clamp(max=8)])
    shared = share_prefixes(documents, ids, positions.expand_as(ids))
    assert shared is not None

    @torch.enable_grad()
    def results(documents: Documents, has_kernel: bool) -> list[Tensor]:
        output = attend(inputs[0], inputs[1], inputs[2], replace(documents, has_kernel=has_kernel), 0.2)
        return [output, *torch.autograd.grad(output, inputs, grad)]

    cases = [replace(each, window=window) for each in (documents, shared.documents) for window in (None, 8)]
    return [pair for each in cases for pair in zip(results(each, True), results(each, False), strict=True)]
