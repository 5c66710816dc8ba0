"""Writes a folder that plain `from_pretrained` loads, holding one full tensor at a time."""

import contextlib
import functools
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, apply_converters, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from strategies.placements import Placement, Placements, local_part
from strategies.refusal import Refusal
from trainer_ext.checkpoints import folders
from trainer_ext.weights.errors import together
from trainer_ext.weights.pretrained import WEIGHTS, WEIGHTS_INDEX
from trainer_ext.weights.storage import SHARDS, StoredTensors
from trainer_ext.weights.tensor_files import TensorFile

MAX_SHARD_SIZE = "5GB"
_SHARD_FILES = "model-?????-of-?????.safetensors"

Read = Callable[[str], Tensor]


def on_first_rank(placements: Placements, folder: Path, write: Callable[[Read], object]) -> None:
    """Rank 0 runs `write(read)`, and the others send their pieces of each tensor that it reads. Collective."""
    cpu_group = placements.topology.cpu_world
    by_name = {name: placement for placement in placements for name in placement.names}
    own = {p.name: [piece for piece in placements.pieces(p) if piece.is_primary] for p in placements}
    everyones = cpu_group.all_gather_object(own)

    def own_parts(placement: Placement) -> Iterator[Tensor]:
        return (local_part(placement.tensor)[piece.local] for piece in own[placement.name])

    def read(name: str) -> Tensor:
        placement = by_name[name]
        full = torch.empty(placement.shape, dtype=placement.tensor.dtype, device="cpu")
        cpu_group.broadcast_object(name, 0)
        for piece, part in zip(own[placement.name], own_parts(placement), strict=True):
            full[piece.full] = part
        for rank in cpu_group.peers:
            for piece in everyones[rank][placement.name]:
                box = full[piece.full]
                box.copy_(cpu_group.recv(box if box.is_contiguous() else box.new_empty(box.shape), rank).wait())
        return full

    while cpu_group.rank > 0 and (name := cpu_group.broadcast_object(None, 0)) is not None:
        for part in own_parts(by_name[name]):
            cpu_group.send(part.cpu().contiguous(), 0).wait()
    with together(cpu_group, saving=folder):
        if cpu_group.rank == 0:
            try:
                write(read)
            finally:
                cpu_group.broadcast_object(None, 0)


def write_weights(
    folder: Path,
    model: nn.Module | None,
    meta_state_dict: dict[str, Tensor],
    read: Read,
    max_shard_size: str = MAX_SHARD_SIZE,
) -> None:
    """The files, names and shapes that `model.save_pretrained` gives. Tied names share a meta tensor."""
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    groups = [[name] for name in meta_state_dict]
    if isinstance(model, PreTrainedModel):
        groups = _conversion_groups(model, _names_to_save(model, meta_state_dict))
        convert = functools.partial(revert_weight_conversion, model)
    saved = convert({name: meta_state_dict[name] for group in groups for name in group})
    split = split_state_dict_into_shards_factory(
        saved,
        get_storage_size=lambda like: like.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    files = {
        name: TensorFile(folder / name, {key: saved[key] for key in keys})
        for name, keys in split.filename_to_tensors.items()
    }
    for group in groups:
        results = convert({name: read(name) for name in group})
        for key in list(results):
            files[split.tensor_to_filename[key]].write(key, results.pop(key))
    if unwritten := [key for file in files.values() for key in file.unwritten]:
        raise ValueError(f"converting the weights one by one left out {unwritten[0]}")
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


@contextlib.contextmanager
def replacing_model_in(folder: Path) -> Iterator[Path]:
    """Gives a folder to write in. At no moment does `folder` offer a partial model, or a mix of two."""
    staging = folders.staging_for(folder / "model")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name in (WEIGHTS, WEIGHTS_INDEX))
        folders.flush(files)
        stale = {*folder.glob(WEIGHTS), *folder.glob(_SHARD_FILES)}
        has_weights = any(path.name in (WEIGHTS, WEIGHTS_INDEX) for path in files)
        if has_weights:
            (folder / WEIGHTS_INDEX).unlink(missing_ok=True)
        for path in files:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            stale.discard(path.replace(target))
        for path in stale if has_weights else ():
            path.unlink()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def export_checkpoint(checkpoint: Path, out: Path, max_shard_size: str = MAX_SHARD_SIZE) -> None:
    """In one process, from a checkpoint of any layout."""
    manifest = folders.inspect(checkpoint)
    if manifest is None:
        raise Refusal(f"{checkpoint} is the upstream Trainer's, so from_pretrained loads it as it is.")
    if out.resolve() == checkpoint.resolve():
        raise Refusal(f"Exporting into {checkpoint} itself would change the checkpoint. Give another folder.")
    with replacing_model_in(out) as staging:
        for name in manifest["files"]:
            is_weights = name in (WEIGHTS, WEIGHTS_INDEX) or Path(name).match(_SHARD_FILES)
            if not (is_weights or name.startswith(f"{SHARDS}/") or name == folders.TRAINER_STATE):
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(checkpoint / name, staging / name)
        if not manifest["has_adapters"]:
            stored = StoredTensors(checkpoint, "model")
            homes = {name: name for name in stored.meta_state_dict} | manifest["ties"]
            meta_state_dict = {name: stored.meta_state_dict[home] for name, home in homes.items()}
            write_weights(
                staging, _skeleton(checkpoint), meta_state_dict, lambda name: stored.read(homes[name]), max_shard_size
            )


def _names_to_save(model: PreTrainedModel, meta_state_dict: dict[str, Tensor]) -> list[str]:
    # transformers tells ties by their storage, which meta tensors lack.
    stand_ins = {id(like): torch.empty(1, device="cpu") for like in meta_state_dict.values()}
    unsaved = model._keys_to_ignore_on_save or ()
    state = {name: stand_ins[id(like)] for name, like in meta_state_dict.items() if name not in unsaved}
    return list(remove_tied_weights_from_state_dict(state, model))


def _conversion_groups(model: PreTrainedModel, names: list[str]) -> list[list[str]]:
    """Tensors that are fused again on disk must be read together."""
    transforms = getattr(model, "_weight_conversions", None)
    transforms = get_model_conversion_mapping(model, add_legacy=False) if transforms is None else transforms
    converters: list[Any] = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, WeightConverter)]
    groups = defaultdict(list)
    for name in names:
        groups[apply_converters(name, converters)[0]].append(name)
    return list(groups.values())


def _skeleton(checkpoint: Path) -> PreTrainedModel | None:
    """The model without weights, if its class is one of transformers' own. No code is taken from the folder."""
    config = checkpoint / "config.json"
    names = json.loads(config.read_text()).get("architectures") if config.exists() else None
    cls = getattr(transformers, names[0], None) if names else None
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)) or cls.config_class is None:
        return None
    with torch.device("meta"):
        return cls(cls.config_class.from_json_file(config))
