"""The private attributes through which a transformers model chooses its kernels and its loss, and collects outputs."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, masking_utils

from strategies.modules.overlay import Overlay
from strategies.modules.patches import Patches
from trainer_ext.upstream import internals

# Instance attributes, for `vars` and `Patches`.
ATTENTION = "_attn_implementation_internal"  # of a configuration. The public setter would also change nested ones.
EXPERTS = "_experts_implementation_internal"  # likewise
LOSS_FUNCTION = "_loss_function"  # of a model, where someone has set its `loss_function`
HAS_OUTPUT_HOOKS = "_output_capturing_hooks_installed"  # of a model, once it has hooked its layers

_READ_ATTENTION = "_attn_implementation"


def attention_of(config: Any) -> str:
    return getattr(config, _READ_ATTENTION)


def attention_if_any(config: Any) -> str | None:
    return getattr(config, _READ_ATTENTION, None)


def with_attention(module: Any, name: str) -> Any:
    """An attention module, as it is when its configuration names that implementation."""
    return Overlay(module, config=Overlay(module.config, **{_READ_ATTENTION: name}))


class RoutedConfig(Overlay):
    """A configuration that names the attention function `name` while its `route` is on."""

    @property
    def _attn_implementation(self) -> str:
        own = self._target._attn_implementation
        if not self.route.is_on:
            return own
        return self.flash_name if "flash" in own else self.name


def wrap_mask_preparation(patches: Patches, wrapper: Callable[..., Any], why: str) -> None:
    """`wrapper` takes the function, and then its arguments. The second result is the mask, on the device."""
    wrapped = functools.partial(wrapper, masking_utils._preprocess_mask_arguments)
    patches.set(masking_utils, "_preprocess_mask_arguments", wrapped, why)


def collected_outputs() -> dict[str, list[Any]]:
    """Where transformers' hooks collect hidden states, router logits and the like for the running model."""
    collected = internals._active_collector.get() or {}
    return {name: each for name, each in collected.items() if isinstance(each, list)}


def makes_default_cache(model: Any) -> bool:
    """Whether `generate` gives it a `DynamicCache`, unless told otherwise."""
    is_usual = type(model)._prepare_cache_for_generation is GenerationMixin._prepare_cache_for_generation
    return is_usual and model._supports_default_dynamic_cache()
