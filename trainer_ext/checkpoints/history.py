"""Lists the checkpoints in an output folder, finds the newest, and deletes old ones.

Step numbers cannot order them, since a new run starts again from 0. So each manifest has its run's id and its time.
While a folder also holds checkpoints of earlier runs, an empty marker file names the present run.
"""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from trainer_ext.checkpoints import folders
from trainer_ext.checkpoints.manifest import Manifest, read_manifest
from trainer_ext.weights.errors import Damaged

_PRESENT_RUN = "_run-"


class SavedCheckpoint(NamedTuple):
    saved_at: int  # 0 for version 1 and the upstream Trainer's, which thus go by their steps
    step: int
    folder: Path
    run: str  # "" for those
    manifest: Manifest
    damage: str | None  # where the manifest cannot be read


def newest_first(output_dir: Path) -> list[SavedCheckpoint]:
    found = []
    for folder in output_dir.glob("*checkpoint-*"):
        match = re.fullmatch(rf"(?:{folders.PARTIAL})?checkpoint-(\d+)", folder.name)
        if match and folder.is_dir() and not folders.is_unfinished(folder):
            try:
                manifest = read_manifest(folder) or {}
                damage = None
            except Damaged as error:
                manifest = {}
                damage = str(error)
            saved_at, run = manifest.get("saved_at", 0), manifest.get("run", "")
            found.append(SavedCheckpoint(saved_at, int(match[1]), folder, run, manifest, damage))
    return sorted(found, reverse=True)


def is_newest(folder: Path) -> bool:
    return folder.exists() and folder in [each.folder for each in newest_first(folder.parent)[:1]]


def present_run(output_dir: Path, saved: list[SavedCheckpoint]) -> str | None:
    marked = [mark.name.removeprefix(_PRESENT_RUN) for mark in output_dir.glob(f"{_PRESENT_RUN}*")]
    runs = [each.run for each in saved if each.run in marked or not marked]
    return next(iter(runs + marked), None)


def mark_present_run(output_dir: Path, run: str, saved: list[SavedCheckpoint]) -> None:
    own = output_dir / f"{_PRESENT_RUN}{run}" if any(each.run != run for each in saved) else None
    if own and not own.exists():
        own.write_bytes(b"")
    for mark in set(output_dir.glob(f"{_PRESENT_RUN}*")) - {own}:
        mark.unlink()


def rotate(output_dir: Path, limit: int | None, best: str | None) -> None:
    """Keeps the newest and the best. Upstream's goes by the folders' times or numbers, and so may delete the newest."""
    is_limited = limit is not None and limit > 0
    if not (is_limited or any(output_dir.glob(f"{_PRESENT_RUN}*"))):
        return
    saved = newest_first(output_dir)
    run = saved[0].run
    kept = [each for each in saved if each is saved[0] or (best and each.folder == Path(best))]
    others = sorted((each for each in saved if each not in kept), key=lambda each: each.run != run)
    for each in others[max(limit - len(kept), 0) :] if limit and is_limited else ():
        shutil.rmtree(each.folder, ignore_errors=True)
        saved.remove(each)
    mark_present_run(output_dir, run, saved)
