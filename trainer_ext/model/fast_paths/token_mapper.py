"""Connects the token map to a transformers model, through its registries of masks and of attention functions.

The model's own forward sees full rows. Where it asks for a causal mask, it gets a description in place of a tensor.
Hooks on the layers turn that into `Documents`, and may also drop padding and repeated prefixes from all that a layer is
given.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.utils import ModelOutput

from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure, hidden_input, hidden_output, with_hidden_input, with_hidden_output
from strategies.ops.attention import has_varlen_attention
from strategies.ops.casts import compute_dtype
from strategies.tensors.host_copy import known_values, note_values, read_on_host
from strategies.tensors.prefixes import SharedTokens, share_prefixes
from strategies.tensors.token_map import Documents, TokenMap, find_documents, has_plain_padding
from trainer_ext.model.fast_paths.attention_functions import around_flash, in_place_of_sdpa
from trainer_ext.model.fast_paths.kept_tokens import DescribedMask, KeptTokens
from trainer_ext.model.fast_paths.mask_rules import read_rule
from trainer_ext.model.fast_paths.readers import Reader, pooled_positions, scored_positions
from trainer_ext.upstream import modeling
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature

NAME = "trainer_ext"
PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels", "shift_labels"}
# By the id of a configuration, while they are active. Where two models have the same one, it is the last to have run.
_mappers: dict[int, "TokenMapper"] = {}


@dataclass(frozen=True)
class Shortcuts:
    """What the layers may leave out."""

    reader: Reader | None = None  # the padding that it doesn't read
    may_share: Callable[[], bool] | None = None  # repeated prefixes. It is asked only of a batch that has some
    spreads_router_logits: bool = False  # or a call that asks for them computes whole rows


@dataclass
class _Call:
    """Of the module that runs the layers."""

    outer: dict[str, Any] = field(default_factory=dict)  # the keyword arguments of the model around it
    ids: Any = None
    positions: Any = None
    has_only_tokens: bool = False  # and no embeddings, images or token types
    has_router_logits: bool = False
    may_have_cache: bool = True
    needs_rows: bool = True
    layout: tuple[Tensor, Tensor | None] | None = None  # the real tokens and the documents, as its first mask had them
    kept: KeptTokens | None = None


class TokenMapper:
    def __init__(self, structure: ModelStructure, tokens: TokenMap) -> None:
        self.structure = structure
        self.tokens = tokens
        self.is_classifier = type(structure.core).__name__.endswith("ForSequenceClassification")
        self.num_described = self.num_skipped = 0  # masks, and passes through the last layer
        self.picked: KeptTokens | None = None  # what the last layer to run was given
        self.last_shared: SharedTokens | None = None  # the slots that had equal hidden states in the last call
        self._layers = structure.layers  # now, since a pipeline shows stand-ins while the model runs
        self._owner = structure.owner_of(structure.stacks[0]) if structure.stacks else structure.base
        self._follows_padding = is_available(Feature.HOST_PADDING)
        self._is_active = False
        self._own_attention = "sdpa"
        self._shortcuts = Shortcuts()
        self._outer: dict[str, Any] = {}
        self._call = _Call()

    @property
    def own_attention(self) -> str | None:
        """The implementation that the user chose."""
        config = self.structure.config
        return _mappers[id(config)]._own_attention if id(config) in _mappers else modeling.attention_if_any(config)

    @contextlib.contextmanager
    def using(self, shortcuts: Shortcuts) -> Iterator[None]:
        """For a while, if it is active."""
        before = self._shortcuts
        self._shortcuts = shortcuts
        try:
            yield
        finally:
            self._shortcuts = before

    @contextlib.contextmanager
    def active(self, shortcuts: Shortcuts) -> Iterator[None]:
        with self.using(shortcuts), contextlib.nullcontext() if self._is_active else self._attached():
            yield

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        config = self.structure.config
        core = self.structure.core
        self._own_attention = self.own_attention or "sdpa"
        earlier = _mappers.get(id(config))
        why = "masks are described, and the layers compute each real token once"
        with Patches() as patches:
            if self._follows_padding and not _mappers:
                modeling.wrap_mask_preparation(patches, _prepare_and_note_padding, "the host knows the mask's values")
            patches.keep(self.structure.model.register_forward_pre_hook(self._before_model, with_kwargs=True), why)
            patches.keep(self._owner.register_forward_pre_hook(self._before_stack, with_kwargs=True), why)
            patches.keep(self._owner.register_forward_hook(self._after_stack), why)
            for layer in self._layers:
                patches.keep(before_layer(layer, Party.TOKEN_MAP, self._before_layer, with_kwargs=True), why)
            patches.keep(after_layer(self._layers[-1], Party.TOKEN_MAP, self._after_layers), why)
            patches.set(config, modeling.ATTENTION, _register(self._own_attention), why)
            for name in ("generate", "generate_batch"):
                if hasattr(core, name):
                    patches.set(core, name, functools.partial(self._generate, getattr(core, name)), why)
            _mappers[id(config)] = self
            self._is_active = True
            try:
                yield
            finally:
                del _mappers[id(config)]
                _mappers.update({id(config): earlier} if earlier else {})
                self._is_active = False
                self._outer = {}
                self._call = _Call()
                self.picked = self.last_shared = None

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            patches.set(self.structure.config, modeling.ATTENTION, self._own_attention, "it generates as it always has")
            return generate(*args, **kwargs)

    def make_mask(self, request: dict[str, Any], otherwise: Callable[..., Any]) -> Any:
        call = self._call
        rule = read_rule(request["mask_function"])
        rows, length = (request["batch_size"], request["q_length"])
        is_whole = request["kv_length"] == length > 1 and not request["kv_offset"]
        # Without gradients a mask is not kept, and flash attention builds none. Only leaving tokens out pays there.
        must_pay = not torch.is_grad_enabled() or self._own_attention != "sdpa"
        cannot_pay = call.needs_rows or (call.may_have_cache and not torch.is_grad_enabled())
        if rule is None or "is_causal" not in rule or not is_whole or (must_pay and cannot_pay):
            return self._own_mask(request, otherwise)
        window = rule.get("window")
        window = window if window and window < length else None
        padding = request["attention_mask"]
        is_real = torch.ones(rows, length, dtype=torch.bool, device="cpu") if padding is None else read_on_host(padding)
        ids = rule.get("document_ids")
        ids = None if ids is None else ids.cpu()  # transformers has just waited for them itself
        is_packed_for_flash = ids is not None and self._own_attention != "sdpa"  # which finds documents in its own way
        if is_real.shape != (rows, length) or is_packed_for_flash or not has_plain_padding(is_real, ids):
            return self._own_mask(request, otherwise)

        def documents(is_kept: Tensor) -> Documents | None:
            return find_documents(is_real, ids, is_kept, request["device"])

        if call.layout is None:
            call.layout = is_real, ids
            call.kept = None if call.needs_rows else self._keep_tokens(is_real, documents)
        elif not all(map(_are_equal, call.layout, (is_real, ids))):
            call.needs_rows = True
        is_plain = window is None and ids is None and bool(is_real.all())
        if call.kept is None and is_plain and request["allow_is_causal_skip"]:
            return None
        if call.kept is None and (is_plain or must_pay):
            return self._own_mask(request, otherwise)
        self.num_described += 1
        return DescribedMask(lambda: documents(torch.ones_like(is_real)), call.kept, window, _has_kernel(request))

    def _own_mask(self, request: dict[str, Any], otherwise: Callable[..., Any]) -> Any:
        self._call.needs_rows = True
        return otherwise(**request)

    def _keep_tokens(self, is_real: Tensor, documents: Callable[[Tensor], Documents | None]) -> KeptTokens | None:
        """None where the layers are to compute every slot."""
        shortcuts = self._shortcuts
        rows, length = is_real.shape
        has_padding = not is_real.all()
        is_scored = self._scored_positions(is_real) if has_padding else None
        # Without gradients, a call whose outputs may all be read could be for predictions.
        is_left_alone = has_padding and is_scored is None and shortcuts.reader and not torch.is_grad_enabled()
        inputs = self._tokens_and_positions(rows, length) if shortcuts.may_share and not is_left_alone else None
        if is_scored is None and inputs is None:
            return None
        kept = documents(torch.ones_like(is_real) if is_scored is None else is_real | is_scored)
        assert kept is not None
        shared = share_prefixes(kept, *inputs) if inputs else None
        if shared is not None and shortcuts.may_share is not None and shortcuts.may_share():
            return KeptTokens(shared.documents, (rows, length), shared)
        drops_some = kept.host_order is not None and len(kept.host_order) < rows * length
        return KeptTokens(kept, (rows, length), None) if drops_some else None

    def _scored_positions(self, is_real: Tensor) -> Tensor | None:
        call = self._call
        if (reader := self._shortcuts.reader) is None:
            return None
        pooled = None
        if self.is_classifier and call.outer and not call.has_router_logits:
            if not isinstance(call.ids, Tensor) or call.ids.shape != is_real.shape:
                return None
            pooled = pooled_positions(read_on_host(call.ids), self.structure.config.pad_token_id)
        return scored_positions(reader, call.outer, is_real, pooled)

    def _tokens_and_positions(self, rows: int, length: int) -> tuple[Tensor, Tensor] | None:
        """On the CPU, where the hidden states depend on nothing else. Without positions, columns stand for them."""
        call = self._call
        has_ids = isinstance(call.ids, Tensor) and call.ids.shape == (rows, length)
        if not (has_ids and call.has_only_tokens) or (rows == 1 and call.positions is None):
            return None
        if call.positions is None:
            return read_on_host(call.ids), torch.arange(length, device="cpu").expand(rows, length)
        if call.positions.shape not in ((1, length), (rows, length)):
            return None
        return read_on_host(call.ids), read_on_host(call.positions).expand(rows, length)

    def _before_model(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._outer = kwargs

    def _before_stack(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        config = self.structure.config
        _mappers[id(config)] = self
        asked = {name for name in PER_TOKEN_OUTPUTS if _setting(name, kwargs, config)}
        has_router_logits = "output_router_logits" in asked
        if self._shortcuts.spreads_router_logits and _setting("return_dict", kwargs, config):
            asked.discard("output_router_logits")
        tensors = {name for name, each in kwargs.items() if isinstance(each, Tensor) and each.ndim}
        has_cache = any(isinstance(each, Cache) for each in kwargs.values())
        self._call = _Call(
            self._outer,
            ids=args[0] if args else kwargs.get("input_ids"),
            positions=kwargs.get("position_ids"),
            has_only_tokens=tensors <= _TOKEN_INPUTS and len(args) < 2,
            has_router_logits=has_router_logits,
            may_have_cache=has_cache or _setting("use_cache", kwargs, config),
            needs_rows=bool(asked),
        )
        self._outer = {}  # a call of the stack alone has no labels
        self.picked = self.last_shared = None

    def _after_stack(self, _: nn.Module, __: Any, output: Any) -> None:
        call = self._call
        self._call = _Call()
        if call.kept is None or call.needs_rows:
            return
        self.last_shared = call.kept.shared
        if call.has_router_logits and isinstance(output, ModelOutput) and output.get("router_logits"):
            output["router_logits"] = tuple(map(call.kept.router_logits_to_rows, output["router_logits"]))

    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.picked = mask = None
        call = self._call
        for each in (*args, *kwargs.values()):
            call.needs_rows |= isinstance(each, Cache)
            if mask is None and isinstance(each, DescribedMask):
                mask = each
        if mask is None:
            return None
        if mask.kept is None or call.needs_rows:
            return (
                tuple([mask.for_rows if each is mask else each for each in args]),
                {name: mask.for_rows if each is mask else each for name, each in kwargs.items()},
            )
        self.picked = mask.kept
        self.tokens.enter((1, mask.kept.count))
        hidden = hidden_input(args, kwargs)
        if layer is self._layers[0]:
            hidden = mask.pick(hidden)
        args, kwargs = with_hidden_input(args, kwargs, None)  # type: ignore[arg-type]
        picked = {name: mask.pick(each) for name, each in kwargs.items()}
        return with_hidden_input(tuple(map(mask.pick, args)), picked, hidden)

    def _after_layers(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self.picked is None:
            return None
        self.num_skipped += 1
        return with_hidden_output(output, self.picked.to_rows(hidden_output(output)))


def _setting(name: str, kwargs: dict[str, Any], config: Any) -> bool:
    """Whether a call has that flag set. `output_hidden_states` may be a layer's number, so 0 counts."""
    value = getattr(config, name, None) if kwargs.get(name) is None else kwargs[name]
    return value is not None and value is not False


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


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


def make_mask(otherwise: Callable[..., Any] | None = None, **request: Any) -> Any:
    """`otherwise` makes any mask that cannot be described."""
    mapper = _mappers.get(id(request.get("config")))
    otherwise = otherwise or ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    return mapper.make_mask(request, otherwise) if mapper else otherwise(**request)


def _register(own: str) -> str:
    """The name of our functions for a model whose implementation is `own`. Models look for "flash" in it."""
    if own == "sdpa":
        return NAME
    name = f"{NAME}_{own}"
    AttentionMaskInterface.register(name, functools.partial(make_mask, ALL_MASK_ATTENTION_FUNCTIONS[own]))
    AttentionInterface.register(name, functools.partial(around_flash, own))
    return name


AttentionMaskInterface.register(NAME, make_mask)
AttentionInterface.register(NAME, in_place_of_sdpa)
