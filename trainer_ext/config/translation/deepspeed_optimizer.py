"""DeepSpeed's `optimizer` and `scheduler` sections.

A parameter that a section leaves out has DeepSpeed's default there, whatever `Trainer`'s arguments say.
"""

from collections.abc import Mapping
from typing import Any

from trainer_ext.config.translation.tables import (
    Table,
    Translation,
    as_count,
    as_flag,
    choose,
    parsed,
    read_elsewhere,
    tuning,
    unsupported,
)

_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")
_DEFAULT_RATE = 0.001


def read_optimizer(translation: Translation, section: Any) -> None:
    kind, params = _type_and_params(translation, section, "optimizer")
    name, table = choose(kind, {"AdamW": ("adamw", _ADAM), "Adam": ("adam", _ADAM), "SGD": ("sgd", _SGD)})
    defaults: dict[str, Any] = {"weight_decay": 0.0}
    is_decoupled = name == "adamw" or as_flag(parsed(params.get("adam_w_mode", True)))
    if name == "sgd":
        translation.set("optim", "sgd")
    else:
        defaults |= {"betas": [0.9, 0.999], "eps": 1e-8}
        if is_decoupled and parsed(params.get("torch_adam")):  # then DeepSpeed builds torch's AdamW
            defaults["weight_decay"] = 0.01
        if translation["optim"] not in _TORCH_ADAMW:
            translation.set("optim", "adamw_torch")
    _read_params(translation, params, defaults, table, "optimizer")

    def settle() -> None:
        if "lr" not in params and "learning_rate" not in translation.settings:  # a scheduler's peak comes first
            translation.set("learning_rate", _DEFAULT_RATE)
        if translation["weight_decay"] and not is_decoupled:
            raise ValueError("adam_w_mode=false adds the weight decay to the gradient, which is not supported.")
        if translation["weight_decay"]:  # DeepSpeed's optimizer has one group, with the biases and norms in it
            translation.set("decay_all_parameters", True)

    translation.later(settle)


def read_scheduler(translation: Translation, section: Any) -> None:
    kind, params = _type_and_params(translation, section, "scheduler")
    name, defaults, table = choose(kind, _SCHEDULERS)
    translation.set("lr_scheduler_type", name)
    if params.get("warmup_max_lr") == "auto":  # so that it counts as given, above an optimizer's default
        params["warmup_max_lr"] = translation["learning_rate"]
    _read_params(translation, params, {"warmup_num_steps": 1000, "warmup_type": "log", **defaults}, table, "scheduler")


def _read_params(
    translation: Translation, params: dict[str, Any], defaults: dict[str, Any], table: Table, section: str
) -> None:
    left_out = {key: value for key, value in defaults.items() if key not in params}
    translation.read(params, table, f"{section}.params.")
    translation.read(left_out, table, f"the default of {section}.params.")


def _type_and_params(translation: Translation, section: Any, name: str) -> tuple[Any, dict[str, Any]]:
    translation.read(section, {"type": read_elsewhere, "params": read_elsewhere, **tuning("legacy_fusion")}, f"{name}.")
    params = section.get("params") or {}
    if not isinstance(params, Mapping):
        raise ValueError("its params must be an object with keys.")
    return section.get("type"), dict(params)


def _betas(translation: Translation, betas: Any) -> None:
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ValueError("it must be two numbers.")
    translation.set("adam_beta1", betas[0])
    translation.set("adam_beta2", betas[1])


def _bias_correction(translation: Translation, is_on: Any) -> None:
    if not as_flag(is_on):
        raise ValueError("AdamW always corrects its bias here. Remove it.")


def _momentum(translation: Translation, momentum: Any) -> None:
    if momentum:
        translation.set("optim_args", f"momentum={momentum}")


def _warmup_type(translation: Translation, kind: Any) -> None:
    if choose(kind, {"log": True, "linear": False}):
        translation.later(lambda: translation.set("logarithmic_warmup", bool(translation["warmup_steps"])))
    else:
        translation.set("logarithmic_warmup", False)


def _total_steps(translation: Translation, value: Any) -> None:
    """transformers insists that this is the length of the run."""
    if translation.is_open("max_steps") and not translation.is_open("num_train_epochs"):
        raise ValueError('num_train_epochs sets the length of the run too. Write "auto" here, or use max_steps.')
    translation.set("max_steps", as_count(value))


_OPTIMIZER: Table = {"lr": "learning_rate", "weight_decay": "weight_decay"}
_SGD: Table = {**_OPTIMIZER, "momentum": _momentum}
_ADAM: Table = {
    **_OPTIMIZER,
    "betas": _betas,
    "eps": "adam_epsilon",
    "bias_correction": _bias_correction,
    "amsgrad": unsupported("Remove it, or pass an optimizer of your own to the trainer."),
    "adam_w_mode": read_elsewhere,
    **tuning("torch_adam"),
}

_FROM_ZERO = unsupported("The warm-up starts from 0. Remove it.")
_WARMUP: Table = {
    "warmup_num_steps": lambda translation, steps: translation.set("warmup_steps", as_count(steps, least=0)),
    "warmup_type": _warmup_type,
    "last_batch_iteration": lambda translation, index: choose(index, {-1: None}),
}
_TO_PEAK: Table = {**_WARMUP, "warmup_min_lr": _FROM_ZERO, "warmup_max_lr": "learning_rate"}
_COSINE: Table = {
    **_WARMUP,
    "warmup_min_ratio": _FROM_ZERO,
    "cos_min_ratio": lambda translation, ratio: translation.set("lr_scheduler_kwargs", {"min_lr_rate": ratio}),
    "total_num_steps": _total_steps,
}
# Each type's name in transformers, its own defaults, and its table.
_SCHEDULERS = {
    "WarmupLR": ("constant_with_warmup", {}, _TO_PEAK),
    "WarmupDecayLR": ("linear", {"warmup_max_lr": _DEFAULT_RATE}, {**_TO_PEAK, "total_num_steps": _total_steps}),
    "WarmupCosineLR": ("cosine_with_min_lr", {"cos_min_ratio": 0.0001}, _COSINE),
}
