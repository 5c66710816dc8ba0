"""Gives each context rank a slice of every row as it enters the layers, and gathers rows for what needs them whole.

Every rank runs backward from the same loss, and each collective's backward is its true adjoint. So the mean of the
ranks' gradients is one process's whether rows are cut or not, and leaving them whole is always exact. They are
left whole for the layers in `LayerState.whole`.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strategies.context.access import Access
from strategies.context.exchange import Exchange
from strategies.context.masks import built
from strategies.layers.rank_dropout import OwnDropout
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input, with_hidden_output
from strategies.tensors.lazy_rows import LazyRows, TokenShard

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def map_arguments(function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Looks into tuples. A dict stays the same object, since layers may share state through it."""

    def apply(value: Any) -> Any:
        return tuple(map(apply, value)) if type(value) is tuple else function(value)

    return apply(args), {name: apply(value) for name, value in kwargs.items()}


def is_per_token(value: Any, num_rows: int, length: int) -> bool:
    """Whether it has an entry for each token, as a rotary table has. A mask or bias in four dims doesn't count."""
    return isinstance(value, Tensor) and value.ndim in (2, 3) and value.shape[:2] in ((1, length), (num_rows, length))


class _KeepOwnTokens(torch.autograd.Function):
    """Backward gives each rank the mean of the terms, so that a loss may ask for the embeddings' gradient."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, whole: Tensor, dim: int) -> Tensor:
        ctx.exchange = exchange
        ctx.length = whole.shape[dim]
        ctx.dim = dim
        return exchange.cut(whole, dim).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.exchange.gather(grad / ctx.exchange.group.size, ctx.length, ctx.dim), None


class RowCutter:
    """`dim` is the hidden state's dim of tokens. Masks are deferred where `tile_elements` is given."""

    def __init__(
        self,
        structure: ModelStructure,
        dim: int,
        exchange: Exchange,
        access: Access,
        dropout: OwnDropout,
        tile_elements: int | None,
        patches: Patches,
    ) -> None:
        self.layers = layers = structure.layers
        self.owner = structure.owner_of(structure.stacks[0])
        self._before = dict(zip(layers, [None, *layers], strict=False))
        self._after = dict(zip(layers, [*layers[1:], self.owner], strict=True))
        self.dim = dim
        self.exchange = exchange
        self.tokens = exchange.tokens
        self.whole = exchange.state.whole
        self.access = access
        self.dropout = dropout
        self.tile_elements = tile_elements
        self.patches = patches
        self._is_managed = False  # inside `active`
        self._is_wanted = False  # and this call of the model asks for nothing that needs whole rows
        self._was_cut = False  # and the running layer has no cache, and rows that are long enough
        self._deferring = contextlib.ExitStack()  # open from the model's start to its first layer, while it makes masks
        # The running layer's arguments, as (this rank's slice, the whole), by the slice's id.
        self._uncut: dict[int, tuple[Tensor, Tensor]] = {}
        self.tokens.are_split = True
        for host in access.hosts:
            why = "decides whether to split the rows, and defers large masks"
            patches.keep(host.register_forward_pre_hook(self._before_model, with_kwargs=True), why)
            patches.keep(host.register_forward_hook(self._after_model, always_call=True), why)
        for layer in layers:
            patches.keep(before_layer(layer, Party.CONTEXT, self._before_layer, with_kwargs=True), "splits the rows")
            patches.keep(after_layer(layer, Party.CONTEXT, self._after_layer), "notes the split for recomputation")
        patches.keep(after_layer(layers[-1], Party.CONTEXT, self._join_lazily), "gathers the rows if they are read")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """All ranks make the calls inside. Any other may come from one rank alone, and keeps its rows whole."""
        before = self._is_managed
        self._is_managed = True
        try:
            yield
        finally:
            self._is_managed = before
            self._is_wanted = False
            self._deferring.close()

    def gather_for(self, module: nn.Module) -> None:
        """Has a module that mixes tokens run on whole rows, on every rank."""
        if module in self.layers:
            gather = functools.partial(self._gather_inputs, self.dim)
            before = before_layer(module, Party.WITHIN_LAYER, gather, with_kwargs=True)
            after = after_layer(module, Party.WITHIN_LAYER, functools.partial(self._cut_output, self.dim))
        else:
            gather = functools.partial(self._gather_inputs, 1)
            before = module.register_forward_pre_hook(gather, with_kwargs=True, prepend=True)  # others see whole rows
            after = module.register_forward_hook(functools.partial(self._cut_output, 1))
        self.patches.keep(before, "gathers the rows for a module that mixes tokens")
        self.patches.keep(after, "keeps this rank's tokens")

    def split_tail(self, tail: list[nn.Module]) -> None:
        """Has the token-wise modules after the last layer, such as the final norm, run on this rank's tokens.

        It wraps their `forward`, so it must come after a fused kernel has taken that place.
        """
        for module in tail:
            self.patches.set(module, "forward", _OnOwnTokens(module), "it runs on this rank's tokens")

    def _before_model(self, host: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
        self._deferring.close()
        reason = self.access.output_of_whole_rows(host, kwargs)
        self._is_wanted = self._is_managed and reason is None
        if self._is_managed and reason:
            _warn_of_whole_rows(reason)
        if self._is_wanted and self.tile_elements:
            self._deferring.enter_context(self.access.deferring_masks(self.tile_elements))

    def _after_model(self, *_: Any) -> None:
        self._deferring.close()

    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._deferring.close()
        tokens = self.tokens
        hidden = hidden_input(args, kwargs)
        is_first = layer is self.layers[0]
        if is_first:
            tokens.enter(hidden.shape[:-1])
        shape = list(tokens.whole_shape)
        has_cache = self.access.has_cache((*args, *kwargs.values()))
        num_rows, length = shape[self.dim - 1 : self.dim + 1]
        if self._is_wanted and has_cache and torch.is_grad_enabled():
            _warn_of_whole_rows("use_cache")
        may_cut = self._is_wanted and not has_cache and layer not in self.whole
        self._was_cut = may_cut and length >= 2 * self.exchange.group.size
        tokens.cut_length = length if self._was_cut else 0
        self._uncut = {}
        if not self._was_cut:
            return map_arguments(built, args, kwargs)
        shape[self.dim] = len(self.exchange.own(length))
        tokens.shape = tuple(shape)
        if self.dropout.dropouts.are_on:
            self.dropout.enter()

        def cut(value: Any) -> Any:
            own = self.exchange.cut(value) if is_per_token(value, num_rows, length) else value
            self._uncut[id(own)] = own, value
            return own

        others = map_arguments(cut, *with_hidden_input(args, kwargs, None))  # type: ignore[arg-type]
        if is_first or self._before[layer] in self.whole:
            hidden = _KeepOwnTokens.apply(self.exchange, hidden, self.dim)
        return with_hidden_input(*others, hidden)

    def _after_layer(self, layer: nn.Module, _: Any, output: Any) -> Any:
        length = self.tokens.cut_length
        if self._was_cut:
            self.dropout.leave()
        # Checkpointing recomputes the layer, without its hooks, when other micro-batches may have passed through since.
        if hidden_output(output).requires_grad:
            hidden_output(output).register_hook(
                functools.partial(self._restore, self.tokens.cut_length, self.tokens.shape, self._uncut)
            )
        self.tokens.cut_length = 0
        self._uncut = {}
        if not self._was_cut or self._after[layer] not in self.whole:
            return None
        return with_hidden_output(output, self.exchange.gather(hidden_output(output), length, self.dim))

    def _restore(self, length: int, shape: tuple[int, ...], uncut: dict[int, Any], _: Tensor) -> None:
        self.tokens.cut_length = length
        self.tokens.shape = shape
        self._uncut = uncut

    def _join_lazily(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not self._was_cut or self.owner in self.whole:
            return None
        exchange = self.exchange
        own = hidden_output(output)
        shape = self.tokens.whole_shape
        join = functools.partial(exchange.gather, length=shape[self.dim], dim=self.dim)
        is_plain = len(shape) == 2
        hidden = LazyRows.of(own, TokenShard(shape, join, exchange.cut, exchange.sum)) if is_plain else join(own)
        return with_hidden_output(output, hidden)

    @torch.compiler.disable
    def _gather_inputs(self, dim: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        length = self.tokens.cut_length
        if not length:
            return None
        hidden = hidden_input(args, kwargs)
        whole = self.exchange.gather(hidden, length, dim)

        def join(value: Any) -> Any:
            if value is hidden:
                return whole
            if id(value) in self._uncut:
                return built(self._uncut[id(value)][1])
            is_own = is_per_token(value, *hidden.shape[dim - 1 : dim + 1])
            return self.exchange.gather(value, length) if is_own else value

        return map_arguments(join, args, kwargs)

    @torch.compiler.disable
    def _cut_output(self, dim: int, _: nn.Module, __: Any, output: Any) -> Any:
        if not self.tokens.cut_length:
            return None
        return with_hidden_output(output, self.exchange.cut(hidden_output(output), dim).clone())


class _OnOwnTokens:
    def __init__(self, module: nn.Module) -> None:
        self.forward = module.forward

    def __call__(self, hidden: Tensor) -> Tensor:
        if isinstance(hidden, LazyRows) and hidden.joined is None:
            return LazyRows.of(self.forward(hidden.own), hidden.share)
        return self.forward(hidden)


def _warn_of_whole_rows(flag: str) -> None:
    warnings.warn(
        f"With {flag} set, each context rank computes whole rows. The result is the same, and nothing is saved. "
        "Turn it off if you can.",
        stacklevel=1,
    )
