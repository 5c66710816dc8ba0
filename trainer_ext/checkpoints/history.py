"""Lists the checkpoints in a run's folder, finds the newest, and deletes old ones.

Step numbers cannot order them, since a new run starts again from 0. So each manifest has its run's id and its time.
While a folder also holds checkpoints of earlier runs, an empty marker file names the present run.
"""

import contextlib
import re
from typing import NamedTuple

from trainer_ext.checkpoints import folders
from trainer_ext.checkpoints.manifest import Manifest, read_manifest
from trainer_ext.weights.errors import Damaged
from trainer_ext.weights.files import matching
from trainer_ext.weights.remote import Location

_PRESENT_RUN = "_run-"


class SavedCheckpoint(NamedTuple):
    saved_at: int  # 0 for version 1 and the upstream Trainer's, which thus go by their steps
    step: int
    folder: Location
    run: str  # "" for those
    manifest: Manifest
    damage: str | None  # where the manifest cannot be read


def newest_first(run_dir: Location) -> list[SavedCheckpoint]:
    found = []
    for folder in matching(run_dir, "*checkpoint-*"):
        match = re.fullmatch(rf"(?:{folders.PARTIAL})?checkpoint-(\d+)", folder.name)
        if match and folders.holds_save(folder):
            try:
                manifest = read_manifest(folder) or {}
                damage = None
            except Damaged as error:
                manifest = {}
                damage = str(error)
            saved_at, run = manifest.get("saved_at", 0), manifest.get("run", "")
            found.append(SavedCheckpoint(saved_at, int(match[1]), folder, run, manifest, damage))
    return sorted(found, reverse=True)


def present_run(run_dir: Location, saved: list[SavedCheckpoint]) -> str | None:
    marked = [mark.name.removeprefix(_PRESENT_RUN) for mark in matching(run_dir, f"{_PRESENT_RUN}*")]
    runs = [each.run for each in saved if each.run in marked or not marked]
    return next(iter(runs + marked), None)


def mark_present_run(run_dir: Location, run: str, saved: list[SavedCheckpoint]) -> None:
    own = run_dir / f"{_PRESENT_RUN}{run}" if any(each.run != run for each in saved) else None
    if own and not own.exists():
        own.write_bytes(b"")
    for mark in set(matching(run_dir, f"{_PRESENT_RUN}*")) - {own}:
        mark.unlink()


def rotate(run_dir: Location, limit: int | None, best: str | None) -> list[str]:
    """Keeps the newest, and the best, which is given by its name. Returns the names of those that it deleted.

    Upstream's goes by the folders' times or numbers, and so may delete the newest.
    """
    is_limited = limit is not None and limit > 0
    if not (is_limited or matching(run_dir, f"{_PRESENT_RUN}*")):
        return []
    saved = newest_first(run_dir)
    run = saved[0].run
    kept = [each for each in saved if each is saved[0] or each.folder.name == best]
    others = sorted((each for each in saved if each not in kept), key=lambda each: each.run != run)
    return _delete(others[max(limit - len(kept), 0) :] if limit and is_limited else [], saved, run_dir, run)


def keep_only(best: Location) -> None:
    """As a run with `save_total_limit=1` does at its end."""
    saved = newest_first(best.parent)
    if kept := next((each for each in saved if each.folder == best), None):
        _delete([each for each in saved if each is not kept], saved, best.parent, kept.run)


def _delete(unwanted: list[SavedCheckpoint], saved: list[SavedCheckpoint], run_dir: Location, run: str) -> list[str]:
    for each in unwanted:
        with contextlib.suppress(OSError):  # what stays costs only room, and is no reason to stop training
            folders.delete(each.folder)
    mark_present_run(run_dir, run, [each for each in saved if each not in unwanted])
    return [each.folder.name for each in unwanted]
