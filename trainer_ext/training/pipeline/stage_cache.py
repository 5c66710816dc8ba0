"""The key-value cache under a pipeline. A stage caches its own layers.

A model takes its positions and masks from the cache's first layers, whichever stage has them. So for the others' layers
a stage keeps stubs, of the right length and with one number for each token.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache

from strategies.compat import tree_map_only
from strategies.mesh.topology import Topology
from strategies.pipeline.chunk_modules import ChunkModules
from strategies.refusal import Refusal
from trainer_ext.upstream import modeling
from trainer_ext.upstream.checks import is_available
from trainer_ext.upstream.parts import Feature

_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
Filled = dict[int, tuple[bool, list[int]]]  # by layer: whether it got keys, and which of its recurrent states are set


def can_cache(core: Any, kwargs: Mapping[str, Any], num_layers: int) -> bool:
    """Whether `core.generate(**kwargs)` would make a cache for which there are stubs."""
    settings = kwargs.get("generation_config"), core.generation_config
    kinds = {kwargs.get("cache_implementation"), *(getattr(each, "cache_implementation", None) for each in settings)}
    if any(isinstance(each, Cache) for each in kwargs.values()):  # `StageCache` judges it
        return True
    if not (
        kinds <= {None, "dynamic", "hybrid"}
        and is_available(Feature.PIPELINE_CACHE)
        and modeling.makes_default_cache(core)
    ):
        return False
    return _has_stubs(DynamicCache(config=core.config), num_layers)


def _has_stubs(cache: Any, num_layers: int) -> bool:
    is_known = type(cache) is DynamicCache and {type(layer).__name__ for layer in cache.layers} <= _KNOWN_LAYERS
    return is_known and not cache.offloading and len(cache.layers) <= num_layers


class StageCache:
    """For one call of the model. It does nothing if that is given no cache."""

    def __init__(self, kwargs: Mapping[str, Any], chunk_modules: Sequence[ChunkModules]) -> None:
        self._given = next((each for each in kwargs.values() if isinstance(each, Cache)), None)
        self.is_given = self._given is not None
        self._layers = list[Any]()
        self._windows = chunk_modules
        self._stack = chunk_modules[0].pipeline_modules.stacks[-1]
        self._own: set[int] = set()
        if self._given is None:
            return
        cache = self._given.self_attention_cache if isinstance(self._given, EncoderDecoderCache) else self._given
        if not _has_stubs(cache, len(self._stack)):
            raise Refusal(f"A pipeline cannot spread this {type(cache).__name__} over its stages. Leave it out.")
        self._layers = cache.layers
        while cache.layer_class_to_replicate is not None and len(cache.layers) < len(self._stack):
            cache.layers.append(cache.layer_class_to_replicate())
        self._before: dict[int, Any] = {}  # stubs of the layers that this rank's chunks have filled

    @contextlib.contextmanager
    def seen_by(self, chunk: int, filled: Filled) -> Iterator[None]:
        """Each chunk runs the model's forward from its start, and must find the cache as the first one did."""
        if not self.is_given:
            yield
            return
        layers = self._layers
        real = list(self._layers)
        own = [index for index, layer in enumerate(self._stack[: len(real)]) if layer in self._windows[chunk].layers]
        keys = {index: getattr(real[index], "keys", None) for index in own}
        for index, stub in self._before.items():
            layers[index] = stub
        self._before |= {index: _stub_of(real[index]) for index in own}
        try:
            yield
        finally:
            layers[:] = real
        self._own.update(own)
        for index in own:
            states = getattr(real[index], "has_previous_state", {})
            got_keys = getattr(real[index], "keys", None) is not keys[index]
            filled[index] = got_keys, [number for number in states if states[number]]

    def mirror(self, filled: Filled, token_shape: tuple[int, ...], topology: Topology) -> None:
        """Add to the stubs what other stages have added to their layers."""
        for index in filled.keys() - self._own:
            has_keys, states = filled[index]
            *_, num_rows, num_tokens = token_shape
            stub = torch.zeros(num_rows, 1, num_tokens, 1, device=topology.device)
            if has_keys:
                self._layers[index].update(stub, stub)
            if has_keys and isinstance(self._given, EncoderDecoderCache):  # Whisper's `generate` goes through these
                cross = self._given.cross_attention_cache
                if not cross.get_seq_length(index):
                    cross.update(stub, stub, index)
            for state in states:
                self._layers[index].update_conv_state(stub[..., 0], state_idx=state, conv_kernel_size=1)

    def removed_from(self, output: Any) -> Any:
        """`output` with a marker in place of the cache, which each stage keeps for itself."""
        return tree_map_only(Cache, lambda _: _CacheMarker(), output)

    def restored_to(self, output: Any) -> Any:
        return tree_map_only(_CacheMarker, lambda _: self._given, output)


class _CacheMarker:
    """Where an output had the cache."""


def _stub_of(layer: Any) -> Any:
    stub = copy.copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, Tensor) and value.ndim in (0, 4):  # a count, or keys and values
            setattr(stub, name, value[:, :1, :, :1] if value.ndim else value.clone())
        elif isinstance(value, dict):
            setattr(stub, name, dict(value))
    return stub
