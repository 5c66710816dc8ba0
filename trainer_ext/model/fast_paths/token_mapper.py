"""Connects the token map to a transformers model, through its registries of masks and of attention functions.

The model's own forward sees full rows. Where it asks for a causal mask, it gets a description in place of a tensor.
Hooks on the layers turn that into `Documents`, and may also drop the padding from all that a layer is given.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.compat import tree_map_only
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input, with_hidden_output
from strategies.ops.attention import attend, has_varlen_attention
from strategies.ops.casts import compute_dtype
from strategies.refusal import Refusal
from strategies.tensors.host_copy import known_values, note_values, read_on_host
from strategies.tensors.lazy_rows import LazyRows, TokenShard
from strategies.tensors.token_map import Documents, TokenMap, find_documents
from trainer_ext.upstream import modeling
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature

NAME = "trainer_ext"
PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_mappers: dict[int, "TokenMapper"] = {}  # by the id of their model's configuration, while they are active


class _LayerMask:
    """What a layer gets in the end. It is no dataclass, since FSDP2 would search one for tensors in each call."""

    def __init__(self, documents: Documents) -> None:
        self.documents = documents


@dataclasses.dataclass
class _Mask:
    """What the model hands its layers."""

    in_rows: Documents
    kept: Documents | None  # of the tokens that are attended to or scored, if the others may be dropped
    token_shape: tuple[int, int]
    picked: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # keeps what has each id

    @functools.cached_property
    def for_rows(self) -> _LayerMask:
        return _LayerMask(self.in_rows)

    @functools.cached_property
    def for_kept_tokens(self) -> _LayerMask:
        assert self.kept is not None
        return _LayerMask(self.kept.in_order())

    def pick(self, given: Any) -> Any:
        """A layer's argument, with the kept tokens of whatever has one entry a token, such as a rotary table."""
        if given is None or type(given) is bool:
            return given
        if given is self:
            return self.for_kept_tokens
        if not isinstance(given, Tensor | tuple):
            return tree_map_only(Tensor, self.pick, given)
        if id(given) not in self.picked:  # most layers are given the same ones
            is_tuple = isinstance(given, tuple)
            picked = tree_map_only(Tensor, self.pick, given) if is_tuple else self._pick_tokens(given)
            self.picked[id(given)] = given, picked
        return self.picked[id(given)][1]

    def _pick_tokens(self, tensor: Any) -> Tensor:
        rows, length = self.token_shape
        if tensor.ndim < 2 or tensor.shape[0] not in (1, rows) or tensor.shape[1] != length:
            return tensor
        assert self.kept is not None and self.kept.order is not None
        order = self.kept.order if len(tensor) == rows else self.kept.order % length
        return tensor.flatten(0, 1).index_select(0, order)[None]

    def unpick(self, hidden: Tensor) -> Tensor:
        """Whole rows, with zeros for the tokens that were dropped."""
        assert self.kept is not None and self.kept.order is not None
        rows, length = self.token_shape
        order = self.kept.order
        host_order = self.kept.host_order
        if not isinstance(hidden, LazyRows):
            return hidden.new_zeros(rows, length, hidden.shape[-1]).index_put(
                (order // length, order % length), hidden[0]
            )
        inner = hidden.share
        share = TokenShard(
            self.token_shape,
            lambda own: self.unpick(inner.join(own)),
            lambda labels: inner.pick(labels.flatten()[host_order][None]),
            inner.add_up,
        )
        return LazyRows.of(hidden.own, share)


class TokenMapper:
    def __init__(self, structure: ModelStructure, tokens: TokenMap, insists: bool = False) -> None:
        self.structure = structure
        self.tokens = tokens
        self.insists = insists
        self._layers = structure.layers  # now, since a pipeline shows stand-ins while the model runs
        self.num_described = self.num_skipped = 0  # masks, and passes through the last layer
        self._get_scored: Callable[[], Tensor | None] | None = None
        self._follows_padding = is_available(Feature.HOST_PADDING)
        self._needs_rows = False
        self._picked_by: _Mask | None = None

    @contextlib.contextmanager
    def active(self, get_scored: Callable[[], Tensor | None] | None = None) -> Iterator[None]:
        """With `get_scored`, padding is skipped. It gives the positions that the loss may read, on the CPU."""
        config = self.structure.config
        layers = self._layers
        self._get_scored = get_scored
        why = "masks are described, and padding is skipped"
        with Patches() as patches:
            if self._follows_padding:
                modeling.wrap_mask_preparation(patches, _prepare_and_note_padding, "the host knows the mask's values")
            patches.keep(self.structure.base.register_forward_pre_hook(self._before_model, with_kwargs=True), why)
            for layer in layers:
                patches.keep(before_layer(layer, Party.TOKEN_MAP, self._before_layer, with_kwargs=True), why)
            patches.keep(after_layer(layers[-1], Party.TOKEN_MAP, self._after_layers), why)
            patches.set(config, modeling.ATTENTION, NAME, why)
            _mappers[id(config)] = self
            try:
                yield
            finally:
                _mappers.pop(id(config))

    def make_mask(self, request: dict[str, Any], otherwise: Callable[..., Any]) -> Any:
        rule = _read_rule(request["mask_function"])
        rows, length = (request["batch_size"], request["q_length"])
        is_plain = torch.is_grad_enabled() and request["kv_length"] == length > 1 and not request["kv_offset"]
        if rule is None or "is_causal" not in rule or not is_plain:
            return self._own_mask(request, otherwise)
        window = rule.get("window")
        ids = rule.get("document_ids")
        padding = request["attention_mask"]
        window = window if window and window < length else None
        is_real = torch.ones(rows, length, dtype=torch.bool, device="cpu") if padding is None else read_on_host(padding)
        if window is None and ids is None and is_real.all():
            return None if request["allow_is_causal_skip"] else self._own_mask(request, otherwise)
        if is_real.shape != (rows, length):
            return self._own_mask(request, otherwise)

        ids = None if ids is None else ids.cpu()  # transformers has just waited for them itself

        def documents(is_kept: Tensor) -> Documents | None:
            found = find_documents(is_real, ids, is_kept, request["device"])
            return found and dataclasses.replace(found, window=window, has_kernel=_has_kernel(request))

        if (in_rows := documents(torch.ones_like(is_real))) is None:
            return self._own_mask(request, otherwise)
        self.num_described += 1
        is_kept = self._kept_tokens(is_real)
        return _Mask(in_rows, None if is_kept is None or is_kept.all() else documents(is_kept), (rows, length))

    def _own_mask(self, request: dict[str, Any], otherwise: Callable[..., Any]) -> Any:
        mask = otherwise(**request)
        self._needs_rows |= mask is not None
        return mask

    def _kept_tokens(self, is_real: Tensor) -> Tensor | None:
        if self._get_scored is None:
            return None
        is_scored = self._get_scored()
        if is_scored is not None and is_scored.shape == is_real.shape:
            return is_real | is_scored
        # Under left padding, the last pad predicts the first real token.
        return is_real | F.pad(is_real[:, 1:], (0, 1)) if self.insists else None

    def _before_model(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        config = self.structure.config
        self._needs_rows = any(kwargs.get(name) or getattr(config, name, False) for name in PER_TOKEN_OUTPUTS)

    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._picked_by = mask = None
        needs_rows = self._needs_rows
        for each in (*args, *kwargs.values()):
            needs_rows |= isinstance(each, Cache)
            if mask is None and isinstance(each, _Mask):
                mask = each
        if mask is None:
            return None
        if mask.kept is None or needs_rows:
            return (
                tuple([mask.for_rows if each is mask else each for each in args]),
                {name: mask.for_rows if each is mask else each for name, each in kwargs.items()},
            )
        assert mask.kept.order is not None
        self._picked_by = mask
        self.tokens.enter((1, mask.kept.order.shape[0]))
        hidden = hidden_input(args, kwargs)
        if layer is self._layers[0]:
            hidden = mask.pick(hidden)
        args, kwargs = with_hidden_input(args, kwargs, None)  # type: ignore[arg-type]
        picked = {name: mask.pick(each) for name, each in kwargs.items()}
        return with_hidden_input(tuple(map(mask.pick, args)), picked, hidden)

    def _after_layers(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self._picked_by is None:
            return None
        self.num_skipped += 1
        return with_hidden_output(output, self._picked_by.unpick(hidden_output(output)))


def _has_kernel(request: dict[str, Any]) -> bool:
    device = request["device"]
    return has_varlen_attention(device, compute_dtype(torch.empty(0, dtype=request["dtype"], device=device)))


def _prepare_and_note_padding(
    prepare: Callable[..., Any], config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers casts a padding mask to bool before we see it. Where the host knows the one, it knows the other."""
    results = prepare(config, inputs_embeds, attention_mask, *args, **kwargs)
    is_given = isinstance(attention_mask, Tensor) and isinstance(results[1], Tensor)
    if is_given and (on_host := known_values(attention_mask)) is not None:
        note_values(results[1], on_host.to(results[1].dtype))
    return results


def _read_rule(function: Callable[..., Any]) -> dict[str, Any] | None:
    """transformers composes a mask from closures. None where one of them is not known to be plain."""
    if function is causal_mask_function:
        return {"is_causal": True}
    if getattr(function, "__module__", None) != causal_mask_function.__module__:
        return None
    match function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals:
        case "sliding_window_overlay", {"sliding_window": int(window)}:
            return {"window": window}
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return {"document_ids": ids}
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:  # keeps distances within a document
            return _read_rule(inner)
        case "and_masks", {"mask_functions": parts}:
            return functools.reduce(_both, map(_read_rule, parts), {})  # type: ignore[arg-type,return-value]
    return None


def _both(one: dict[str, Any] | None, other: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if one is None or other is None or one.keys() & other.keys() else one | other


def make_mask(otherwise: Callable[..., Any] | None = None, **request: Any) -> Any:
    """`otherwise` makes any mask that cannot be described."""
    mapper = _mappers.get(id(request.get("config")))
    otherwise = otherwise or ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    return mapper.make_mask(request, otherwise) if mapper else otherwise(**request)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    mask = attention_mask.for_rows if isinstance(attention_mask, _Mask) else attention_mask
    if not isinstance(mask, _LayerMask):
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None or kwargs.get("softcap") is not None:
        raise Refusal("its attention changes the scores")
    return attend(query, key, value, mask.documents, kwargs.get("scaling"), kwargs.get("dropout", 0.0)), None


AttentionMaskInterface.register(NAME, make_mask)
AttentionInterface.register(NAME, _attention)
