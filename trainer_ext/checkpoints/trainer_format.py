"""Reads a checkpoint of the upstream `Trainer`. Its pickles are loaded with `weights_only`, as it does itself."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerState

from strategies.parameters.placements import Placements
from strategies.refusal import Refusal
from trainer_ext.checkpoints.manifest import TRAINER_STATE
from trainer_ext.checkpoints.optimizer_state import NamedOptimizer, flatten
from trainer_ext.checkpoints.position import Position, Resumption
from trainer_ext.training.data.dataloader import ReplicaLoader
from trainer_ext.upstream import internals, loading
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.pretrained import PretrainedTensors, weight_files
from trainer_ext.weights.state import adapter_keys, has_adapters, load_weights, meta_state_dict_of


def load_upstream_weights(folder: Path, model: Any, placements: Placements, misfits: list[str]) -> None:
    if has_adapters(model):
        for adapter in model.peft_config:
            _load_adapter(folder if adapter == "default" else folder / adapter, model, placements, adapter)
        return
    source = PretrainedTensors(weight_files(folder))
    if isinstance(model, PreTrainedModel):
        source.convert_for(model, internals.get_model_conversion_mapping(model), meta_state_dict_of(placements))
    unsaved = loading.unsaved_names(model)
    load_weights(source, placements, [p for p in placements if p.name not in unsaved], folder, misfits)


def load_upstream_optimizer(folder: Path, optimizer: NamedOptimizer, scheduler: Any) -> None:
    saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True)
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    own_sizes = list(map(len, optimizer.groups))
    if sizes != own_sizes:
        raise Refusal(
            f"The optimizer in {folder} has groups of {sizes} parameters, and this run's has {own_sizes}. Freeze "
            "and group them as before."
        )
    entries: dict[str, Any] = {}
    groups = []
    for group, names in zip(saved["param_groups"], optimizer.groups, strict=True):
        groups.append(group | {"params": names})
        for number, name in zip(group["params"], names, strict=True):
            entries |= {f"{name}/{key}": value for key, value in flatten(saved["state"].get(number, {}))}
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    optimizer.load(optimizer.settings() | {"groups": groups}, _TensorsInMemory(tensors), entries, folder)
    scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))


def upstream_resumption(folder: Path, loader: ReplicaLoader, micro_batches_in_step: int) -> Resumption:
    """The upstream Trainer keeps no place in the data, but `state.epoch` tells how far it had come."""
    state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
    files = sorted(folder.glob("rng_state*.pth"))
    epoch, share = divmod(state.epoch or 0.0, 1)
    num_processes = max(len(files), 1)
    batch_size = getattr(loader, "batch_size", None)
    saved_size = (state.train_batch_size or batch_size) if batch_size else 1
    try:
        num_rows = len(loader.loader) * (batch_size or 1)  # type: ignore[arg-type]
        num_rows = num_rows if batch_size in (None, saved_size) else len(loader.dataset)
        num_rounds = -(-num_rows // (saved_size * num_processes))
        num_read = round(share * num_rounds) * num_processes * saved_size
        num_steps = -(-num_read // (micro_batches_in_step * (batch_size or 1)))
    except TypeError:  # for a stream it is the share of max_steps, and the global batch must be the same
        num_steps = round(share * state.max_steps)
        num_read = num_steps * micro_batches_in_step * (batch_size or 1)
    rng_states = {}
    if files:
        with internals.safe_globals():
            saved = torch.load(files[0], weights_only=True)
        on_device = saved.get("cuda", saved["cpu"])
        rng_states["common"] = {name: saved[name] for name in ("python", "numpy", "cpu")}
        rng_states["common"]["device"] = on_device[0] if isinstance(on_device, list) else on_device
    return Resumption(Position(int(epoch), num_steps, num_read), rng_states, replays=True)


def _load_adapter(folder: Path, model: Any, placements: Placements, adapter: str) -> None:
    file = folder / "adapter_model.safetensors"
    if not file.exists():
        raise Refusal(f"{file} is missing, and the model has the adapter {adapter!r}. Build it as the saved run did.")
    source = PretrainedTensors([file])
    keys = adapter_keys(model, placements, adapter)
    prefix = "base_model.model." if isinstance(model, PreTrainedModel) else ""
    names = {prefix + key: placement.name for key, placement in keys.items()}
    source.rename({key: names.get(key, key) for key in source.meta_state_dict})
    load_weights(source, placements, keys.values(), folder, ())


class _TensorsInMemory:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.meta_state_dict = tensors

    def read_into(self, tensors: dict[str, Boxes]) -> None:
        for name, boxes in tensors.items():
            for box, part in boxes.slices():
                part.copy_(self.meta_state_dict[name][box])
