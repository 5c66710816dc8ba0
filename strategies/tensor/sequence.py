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
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import hidden_input, hidden_output, with_hidden_input, with_hidden_output
from strategies.ops.functions import SumGradient
from strategies.ops.products import LayerState, Products
from strategies.parameters.placements import is_placeholder, placeholder
from strategies.tensor.plan import TensorPlan, TokenPlan, is_norm
from strategies.tensor.settings import argument, float_arguments, with_argument
from strategies.tensor.tokens import TokenSplitter
from strategies.tensors.lazy_rows import LazyRows, TokenShard


class SequenceParallelStack:
    """Splits the hidden state's tokens before a run of layers that can work on some of them, and gathers after it.

    A model that is given inputs which no trial had, as Qwen3-VL is with an image, may add them between any two layers.
    In such a call, the tokens are gathered after every layer. They are also gathered for a layer in `state.whole`.

    With `may_wait`, the last layer's output stays split until the final norm has run on it.
    """

    def __init__(
        self,
        owner: nn.Module,
        stack: nn.ModuleList,
        plan: TensorPlan,
        state: LayerState,
        dropout: OwnDropout,
        patches: Patches,
        *,
        may_wait: bool,
    ) -> None:
        self.owner = owner
        self.state = state
        self.dropout = dropout
        self.patches = patches
        self._tokens = TokenSplitter(state)
        self._has_tried_inputs_only = True
        self._bookmark: Callable[[], None] = dropout.forget
        state.tokens.are_split = True
        token_plans = [plan[layer].tokens for layer in stack]
        last = token_plans[-1]
        self._waits_for_norm = may_wait and last is not None and last.dim == 0

        tried_inputs = {name for tokens in token_plans if tokens for name in tokens.tried_inputs}
        check = functools.partial(self._check_arguments, tried_inputs)
        patches.keep(owner.register_forward_pre_hook(check, with_kwargs=True), "looks for inputs that no trial had")
        is_split = False  # whether the layer before hands on this rank's tokens alone
        self._before = dict(zip(stack, [None, *stack], strict=False))
        self._after = dict(zip(stack, [*list(stack)[1:], owner], strict=True))
        for layer, tokens, following in zip(stack, token_plans, [*token_plans[1:], None], strict=True):
            if tokens is None:
                continue
            enter = functools.partial(self._enter, tokens.dim, is_split)
            patches.keep(before_layer(layer, Party.SEQUENCE, enter, with_kwargs=True), "splits the tokens")
            patches.keep(after_layer(layer, Party.SEQUENCE, self._leave), "notes the tokens for recomputation")
            is_split = following is not None and not tokens.is_read
            join: Callable[..., Any] = functools.partial(self._join, tokens.dim)
            if is_split:
                join = functools.partial(self._join_if_needed, tokens.dim)
            elif layer is stack[-1] and self._waits_for_norm:
                join = self._join_lazily
            patches.keep(after_layer(layer, Party.SEQUENCE, join), "gathers the tokens where all are needed")

    def split_final_norm(self) -> None:
        """Wraps the norm's `forward`, so it must come after a fused kernel has taken that place."""
        if not self._waits_for_norm:
            return
        for norm in filter(is_norm, self.owner.children()):
            self.patches.set(norm, "forward", _NormOnOwnTokens(norm, self.state), "it runs on this rank's tokens")
        # First, so that other hooks see an ordinary tensor.
        hook = self.owner.register_forward_hook(_join_at_last, prepend=True)
        self.patches.keep(hook, "gathers the tokens for the head")

    def _check_arguments(self, tried_inputs: set[str], _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._has_tried_inputs_only = float_arguments(kwargs) <= tried_inputs

    def _enter(self, dim: int, is_split: bool, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if layer in self.state.whole:
            return None
        tokens = self.state.tokens
        hidden = hidden_input(args, kwargs)
        if self.dropout.dropouts.are_on:
            self.dropout.enter()
        self._bookmark = self.dropout.bookmark()
        if not (is_split and self._has_tried_inputs_only) or self._before[layer] in self.state.whole:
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

    def _join_if_needed(self, dim: int, layer: nn.Module, args: Any, output: Any) -> Any:
        stays_split = self._has_tried_inputs_only and self._after[layer] not in self.state.whole
        return None if stays_split else self._join(dim, layer, args, output)

    def _join(self, dim: int, layer: nn.Module, _: Any, output: Any) -> Any:
        if layer in self.state.whole:
            return None
        full = self._tokens.join(hidden_output(output), self.state.tokens.shape, dim)
        return with_hidden_output(output, full)

    def _join_lazily(self, layer: nn.Module, args: Any, output: Any) -> Any:
        own = hidden_output(output)
        shape = tuple(self.state.tokens.shape)
        if own.ndim != 3 or not self.state.whole.isdisjoint([layer, self.owner]):
            return self._join(0, layer, args, output)
        shard = TokenShard(shape, lambda local: self._tokens.join(local, shape))
        return with_hidden_output(output, LazyRows.of(own, shard))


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


def gather_inside(layer: nn.Module, plan: TokenPlan, state: LayerState, dropout: OwnDropout, patches: Patches) -> None:
    """Gives all tokens to those of a layer's modules that need them."""
    splitter = TokenSplitter(state)
    tokens = state.tokens

    def split_arguments(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for key in plan.arguments:
            whole = argument(args, kwargs, key)
            if whole is not None:
                args, kwargs = with_argument(args, kwargs, key, splitter.split(whole))
        return args, kwargs

    def gather(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return with_hidden_input(args, kwargs, splitter.join(hidden_input(args, kwargs), tokens.shape))

    def cut(_: nn.Module, __: Any, output: Any) -> Any:
        whole = hidden_output(output)
        return with_hidden_output(output, splitter.split(whole.view(*tokens.shape, whole.shape[-1])))

    if plan.arguments:
        hook = before_layer(layer, Party.WITHIN_LAYER, split_arguments, with_kwargs=True)
        patches.keep(hook, "splits the other arguments that have a row for each token")
    for attention, columns in plan.shape_only.items():
        _show_full_shape(attention, columns, state, patches)
    for module, is_cut in plan.gathered.items():
        # These come before the module's other hooks, which expect all tokens and the group's common dropout masks.
        patches.keep(module.register_forward_pre_hook(gather, with_kwargs=True, prepend=True), "gathers the tokens")
        why = "the ranks draw the same dropout masks for the same tokens"
        patches.keep(module.register_forward_pre_hook(dropout.hook(dropout.leave), prepend=True), why)
        patches.keep(module.register_forward_hook(dropout.hook(dropout.stay_in)), why)
        if is_cut:
            patches.keep(module.register_forward_hook(cut), "keeps this rank's tokens")


def _show_full_shape(
    attention: nn.Module, projections: Sequence[nn.Module], state: LayerState, patches: Patches
) -> None:
    """An attention module takes batch and length from its input, so it gets a placeholder of the full
    shape, which its projections swap back for this rank's tokens."""
    local: list[Tensor] = []  # during a call: this rank's tokens, and the placeholder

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

    why = "attention reads the shape of all tokens, and its projections gather them"
    patches.keep(attention.register_forward_pre_hook(wrap, with_kwargs=True), why)
    patches.keep(attention.register_forward_hook(lambda *_: local.clear()), why)
    for projection in projections:
        patches.keep(projection.register_forward_pre_hook(unwrap), why)
