"""Has a TRL trainer's constructor leave the weights of the models that it loads by name in their files."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn

from strategies.modules.patches import Patches

Load = Callable[..., nn.Module]  # takes a name, a class, and what that class's `from_pretrained` takes
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSequenceClassification")
_WHY = "no rank could hold a whole model"


def loading_with(trainer_class: type, load: Load, identify: Callable[[nn.Module], str]) -> Patches:
    """Until the patches are undone. `identify` tells two models apart without reading their weights."""
    patches = Patches()
    for module in {sys.modules[cls.__module__] for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.")}:
        names = vars(module)
        for name in names.keys() & _AUTO_CLASSES:
            patches.set(module, name, _loader(load, names[name]), _WHY)
        if create := names.get("create_model_from_path"):
            patches.set(module, "create_model_from_path", functools.partial(_create, create, load), _WHY)
        if "hash_module" in names:  # it names the cache of precomputed log-probabilities
            patches.set(module, "hash_module", identify, _WHY)
    return patches


def _loader(load: Load, model_class: Any) -> SimpleNamespace:
    return SimpleNamespace(from_pretrained=lambda name, **kwargs: load(name, model_class, **kwargs))


def _create(create: Callable[..., Any], load: Load, name: str, architecture: Any = None, **kwargs: Any) -> Any:
    if architecture is None:
        architecture = _class_of(name, kwargs)
    is_lazy = isinstance(architecture, SimpleNamespace)  # one of the auto classes above
    return create(name, architecture if is_lazy else _loader(load, architecture), **kwargs)


def _class_of(name: str, kwargs: dict[str, Any]) -> Any:
    """As TRL chooses: the class that the checkpoint names, or else an auto class for its remote code."""
    settings = {key: kwargs[key] for key in ("revision", "trust_remote_code") if key in kwargs}
    config = transformers.AutoConfig.from_pretrained(name, **settings)
    has_images = "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    remote = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return getattr(transformers, config.architectures[0], remote)
