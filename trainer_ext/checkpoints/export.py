"""Writes a folder that plain `from_pretrained` loads. A rank that writes holds one full tensor at a time."""

import contextlib
import fnmatch
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers import PreTrainedModel

from strategies.mesh.collectives import Group
from strategies.parameters.placements import Placements
from strategies.refusal import Refusal
from trainer_ext.checkpoints.folders import staging_for
from trainer_ext.checkpoints.local_files import folder_for
from trainer_ext.checkpoints.manifest import MANIFEST, TRAINER_STATE, open_checkpoint
from trainer_ext.upstream import internals, loading
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecords, copy_file, delete_tree, files_in, matching, move_file, write_file
from trainer_ext.weights.gathering import gathered, ranks_that_see
from trainer_ext.weights.pretrained import WEIGHTS, WEIGHTS_INDEX
from trainer_ext.weights.remote import Location
from trainer_ext.weights.state import meta_state_dict_of, primary_boxes
from trainer_ext.weights.storage import SHARDS, StoredTensors
from trainer_ext.weights.tensor_files import in_file_order, write_tensors

MAX_SHARD_SIZE = "5GB"
_SHARD_FILES = "model-?????-of-?????.safetensors"


@dataclass
class ModelFiles:
    """The files, names and shapes that `model.save_pretrained` gives."""

    tensors: dict[str, dict[str, Tensor]]  # each file's, on the meta device
    sources: dict[str, list[str]]  # the model's tensors that each is made from
    index: dict[str, Any] | None

    @classmethod
    def plan(cls, model: nn.Module | None, meta_state_dict: dict[str, Tensor], max_shard_size: str) -> Self:
        """Tied names share a meta tensor."""
        groups = [[name] for name in meta_state_dict]
        if isinstance(model, PreTrainedModel):
            groups = _conversion_groups(model, _names_to_save(model, meta_state_dict))
        saved = _as_saved(model, {name: meta_state_dict[name] for group in groups for name in group})
        sources: dict[str, list[str]] = {}
        for group in groups:
            likes = {name: meta_state_dict[name] for name in group}
            is_unchanged = all(saved.get(name) is like for name, like in likes.items())  # which spares a slow call
            sources |= dict.fromkeys(likes if is_unchanged else _as_saved(model, likes), group)
        if unmade := saved.keys() - sources.keys():
            raise ValueError(f"converting the weights one by one left out {min(unmade)}")
        split = split_state_dict_into_shards_factory(
            {key: saved[key] for key in sources if key in saved},
            get_storage_size=lambda like: like.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
        files = split.filename_to_tensors.items()
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename} if split.is_sharded else None
        return cls({file: in_file_order({key: saved[key] for key in keys}) for file, keys in files}, sources, index)

    def assign_files(self, writers: list[int]) -> dict[int, list[str]]:
        """Spread over the ranks, and so over the machines. The first file is the first rank's."""
        shares = defaultdict(list)
        for number, file in enumerate(self.tensors):
            shares[writers[number * len(writers) // len(self.tensors)]].append(file)
        return shares

    def reads(self, files: list[str]) -> list[list[str]]:
        """What `write` takes from its `inputs`, in order."""
        return [
            group for file in files for group, _ in itertools.groupby(map(self.sources.__getitem__, self.tensors[file]))
        ]

    def write(
        self, folder: Location, files: list[str], model: nn.Module | None, inputs: Iterator[dict[str, Tensor]]
    ) -> FileRecords:
        def tensors_of(file: str) -> Iterator[Tensor]:
            for _, keys in itertools.groupby(self.tensors[file], self.sources.__getitem__):
                results = _as_saved(model, next(inputs))
                yield from map(results.pop, keys)

        tensors = itertools.chain.from_iterable(map(tensors_of, files))
        records = {file: write_tensors(folder / file, self.tensors[file], lambda _: next(tensors)) for file in files}
        if self.index and next(iter(self.tensors)) in files:
            text = json.dumps(self.index, indent=2, sort_keys=True) + "\n"
            records[WEIGHTS_INDEX] = write_file(folder / WEIGHTS_INDEX, [text.encode()])
        return records


def write_weights(
    folder: Location,
    model: nn.Module | None,
    meta_state_dict: dict[str, Tensor],
    read: Callable[[str], Tensor],
    max_shard_size: str = MAX_SHARD_SIZE,
) -> FileRecords:
    """In one process."""
    plan = ModelFiles.plan(model, meta_state_dict, max_shard_size)
    files = list(plan.tensors)
    return plan.write(folder, files, model, ({name: read(name) for name in group} for group in plan.reads(files)))


def write_weights_together(folder: Location, model: nn.Module, placements: Placements) -> FileRecords:
    """The ranks that see rank 0's `folder` write its files side by side. Returns this rank's. Collective."""
    cpu_group = placements.topology.cpu_world
    plan = None
    with sharing_errors(cpu_group, saving=folder):
        if cpu_group.rank == 0:
            plan = ModelFiles.plan(model, meta_state_dict_of(placements), MAX_SHARD_SIZE)
    plan = cpu_group.broadcast_object(plan, 0)
    shares = plan.assign_files(ranks_that_see(folder, cpu_group))
    own = {name: primary_boxes(placements, p, p.tensor) for p in placements for name in p.names}
    inputs = gathered(own, {rank: plan.reads(files) for rank, files in shares.items()}, cpu_group)
    with sharing_errors(cpu_group, saving=folder):
        try:
            records = plan.write(folder, shares.get(cpu_group.rank, []), model, inputs)
        finally:
            deque(inputs, maxlen=0)  # the other writers still need this rank's parts
    return records


@contextlib.contextmanager
def replacing_model_in(folder: Location, cpu_group: Group) -> Iterator[tuple[Location, FileRecords]]:
    """Gives a folder to write in, and a place to note this rank's files of weights. Collective.

    At no moment does `folder` offer a partial model, or a mix of two.
    """
    staging = staging_for(folder / "model")
    is_first = cpu_group.rank == 0
    own: FileRecords = {}
    try:
        with sharing_errors(cpu_group, saving=folder):
            if is_first:
                delete_tree(staging)
                staging.mkdir(parents=True)
        yield staging, own
    except Exception:
        if is_first:
            with contextlib.suppress(OSError):
                delete_tree(staging)
        raise
    weights = {name for names in cpu_group.all_gather_object(list(own)) for name in names}
    # `from_pretrained` starts from one of these, so the old index goes first and the new one arrives last.
    last = weights & {WEIGHTS, WEIGHTS_INDEX}
    saving = f"{folder} (the new files are kept in {staging})"
    with sharing_errors(cpu_group, saving):
        if is_first and weights:
            (folder / WEIGHTS_INDEX).unlink(missing_ok=True)
    with sharing_errors(cpu_group, saving):
        for name in own.keys() - last:
            move_file(staging / name, folder / name)
    with sharing_errors(cpu_group, saving):
        if is_first:
            for name in [*set(files_in(staging)) - weights, *last]:
                move_file(staging / name, folder / name)
            for path in [*matching(folder, WEIGHTS), *matching(folder, _SHARD_FILES)]:
                if weights and path.name not in weights:
                    path.unlink()
            with contextlib.suppress(OSError):
                delete_tree(staging)


def export_checkpoint(checkpoint: Location, out: Location, max_shard_size: str = MAX_SHARD_SIZE) -> None:
    """In one process, from a checkpoint of any layout."""
    require(Feature.EXPORT)
    manifest = open_checkpoint(checkpoint, Group())
    if manifest is None:
        raise Refusal(f"{checkpoint} is the upstream Trainer's, so from_pretrained loads it as it is.")
    if out.resolve() == checkpoint.resolve():
        raise Refusal(f"Exporting into {checkpoint} itself would change the checkpoint. Give another folder.")
    with replacing_model_in(out, Group()) as (staging, written):
        for name in files_in(checkpoint):
            if not (is_weights(name) or name.startswith(f"{SHARDS}/") or name in (MANIFEST, TRAINER_STATE)):
                copy_file(checkpoint / name, staging / name)
        if not manifest["has_adapters"]:
            stored = StoredTensors(checkpoint, "model")
            homes = {name: name for name in stored.meta_state_dict} | manifest["ties"]
            meta_state_dict = {name: stored.meta_state_dict[home] for name, home in homes.items()}
            written |= write_weights(
                staging, _skeleton(checkpoint), meta_state_dict, lambda name: stored.read(homes[name]), max_shard_size
            )


def is_weights(name: str) -> bool:
    """Of a file that `save_pretrained` writes at the top of its folder."""
    return name in (WEIGHTS, WEIGHTS_INDEX) or fnmatch.fnmatch(name, _SHARD_FILES)


def _as_saved(model: nn.Module | None, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return loading.as_saved(model, tensors) if isinstance(model, PreTrainedModel) else tensors


def _names_to_save(model: PreTrainedModel, meta_state_dict: dict[str, Tensor]) -> list[str]:
    # transformers tells ties by their storage, which meta tensors lack.
    stand_ins = {id(like): torch.empty(1, device="cpu") for like in meta_state_dict.values()}
    unsaved = loading.unsaved_names(model)
    state = {name: stand_ins[id(like)] for name, like in meta_state_dict.items() if name not in unsaved}
    return list(internals.remove_tied_weights_from_state_dict(state, model))


def _conversion_groups(model: PreTrainedModel, names: list[str]) -> list[list[str]]:
    """Tensors that are fused again on disk must be read together."""
    transforms = loading.weight_conversions(model)
    if transforms is None:
        transforms = internals.get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, internals.WeightConverter)]
    groups = defaultdict(list)
    for name in names:
        name_on_disk, _ = internals.rename_source_key(name, [], converters)
        groups[name_on_disk].append(name)
    return list(groups.values())


def _skeleton(checkpoint: Location) -> PreTrainedModel | None:
    """The model without weights, if its class is one of transformers' own. No code is taken from the folder."""
    config = checkpoint / "config.json"
    names = json.loads(config.read_text()).get("architectures") if config.exists() else None
    cls = getattr(transformers, names[0], None) if names else None
    if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)) or cls.config_class is None:
        return None
    with folder_for(checkpoint) as local, torch.device("meta"):
        if local != checkpoint:
            copy_file(config, local / config.name)
        return cls(cls.config_class.from_json_file(local / config.name))
