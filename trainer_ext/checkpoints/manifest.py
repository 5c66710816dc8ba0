"""A checkpoint's manifest, and the check of its files against it before anything is loaded."""

import json
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerState

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.runtime.logs import logger
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.files import FileRecords, becomes_visible, names_in, record_of, sizes_in
from trainer_ext.weights.pretrained import WEIGHTS, weight_files
from trainer_ext.weights.remote import Location, RemotePath
from trainer_ext.weights.storage import SHARDS, checksums_of
from trainer_ext.weights.tensor_files import read_meta_state_dict
from trainer_ext.weights.values import encode, read_json, write_json

FORMAT = "trainer-ext"
VERSION = 2
MANIFEST = "checkpoint.json"
TRAINER_STATE = "trainer_state.json"

Manifest = dict[str, Any]


def write_manifest(folder: Location, contents: Manifest, files: FileRecords) -> None:
    manifest = {"format": FORMAT, "version": VERSION} | contents
    write_json(folder / MANIFEST, manifest | {"crc32": _checksum(manifest), "files": dict(sorted(files.items()))})


def read_manifest(folder: Location) -> Manifest | None:
    """None for a checkpoint of the upstream Trainer's."""
    names = names_in(folder)
    if not names:
        raise Refusal(f"There is no checkpoint at {folder}. Give a folder such as OUTPUT_DIR/checkpoint-500.")
    if not names & {MANIFEST, SHARDS}:
        return None
    manifest = _read(folder, MANIFEST)
    if not isinstance(manifest, dict) or not {"format", "version", "files"} <= manifest.keys():
        raise _damaged(folder, f"{MANIFEST} is not a manifest")
    if ("crc32" in manifest or manifest["version"] == VERSION) and manifest.get("crc32") != _checksum(manifest):
        raise _damaged(folder, f"{MANIFEST} has changed since it was saved")
    if manifest["format"] != FORMAT or manifest["version"] > VERSION:
        raise Refusal(
            f"{folder} has version {manifest['version']} of the format {manifest['format']!r}, and this "
            f"release reads {FORMAT!r} up to version {VERSION}. Upgrade trainer-ext."
        )
    return manifest


def open_checkpoint(folder: Location, cpu_group: Group, verifies: bool = True) -> Manifest | None:
    """Rank 0 reads the manifest, and the ranks share the reading of the files. Collective."""
    manifest = sizes = None
    with sharing_errors(cpu_group):
        if cpu_group.rank == 0:
            manifest = read_manifest(folder)
        if cpu_group.rank == 0 and verifies:
            sizes = sizes_in(folder)
            _check_trainer_state(folder)
            if manifest is None:
                _check_upstream(folder, sizes)
    manifest, sizes = cpu_group.broadcast_object((manifest, sizes), 0)
    if manifest is not None and verifies:
        with sharing_errors(cpu_group):
            if not becomes_visible(folder / MANIFEST):
                raise Refusal(f"Rank {cpu_group.rank} doesn't see {folder}. Put it where all machines can read it.")
            for name in list(manifest["files"])[cpu_group.rank :: cpu_group.size]:
                try:
                    _check_file(folder, name, manifest["files"], sizes)
                except Damaged:
                    if name != TRAINER_STATE:
                        raise
                    logger.warning(f"{folder / name} was edited after it was saved, and is taken as it is now.")
    return manifest


def _check_trainer_state(folder: Location) -> None:
    """It is text that users edit, so it need only make sense."""
    fields = _read(folder, TRAINER_STATE, json.loads)
    try:
        step = TrainerState(**fields).global_step
    except TypeError as error:
        raise _damaged(folder, f"{TRAINER_STATE} is no TrainerState ({error})") from None
    if not isinstance(step, int) or step < 0:
        raise _damaged(folder, f"{TRAINER_STATE} has global_step={step!r}")


def _check_file(folder: Location, name: str, records: dict[str, Any], sizes: dict[str, int]) -> None:
    """Version 1 records a size alone."""
    path = folder / name
    record = records[name]
    size = record if isinstance(record, int) else record.get("size")
    if name not in sizes:
        raise _damaged(folder, f"{name} is missing")
    if name.endswith(".safetensors") and sizes[name] != size:
        raise _damaged(folder, f"{name} has {sizes[name]} bytes of {size}")
    if isinstance(path, RemotePath) and name.endswith(".safetensors") and checksums_of(name) in records:
        return  # each range is checked as it is read
    if isinstance(record, dict) and record_of(path, sizes[name]) != record:
        edited = "" if name.startswith(SHARDS) else f' If you edited it, take it out of "files" in {MANIFEST}.'
        raise _damaged(folder, f"{name} has changed since it was saved", edited)
    if isinstance(record, int) and name.endswith(".json"):
        _read(folder, name)
    elif isinstance(record, int) and name.endswith(".safetensors") and isinstance(path, Path):
        read_meta_state_dict(path)


def _check_upstream(folder: Location, sizes: dict[str, int]) -> None:
    """Without a manifest, check that each file can be parsed. The upstream Trainer writes its state last."""
    has_pickles = any(name.endswith((".pt", ".pth")) and "/" not in name for name in sizes)
    for name in ("optimizer.pt", "scheduler.pt"):
        if has_pickles and name not in sizes:
            raise _damaged(folder, f"{name} is missing")
    if isinstance(folder, RemotePath):
        return  # an object is whole, or it is not there
    for path in [*weight_files(folder), *folder.rglob("adapter_model.safetensors")] or [folder / WEIGHTS]:
        read_meta_state_dict(path)
    for path in [*folder.glob("*.pt"), *folder.glob("*.pth")]:
        if not zipfile.is_zipfile(path):
            raise _damaged(folder, f"{path.name} is cut short")


def _checksum(manifest: Manifest) -> int:
    """Damage to `files` shows as a file that doesn't match."""
    covered = {key: value for key, value in manifest.items() if key not in ("files", "crc32")}
    return zlib.crc32(json.dumps(encode(covered), sort_keys=True).encode())


def _read(folder: Location, name: str, parse: Callable[[bytes], Any] | None = None) -> Any:
    try:
        return parse((folder / name).read_bytes()) if parse else read_json(folder / name)
    except FileNotFoundError:
        raise _damaged(folder, f"{name} is missing") from None
    except (ValueError, TypeError, KeyError):
        raise _damaged(folder, f"{name} is cut short or garbled") from None


def _damaged(folder: Location, cause: str, advice: str = "") -> Damaged:
    return Damaged(f"{folder} is damaged: {cause}. Restore that file, or use an earlier checkpoint.{advice}")
