"""Sequence parallelism: between its blocks, a layer holds 1/tp of the tokens.

The tokens of a micro-batch are flattened and split into equal runs, so the hidden state is
(1, ceil(batch * length / tp), width). It is split at the first layer and joined after the last norm; the
model's own forward sees full tensors, and its masks and positions stay right.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from strategies import compat
from strategies.layers.rank_dropout import OwnDropout
from strategies.modules.stack import hidden_input, hidden_output, with_hidden_input, with_hidden_output
from strategies.ops.functions import SumGradient
from strategies.ops.products import LayerState, Products
from strategies.parameters.placements import is_placeholder, placeholder
from strategies.tensor.plan import TensorPlan, TokenPlan, is_norm
from strategies.tensor.settings import argument, float_arguments, with_argument
from strategies.tensor.tokens import Tokens
from strategies.tensors.lazy_rows import LazyRows, TokenShard


class StackOnTokens:
    """Splits the hidden state where a run of layers that take a rank's tokens begins, and joins it where that ends.

    Given features that no trial had, as Qwen3-VL is with an image, a model may add them between any two layers.
    In such a call, each layer is a run of its own.
    """

    def __init__(
        self, owner: nn.Module, stack: nn.ModuleList, plan: TensorPlan, state: LayerState, dropout: OwnDropout
    ) -> None:
        self.owner = owner
        self.stack = stack
        self.state = state
        self.dropout = dropout
        self._tokens = Tokens(state)
        self._is_familiar = True
        self._bookmark: Callable[[], None] = dropout.forget
        self._last = plan[stack[-1]].tokens
        state.tokens.are_split = True
        is_split = False
        familiar = {name for layer in stack if (tokens := plan[layer].tokens) for name in tokens.familiar}
        owner.register_forward_pre_hook(functools.partial(self._check_arguments, familiar), with_kwargs=True)
        for layer, following in zip(stack, [*list(stack)[1:], None], strict=True):
            if (tokens := plan[layer].tokens) is None:
                continue
            layer.register_forward_pre_hook(functools.partial(self._enter, tokens.dim, is_split), with_kwargs=True)
            layer.register_forward_hook(self._leave)
            if following is not None:
                is_split = plan[following].tokens is not None and not tokens.is_read
                layer.register_forward_hook(functools.partial(self._pass_on, tokens.dim, is_split))

    def close(self, may_wait: bool) -> None:
        """Last of all hooks, as sharding's must see the real output. With `may_wait`, the last norm comes first."""
        if self._last is None:
            return
        if not (may_wait and self._last.dim == 0):
            self.stack[-1].register_forward_hook(functools.partial(self._join, self._last.dim))
            return
        self.stack[-1].register_forward_hook(self._join_lazily)
        for norm in filter(is_norm, self.owner.children()):
            norm.forward = _NormOnOwnTokens(norm, self.state)  # type: ignore[assignment]
        self.owner.register_forward_hook(_join_at_last, prepend=True)

    def _check_arguments(self, familiar: set[str], _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._is_familiar = float_arguments(kwargs) <= familiar

    def _enter(self, dim: int, is_split: bool, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tokens = self.state.tokens
        hidden = hidden_input(args, kwargs)
        if self.dropout.dropouts.are_on:
            self.dropout.enter()
        self._bookmark = self.dropout.bookmark()
        if not (is_split and self._is_familiar):
            tokens.shape = hidden.shape[dim : dim + 2]
            return with_hidden_input(args, kwargs, self._tokens.split(hidden, dim))
        if len(tokens.shape) > 2:  # as a pipeline or a context rank has it, with the model's streams
            tokens.shape = tokens.shape[dim : dim + 2]
        return None

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        self.dropout.leave()
        # Checkpointing recomputes the layer, without its hooks, when other micro-batches may have passed through since.
        if hidden_output(output).requires_grad:
            hidden_output(output).register_hook(
                functools.partial(self._restore, self.state.tokens.shape, self._bookmark)
            )

    def _restore(self, token_shape: tuple[int, ...], bookmark: Callable[[], None], _: Tensor) -> None:
        self.state.tokens.shape = token_shape
        bookmark()

    def _pass_on(self, dim: int, stays_split: bool, layer: nn.Module, args: Any, output: Any) -> Any:
        return None if stays_split and self._is_familiar else self._join(dim, layer, args, output)

    def _join(self, dim: int, _: nn.Module, __: Any, output: Any) -> Any:
        full = self._tokens.join(hidden_output(output), self.state.tokens.shape, dim)
        return with_hidden_output(output, full)

    def _join_lazily(self, layer: nn.Module, args: Any, output: Any) -> Any:
        own = hidden_output(output)
        shape = tuple(self.state.tokens.shape)
        if own.ndim != 3:
            return self._join(0, layer, args, output)
        share = TokenShard(shape, lambda local: self._tokens.join(local, shape))
        return with_hidden_output(output, LazyRows.of(own, share))


class _NormOnOwnTokens:
    """It may also be given whole rows, so its weights' gradients are summed here and not once a step."""

    def __init__(self, module: nn.Module, state: LayerState) -> None:
        self.module = module
        self.forward = module.forward
        self.products = Products(state, [], state.group)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(hidden, LazyRows) or hidden.joined is not None or args or kwargs:
            return self.forward(hidden, *args, **kwargs)
        held = self.module._parameters
        weights = {name: weight for name, weight in held.items() if weight is not None}
        held.update({name: SumGradient.apply(self.products, weight) for name, weight in weights.items()})
        try:
            return hidden.share.join(self.forward(hidden.own))
        finally:
            held.update(weights)


def _join_at_last(_: nn.Module, __: Any, output: Any) -> None:
    """The ranks split the head by vocabulary, so it needs all tokens."""
    for leaf in compat.tree_leaves(output):
        if isinstance(leaf, LazyRows):
            leaf.whole()


def gather_inside(layer: nn.Module, plan: TokenPlan, state: LayerState, dropout: OwnDropout) -> None:
    """Gives all tokens to those of a layer's modules that need them."""
    ranks = Tokens(state)
    tokens = state.tokens

    def split_arguments(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for key in plan.arguments:
            if (whole := argument(args, kwargs, key)) is not None:
                args, kwargs = with_argument(args, kwargs, key, ranks.split(whole))
        return args, kwargs

    def gather(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_hidden_input(args, kwargs, ranks.join(hidden_input(args, kwargs), tokens.shape))

    def cut(_: nn.Module, __: Any, output: Any) -> Any:
        whole = hidden_output(output)
        return with_hidden_output(output, ranks.split(whole.view(*tokens.shape, whole.shape[-1])))

    if plan.arguments:
        layer.register_forward_pre_hook(split_arguments, with_kwargs=True)
    for attention, columns in plan.shown.items():
        _show_full_shape(attention, columns, state)
    for module, is_cut in plan.gathered.items():
        module.register_forward_pre_hook(gather, with_kwargs=True, prepend=True)
        module.register_forward_pre_hook(dropout.hook(dropout.leave), prepend=True)
        module.register_forward_hook(dropout.hook(dropout.stay_in))
        if is_cut:
            module.register_forward_hook(cut)


def _show_full_shape(attention: nn.Module, projections: Sequence[nn.Module], state: LayerState) -> None:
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
