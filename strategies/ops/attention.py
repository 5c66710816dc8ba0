"""Causal attention over `Documents`, with no length x length mask.

On a GPU it is torch's variable-length kernel. Elsewhere each document gets a call of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import compat
from strategies.ops.casts import compute_dtype
from strategies.ops.kernel_trials import kernel_trial
from strategies.ops.token_map import Documents, Runs, find_documents

_MIN_BLOCK = 256  # queries that share a band of keys, within a window


def attend(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Takes (rows, heads, length, width), and returns (rows, length, heads, width)."""
    token_shape, dtype, order = (query.shape[0], query.shape[2]), compute_dtype(value), documents.order
    texts, tails = documents.texts, documents.tails
    query, key, value = (each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value))
    num_tokens, num_seeing = query.shape[0], texts.total + tails.total
    if order is not None:
        query = query.index_select(0, order[:num_seeing])
        key, value = (each.index_select(0, order[: texts.total]) for each in (key, value))
    key, value = _first(key, texts.total), _first(value, texts.total)
    output = _attend_to_texts(_first(query, texts.total), key, value, documents, None, scale, dropout)
    if tails.total:
        after = _attend_to_texts(query[texts.total : num_seeing], key, value, documents, tails, scale, dropout)
        output = torch.cat([output, after])
    if order is not None:
        output = output.new_zeros(num_tokens, *output.shape[1:]).index_copy(0, order[:num_seeing], output)
    elif num_seeing < num_tokens:
        output = F.pad(output, (0, 0, 0, 0, 0, num_tokens - num_seeing))
    return output.unflatten(0, token_shape)


def _first(tokens: Tensor, count: int) -> Tensor:
    return tokens if tokens.shape[0] == count else tokens[:count]  # even a slice of all has a backward that copies


def _attend_to_texts(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, tails: Runs | None, scale: Any, dropout: float
) -> Tensor:
    """The queries are the texts' own, or those of `tails`. All are (tokens, heads, width)."""
    texts, window, width = documents.texts, documents.window, query.shape[-1]
    queries, is_tail = texts if tails is None else tails, tails is not None
    fits_kernel = width == value.shape[-1] and width <= 256 and width % 8 == 0 and query.dtype.itemsize == 2
    if documents.has_kernel and fits_kernel and not dropout and not (is_tail and window):
        sizes = queries.edges, texts.edges, queries.longest, texts.longest
        span = (-1, -1) if is_tail else (window - 1 if window else -1, 0)
        return compat.varlen_attention(query, key, value, *sizes, scale=scale, window_size=span)
    arguments = query, key, value, queries.lengths, texts.lengths, is_tail, window, scale
    if torch.compiler.is_compiling() and not dropout:
        return _in_turn_operator(*arguments)
    return _in_turn(*arguments, dropout)


@torch.compiler.disable
def _in_turn(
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
    if not query.is_cpu:  # with fewer key-value heads, an fp32 call on a GPU would build all its scores
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))

    def call(*parts: Tensor, **mask: Any) -> Tensor:
        heads_first = (part.transpose(0, 1)[None] for part in parts)
        settings = {"scale": scale, "dropout_p": dropout, "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(*heads_first, **mask, **settings)[0].transpose(0, 1)  # type: ignore[arg-type,misc]

    outputs, sizes = [], key_lengths.tolist()
    for queries, keys, values in zip(
        query.split(query_lengths.tolist()), key.split(sizes), value.split(sizes), strict=True
    ):
        position = len(keys) * is_tail  # of the next query, in its row
        if len(queries) and (window is None or position + len(queries) <= window):
            outputs.append(call(queries, keys, values, is_causal=not is_tail))
        elif len(queries) and window is not None:
            for block in queries.split(max(window, _MIN_BLOCK)):
                stop = min(position + len(block), len(keys))
                start = min(max(position - window + 1, 0), stop - 1)
                rows, columns = (
                    torch.arange(*ends, device=query.device)
                    for ends in ((position, position + len(block)), (start, stop))
                )
                is_seen = (columns <= rows[:, None]) & (columns > rows[:, None] - window)
                outputs.append(call(block, keys[start:stop], values[start:stop], attn_mask=is_seen))
                position += len(block)
    return torch.cat(outputs).contiguous()


@torch.library.custom_op("trainer_ext::attend_in_turn", mutates_args=())
def _in_turn_operator(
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
    return _in_turn(query, key, value, query_lengths, key_lengths, is_tail, window, scale)


@torch.library.custom_op("trainer_ext::attend_in_turn_backward", mutates_args=())
def _in_turn_backward(
    grad: Tensor, saved: list[Tensor], is_tail: bool, window: int | None, scale: float | None
) -> list[Tensor]:
    def forward(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _in_turn(query, key, value, saved[3], saved[4], is_tail, window, scale)

    with compat.autograd_inside_operator():
        leaves = [each.detach().requires_grad_() for each in saved[:3]]
        return [each.contiguous() for each in torch.autograd.grad(forward(*leaves), leaves, grad)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_in_turn_operator.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_in_turn_backward.register_fake(lambda grad, saved, *_: [each.new_empty(each.shape) for each in saved[:3]])
_in_turn_operator.register_autograd(
    lambda ctx, grad: (*_in_turn_backward(grad, list(ctx.saved_tensors), *ctx.settings), *[None] * 5),
    setup_context=_save,
)


@kernel_trial("torch's variable-length attention", tolerance=2e-2)
def has_varlen_attention(random: Callable[..., Tensor]) -> list[tuple[Tensor, Tensor]]:
    inputs = [random(3, heads, 12, 32).requires_grad_() for heads in (4, 2, 2)]
    positions, grad = torch.arange(12), random(3, 12, 4, 32)
    is_real = torch.stack([positions < 7, positions >= 3, positions >= 0])
    documents = find_documents(is_real, None, torch.ones_like(is_real), grad.device)
    assert documents is not None

    @torch.enable_grad()
    def results(has_kernel: bool, window: int | None) -> list[Tensor]:
        output = attend(inputs[0], inputs[1], inputs[2], replace(documents, has_kernel=has_kernel, window=window), 0.2)
        return [output, *torch.autograd.grad(output, inputs, grad)]

    return [pair for window in (None, 8) for pair in zip(results(True, window), results(False, window), strict=True)]
