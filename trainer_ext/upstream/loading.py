"""What `from_pretrained` and `save_pretrained` note on a model, and how they find files on the Hub."""

from collections.abc import Collection
from typing import Any

from transformers import CONFIG_NAME, utils

from strategies.modules.patches import Patches
from trainer_ext.upstream import internals
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature

# On a tensor or a module, it keeps `initialize_weights` away.
IS_INITIALIZED = "_is_hf_initialized"


def weight_conversions(model: Any) -> list[Any] | None:
    """The renamings and fusions that `from_pretrained` applied. None for a model that was built otherwise."""
    return getattr(model, "_weight_conversions", None)


def as_saved(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Whole `tensors`, under the names and in the shapes that `save_pretrained` gives them."""
    own = model.get_parameter
    with Patches() as patches:
        why = "a conversion transposes whatever has not its parameter's shape, and a rank holds a part of that"
        patches.set(model, "get_parameter", lambda name: tensors[name] if name in tensors else own(name), why)
        return internals.revert_weight_conversion(model, tensors)


def unsaved_names(model: Any) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def has_injected_adapters(model: Any) -> bool:
    """By transformers' `add_adapter` or `load_adapter`, which leave the model its class."""
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_quantization(model: Any) -> None:
    """Once its layers are plain ones again. It would refuse to be cast, and be saved as quantized."""
    for name in ("is_quantized", "quantization_method", "hf_quantizer", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)


def is_split_by_transformers(model: Any) -> bool:
    return getattr(model, "_device_mesh", None) is not None


def from_config(model_class: Any, config: Any, **kwargs: Any) -> Any:
    """As the auto classes' `from_config`, which a model's own class lacks."""
    require(Feature.PLANNING)
    return model_class._from_config(config, **kwargs)


def find_file(name_or_path: Any, name: str, is_needed: bool, **hub_settings: Any) -> str | None:
    return utils.cached_file(
        name_or_path,
        name,
        **hub_settings,
        _raise_exceptions_for_missing_entries=is_needed,
        _raise_exceptions_for_connection_errors=is_needed,
    )


def pinned_revision(name_or_path: Any, **hub_settings: Any) -> str | None:
    """A revision that stays on the present commit. None for a local folder."""
    if hasattr(utils, "resolve_revision"):
        taken = hub_settings.keys() & {"revision", "token", "local_files_only", "cache_dir"}
        return utils.resolve_revision(name_or_path, **{name: hub_settings[name] for name in taken})
    # Older versions read the commit from the path of the configuration in the cache.
    config_file = find_file(str(name_or_path), CONFIG_NAME, is_needed=False, **hub_settings)
    return utils.extract_commit_hash(config_file, None)
