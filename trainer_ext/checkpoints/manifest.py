"""A checkpoint's manifest, and the check of every file against it before anything is loaded."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.files import FileRecords, becomes_visible, record_of
from trainer_ext.weights.pretrained import WEIGHTS, weight_files
from trainer_ext.weights.storage import SHARDS
from trainer_ext.weights.tensor_files import read_meta_state_dict
from trainer_ext.weights.values import encode, read_json, write_json

FORMAT = "trainer-ext"
VERSION = 2
MANIFEST = "checkpoint.json"
TRAINER_STATE = "trainer_state.json"

Manifest = dict[str, Any]


def write_manifest(folder: Path, contents: Manifest, files: FileRecords) -> None:
    manifest = {"format": FORMAT, "version": VERSION} | contents
    write_json(folder / MANIFEST, manifest | {"crc32": _checksum(manifest), "files": dict(sorted(files.items()))})


def read_manifest(folder: Path) -> Manifest | None:
    """None for a checkpoint of the upstream Trainer's."""
    if not folder.is_dir():
        raise Refusal(f"There is no checkpoint at {folder}. Give a folder such as OUTPUT_DIR/checkpoint-500.")
    if not (folder / MANIFEST).exists() and not (folder / SHARDS).exists():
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


def open_checkpoint(folder: Path, cpu_group: Group, verifies: bool = True) -> Manifest | None:
    """Rank 0 reads the manifest, and the ranks share the reading of the files. Collective."""
    manifest = None
    with sharing_errors(cpu_group):
        if cpu_group.rank == 0 and (manifest := read_manifest(folder)) is None and verifies:
            _check_upstream(folder)
    manifest = cpu_group.broadcast_object(manifest, 0)
    if manifest is not None and verifies:
        with sharing_errors(cpu_group):
            if not becomes_visible(folder / MANIFEST):
                raise Refusal(f"Rank {cpu_group.rank} doesn't see {folder}. Put it where all machines can read it.")
            for name, record in list(manifest["files"].items())[cpu_group.rank :: cpu_group.size]:
                _check_file(folder, name, record)
    return manifest


def _check_file(folder: Path, name: str, record: dict[str, int] | int) -> None:
    """Version 1 records a size alone."""
    path = folder / name
    size = record if isinstance(record, int) else record.get("size")
    if not path.is_file():
        raise _damaged(folder, f"{name} is missing")
    if name.endswith(".safetensors") and path.stat().st_size != size:
        raise _damaged(folder, f"{name} has {path.stat().st_size} bytes of {size}")
    if isinstance(record, dict) and record_of(path) != record:
        edited = "" if name.startswith(SHARDS) else f' If you edited it, take it out of "files" in {MANIFEST}.'
        raise _damaged(folder, f"{name} has changed since it was saved", edited)
    if isinstance(record, int) and name.endswith(".json"):
        _read(folder, name)
    elif isinstance(record, int) and name.endswith(".safetensors"):
        read_meta_state_dict(path)


def _check_upstream(folder: Path) -> None:
    """Without a manifest, check that each file can be parsed. The upstream Trainer writes its state last."""
    _read(folder, TRAINER_STATE)
    for path in [*weight_files(folder), *folder.rglob("adapter_model.safetensors")] or [folder / WEIGHTS]:
        read_meta_state_dict(path)
    pickles = [*folder.glob("*.pt"), *folder.glob("*.pth")]
    for path in [*pickles, folder / "optimizer.pt", folder / "scheduler.pt"] if pickles else []:
        if not zipfile.is_zipfile(path):
            raise _damaged(folder, f"{path.name} is {'cut short' if path.exists() else 'missing'}")


def _checksum(manifest: Manifest) -> int:
    """Damage to `files` shows as a file that doesn't match."""
    covered = {key: value for key, value in manifest.items() if key not in ("files", "crc32")}
    return zlib.crc32(json.dumps(encode(covered), sort_keys=True).encode())


def _read(folder: Path, name: str) -> Any:
    try:
        return read_json(folder / name)
    except FileNotFoundError:
        raise _damaged(folder, f"{name} is missing") from None
    except (ValueError, TypeError, KeyError):
        raise _damaged(folder, f"{name} is cut short or garbled") from None


def _damaged(folder: Path, cause: str, advice: str = "") -> Damaged:
    return Damaged(f"{folder} is damaged: {cause}. Restore that file, or use an earlier checkpoint.{advice}")
