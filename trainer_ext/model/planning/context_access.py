"""Connects context parallelism to a transformers model, through its registries of masks and of attention functions."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from strategies.context.access import AttentionOverride, Kernel
from strategies.context.attention import POSITIONS
from strategies.context.masks import DeferredMask
from strategies.modules.overlay import Overlay
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.tensors.host_copy import read_on_host
from trainer_ext.model.fast_paths import token_mapper
from trainer_ext.upstream import modeling

_NAME = "trainer_ext_context"
_FLASH_NAME = f"{_NAME}_flash"  # models look for that word
_DENSE = ("eager", "sdpa", token_mapper.NAME)  # their masks are length x length, and their kernels take no positions
_deferring: dict[int, tuple[str, int]] = {}  # by the id of a configuration: its own implementation, and a tile's size


class TransformersAccess:
    def __init__(self, structure: ModelStructure) -> None:
        models = [each for each in structure.model.modules() if isinstance(each, PreTrainedModel)]
        around = [model for model in models if any(each is structure.stacks[0] for each in model.modules())]
        self.hosts: list[nn.Module] = list(dict.fromkeys([structure.model, *around]))  # peft skips its model's hooks
        self.config = around[-1].config

    @staticmethod
    def route_attention(module: nn.Module, route: AttentionOverride, patches: Patches) -> None:
        eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
        if eager is not None and "config" in vars(module):
            config = modeling.RoutedConfig(
                module.config, route=route, name=_NAME, flash_name=_FLASH_NAME, eager_kernel=eager
            )
            patches.set(module, "config", config, "it names our attention function while rows are split")

    @contextlib.contextmanager
    def deferring_masks(self, tile_elements: int) -> Iterator[None]:
        config = self.config
        own = modeling.attention_of(config)
        if own not in _DENSE:
            yield
            return
        _deferring[id(config)] = (own, tile_elements)
        try:
            with Patches() as patches:
                patches.set(config, modeling.ATTENTION, _NAME, "masks are built a tile at a time")
                yield
        finally:
            del _deferring[id(config)]

    def output_of_whole_rows(self, host: nn.Module, kwargs: dict[str, Any]) -> str | None:
        for name in token_mapper.PER_TOKEN_OUTPUTS:
            if getattr(getattr(host, "config", None), name, False) if kwargs.get(name) is None else kwargs[name]:
                return name
        # Given to the loop over the layers, it may drop tokens between them.
        kept = kwargs.get("logits_to_keep") if host is self.hosts[-1] else None
        return "logits_to_keep" if isinstance(kept, int) and kept else None

    def has_cache(self, arguments: Iterable[Any]) -> bool:
        return any(isinstance(each, Cache) for each in arguments)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any) -> Any:
    config = module.config
    own = modeling.attention_of(config._target)
    if own in _DENSE:
        settings.pop(POSITIONS, None)
    kernel = functools.partial(_with_config, ALL_ATTENTION_FUNCTIONS.get_interface(own, config.eager_kernel))
    return config.route(kernel, module, query, key, value, attention_mask, **settings)


def _with_config(kernel: Kernel, module: Any, *args: Any, **settings: Any) -> Any:
    """Flash attention loads its kernel by the name in the configuration."""
    return kernel(Overlay(module, config=module.config._target), *args, **settings)


def _make_mask(**request: Any) -> Any:
    own, tile_elements = _deferring[id(request["config"])]
    if own == token_mapper.NAME:  # its descriptions lead to faster kernels
        return token_mapper.make_mask(otherwise=functools.partial(_defer, "sdpa", tile_elements), **request)
    return _defer(own, tile_elements, **request)


def _defer(implementation: str, tile_elements: int, **request: Any) -> Any:
    length = request["q_length"]
    padding = request["attention_mask"]
    tile_length = max(tile_elements // (request["batch_size"] * length), min(tile_elements, 8))
    is_square = request["kv_length"] == length and not request["kv_offset"]
    is_causal = request["mask_function"] is causal_mask_function and request.get("allow_is_causal_skip")
    may_skip = is_causal or (request.get("allow_is_bidirectional_skip") and not request.get("local_size"))
    needs_none = implementation == "sdpa" and may_skip and (padding is None or read_on_host(padding).all())
    if tile_length >= length or not is_square or needs_none:
        return ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request)

    def tile(implementation: str, queries: range, keys: range) -> Any:
        sizes = {"q_length": len(queries), "q_offset": queries.start, "kv_length": len(keys), "kv_offset": keys.start}
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request | sizes | always)

    return DeferredMask(length, tile_length, functools.partial(tile, "sdpa"), functools.partial(tile, implementation))


AttentionMaskInterface.register(_NAME, _make_mask)
AttentionInterface.register(_NAME, _attention)
AttentionInterface.register(_FLASH_NAME, _attention)
