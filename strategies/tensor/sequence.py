"""Sequence parallelism: between its blocks, a layer holds 1/tp of the tokens.

The tokens of a micro-batch are flattened and split into equal runs, so the hidden state is
(1, ceil(batch * length / tp), width). It is split at the first layer and joined after the last; the
model's own forward sees full tensors, and its masks and positions stay right.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from strategies.collectives import Group
from strategies.ops.own_dropout import OwnDropout
from strategies.ops.products import LayerState
from strategies.placements import is_placeholder, placeholder
from strategies.stack import hidden_input, hidden_output, with_hidden_input, with_hidden_output


def _own_tokens(group: Group, full: Tensor) -> Tensor:
    rows = full.flatten(0, -2)
    size = -(-len(rows) // group.size)
    own = rows[group.rank * size : (group.rank + 1) * size]
    local = rows.new_zeros(1, size, rows.shape[-1])
    local[0, : len(own)] = own
    return local


def _all_tokens(group: Group, local: Tensor, token_shape: torch.Size) -> Tensor:
    return group.all_gather(local[0]).wait()[: token_shape.numel()].unflatten(0, token_shape)


class _SplitTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, full: Tensor) -> Tensor:
        ctx.group, ctx.token_shape = group, full.shape[:-1]
        return _own_tokens(group, full)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _all_tokens(ctx.group, grad, ctx.token_shape)


class _JoinTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, local: Tensor, token_shape: torch.Size) -> Tensor:
        ctx.group = group
        return _all_tokens(group, local, token_shape).clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _own_tokens(ctx.group, grad), None


def split_tokens_in(stack: nn.ModuleList, state: LayerState, dropout: OwnDropout) -> None:
    def split(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        full = hidden_input(args, kwargs)
        state.tokens.shape = full.shape[:-1]
        return with_hidden_input(args, kwargs, _SplitTokens.apply(state.group, full))

    def after_layer(_: nn.Module, __: Any, output: Any) -> None:
        dropout.leave()
        # Checkpointing recomputes the layer when other micro-batches may have passed through since.
        if hidden_output(output).requires_grad:
            hidden_output(output).register_hook(functools.partial(restore_shape, state.tokens.shape))

    def restore_shape(token_shape: tuple[int, ...], _: Tensor) -> None:
        state.tokens.shape = token_shape

    def join(_: nn.Module, __: Any, output: Any) -> Any:
        full = _JoinTokens.apply(state.group, hidden_output(output), torch.Size(state.tokens.shape))
        return with_hidden_output(output, full)

    state.tokens.are_split = True
    stack[0].register_forward_pre_hook(split, with_kwargs=True)
    for layer in stack:
        layer.register_forward_pre_hook(dropout.hook(dropout.enter))
        layer.register_forward_hook(after_layer)
    stack[-1].register_forward_hook(join)


def show_full_shape(attention: nn.Module, projections: Sequence[nn.Module], state: LayerState) -> None:
    """An attention module takes batch and length from its input, so it gets a placeholder of the full
    shape, which its projections swap back for this rank's tokens."""
    local: list[Tensor] = []

    def wrap(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = hidden_input(args, kwargs)
        full = placeholder((*state.tokens.shape, hidden.shape[-1]), hidden.dtype, hidden.device)
        local.clear()  # a recomputation may have been broken off
        local.extend((hidden, full))
        return with_hidden_input(args, kwargs, full)

    def unwrap(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args[0] is not local[1] and not is_placeholder(args[0]):
            raise RuntimeError(
                f"{type(attention).__name__} changes its input before projecting it, which needs all tokens. "
                "Set sequence_parallel=False."
            )
        return local[0], *args[1:]

    attention.register_forward_pre_hook(wrap, with_kwargs=True)
    attention.register_forward_hook(lambda *_: local.clear())
    for projection in projections:
        projection.register_forward_pre_hook(unwrap)
