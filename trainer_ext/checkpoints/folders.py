"""A checkpoint's folder appears whole or not at all, and is checked before anything is read from it.

It is written under another name, flushed to disk and then renamed. Its manifest lists every file's size.
"""

import json
import os
import re
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from strategies.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.weights.errors import Damaged, together
from trainer_ext.weights.pretrained import WEIGHTS, weight_files
from trainer_ext.weights.storage import SHARDS
from trainer_ext.weights.tensor_files import read_meta_state_dict
from trainer_ext.weights.values import read_json, write_json

FORMAT, VERSION = "trainer-ext", 1
MANIFEST, TRAINER_STATE = "checkpoint.json", "trainer_state.json"
# The upstream Trainer neither counts such folders as checkpoints nor uploads them.
_PARTIAL, _REPLACED = "_partial-", "_replaced-"
_PROPAGATION_SECONDS = 5  # for a network file system to show a new file elsewhere

Manifest = dict[str, Any]


def staging_for(folder: Path) -> Path:
    return folder.with_name(_PARTIAL + folder.name)


def clear_leftovers(output_dir: Path) -> None:
    """Tidy up after a save that was killed."""
    for replaced in output_dir.glob(f"{_REPLACED}checkpoint-*"):
        folder = replaced.with_name(replaced.name.removeprefix(_REPLACED))
        if folder.exists():
            shutil.rmtree(replaced)
        else:
            replaced.rename(folder)
    for partial in output_dir.glob(f"{_PARTIAL}checkpoint-*"):
        shutil.rmtree(partial)


def flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def commit(folder: Path, contents: Manifest) -> None:
    """Give the staged folder its manifest and its name."""
    staging, replaced = staging_for(folder), folder.with_name(_REPLACED + folder.name)
    paths = sorted(staging.rglob("*"))
    sizes = {path.relative_to(staging).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    write_json(staging / MANIFEST, {"format": FORMAT, "version": VERSION} | contents | {"files": sizes})
    flush([*paths, staging / MANIFEST, staging])
    if folder.exists():
        folder.rename(replaced)
    staging.rename(folder)
    flush([folder.parent])
    shutil.rmtree(replaced, ignore_errors=True)


def inspect(folder: Path) -> Manifest | None:
    """The manifest of a complete checkpoint, or None for one of the upstream Trainer's."""
    if not folder.is_dir():
        raise Refusal(f"There is no checkpoint at {folder}. Give a folder such as OUTPUT_DIR/checkpoint-500.")
    if not (folder / MANIFEST).exists() and not (folder / SHARDS).exists():
        _check_upstream(folder)
        return None
    manifest = _read(folder, MANIFEST)
    if manifest.get("format") != FORMAT or manifest["version"] > VERSION:
        raise Refusal(
            f"{folder} has version {manifest.get('version')} of the format {manifest.get('format')!r}, and this "
            f"release reads {FORMAT!r} up to version {VERSION}. Upgrade trainer-ext."
        )
    for name, size in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        found = (folder / name).stat().st_size
        if found != size and name.endswith(".json"):  # people edit these, so there only the syntax counts
            _read(folder, name)
        elif found != size and name.endswith(".safetensors"):
            raise _damaged(folder, f"{name} has {found} bytes of {size}")
    return manifest


def newest_first(output_dir: Path) -> list[Path]:
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, folders), key=lambda path: -int(path.name.removeprefix("checkpoint-")))


def check_shared(output_dir: Path, cpu_group: Group) -> None:
    """Rank 0 leaves a file that every rank must see and write beside. Collective."""
    probe = output_dir / cpu_group.broadcast_object(f"{_PARTIAL}probe-{uuid.uuid4().hex}", 0)
    try:
        with together(cpu_group, saving=output_dir):
            if cpu_group.rank == 0:
                probe.mkdir(parents=True)
        with together(cpu_group, saving=output_dir):
            deadline = time.monotonic() + _PROPAGATION_SECONDS
            while not probe.exists():
                if time.monotonic() > deadline:
                    raise Refusal(
                        f"Rank {cpu_group.rank} doesn't see what rank 0 writes in {output_dir}, and each rank saves "
                        "its own part of a checkpoint. Put output_dir on a file system that all machines share."
                    )
                time.sleep(0.2)
            (probe / str(cpu_group.rank)).touch()
    finally:
        if cpu_group.rank == 0:
            shutil.rmtree(probe, ignore_errors=True)


def _check_upstream(folder: Path) -> None:
    """Without a manifest, each file has to vouch for itself. The upstream Trainer writes its state last."""
    _read(folder, TRAINER_STATE)
    for path in [*weight_files(folder), *folder.rglob("adapter_model.safetensors")] or [folder / WEIGHTS]:
        read_meta_state_dict(path)
    pickles = [*folder.glob("*.pt"), *folder.glob("*.pth")]
    for path in [*pickles, folder / "optimizer.pt", folder / "scheduler.pt"] if pickles else []:
        if not zipfile.is_zipfile(path):
            raise _damaged(folder, f"{path.name} is {'cut short' if path.exists() else 'missing'}")


def _read(folder: Path, name: str) -> Any:
    try:
        return read_json(folder / name)
    except FileNotFoundError:
        raise _damaged(folder, f"{name} is missing") from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise _damaged(folder, f"{name} is cut short") from None


def _damaged(folder: Path, cause: str) -> Damaged:
    return Damaged(f"{folder} is incomplete: {cause}. Restore that file, or use an earlier checkpoint.")
