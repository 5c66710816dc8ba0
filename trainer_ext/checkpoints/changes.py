"""Compares a resumed run's settings with the saved ones. A different model is refused, and other changes are logged."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from transformers import PreTrainedConfig, TrainingArguments
from transformers.trainer_utils import has_length

from trainer_ext.checkpoints.manifest import Manifest

Settings = dict[str, Any]

_ARGUMENTS = ["max_steps", "num_train_epochs", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "seed"]
_ARGUMENTS += ["data_seed", "max_grad_norm", "label_smoothing_factor", "train_sampling_strategy", "bf16", "fp16"]
# Keys of a configuration that training doesn't read.
_BOOKKEEPING = re.compile(
    r"_.*|.*_version|architectures|auto_map.*|use_cache|output_(attentions|hidden_states)|return_dict|id2label|label2id"
    r"|problem_type|inference_mode|initializer_\w+|init_\w+|(torch_)?dtype|(bos|eos)_token_id"
    r"|gradient_checkpointing|chunk_size_feed_forward"
)
# Keys that may change on a resume, since the saved weights still fit.
_TUNABLE = re.compile(r".*(drop|_coef|_weight$|jitter|name_or_path|revision).*|pad_token_id|output_router_logits")
_NUM_SAMPLED_ROWS = 16


def model_settings(model: Any) -> Settings:
    """Its configuration and its adapters', flat."""
    settings = _of_config(config) if isinstance(config := getattr(model, "config", None), PreTrainedConfig) else {}
    for name, adapter in (getattr(model, "peft_config", None) or {}).items():
        settings |= _flat(dataclasses.asdict(adapter), f"adapter.{name}.")
    return settings


def run_settings(args: TrainingArguments, dataset: Any) -> Settings:
    settings = _flat({name: getattr(args, name, None) for name in _ARGUMENTS})
    if has_length(dataset):
        settings["the training data's number of rows"] = count = len(dataset)
        rows = [_stored_row(dataset, at) for at in range(0, count, max(count // _NUM_SAMPLED_ROWS, 1))]
        if all(row is not None for row in rows):
            settings["the checksum of a sample of the training data"] = checksum(rows)
    return settings


def saved_model_settings(folder: Path, manifest: Manifest | None, model: Any) -> Settings:
    if manifest and "model" in manifest:
        return manifest["model"]
    config = getattr(model, "config", None)
    file = folder / "config.json"
    return _of_config(config.from_json_file(file)) if isinstance(config, PreTrainedConfig) and file.exists() else {}


def differences(saved: Settings, now: Settings) -> dict[str, str]:
    """A key that one side lacks comes from another version of a library, and is ignored."""
    return {
        key: f"{key} was {saved[key]} and is now {now[key]}" for key in saved if now.get(key, saved[key]) != saved[key]
    }


def is_tunable(key: str) -> bool:
    return bool(_TUNABLE.fullmatch(key.rpartition(".")[2]))


def checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, default=_plain, skipkeys=True).encode()):08x}"


def _stored_row(dataset: Any, at: int) -> Any:
    """None where reading it would run the user's code, which may draw random numbers or keep a state."""
    if type(dataset) in (list, tuple, TensorDataset):
        return dataset[at]
    if type(dataset) is Subset:
        return _stored_row(dataset.dataset, int(dataset.indices[at]))
    if type(dataset).__module__ == "datasets.arrow_dataset":
        return dataset.with_format("arrow")[at].to_pydict()
    return None


def _of_config(config: PreTrainedConfig) -> Settings:
    return _flat(config.to_dict())


def _flat(settings: Mapping[Any, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if _BOOKKEEPING.fullmatch(str(key)):
            continue
        if isinstance(value, Mapping) and value:
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.loads(json.dumps(value, default=_plain, skipkeys=True), parse_constant=str)
    return flat


def _plain(value: Any) -> Any:
    """For what JSON lacks. An object's `repr` may hold its address, so only its type counts."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.reshape(-1)[:4096].tolist()
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return zlib.crc32(value) if isinstance(value, bytes) else type(value).__name__
