"""Makes saving a checkpoint atomic. A folder counts as a checkpoint once it has its manifest, which is written last.

It is written under a staging name and then renamed. Where folders cannot be renamed, as on object stores, it is written
under its own name, with a marker file inside until it is finished. Either way, a user's files in it are never moved or
deleted: a callback may be writing one at that moment.
"""

import contextlib
import itertools
import json
import re
import uuid

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.checkpoints.manifest import MANIFEST, TRAINER_STATE, read_manifest
from trainer_ext.runtime.logs import logger
from trainer_ext.weights import files
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.remote import Location
from trainer_ext.weights.storage import SHARDS

# The upstream Trainer neither counts such names as checkpoints nor uploads them.
PARTIAL = "_partial-"
PASSED_OVER = "_passed-over-"
OPEN = "_open-"  # a file beside a checkpoint to which an override of `_save_checkpoint` is still adding
UNFINISHED = "_unfinished"  # it lists the user's files in its folder

_SIGNS_OF_A_SAVE = {MANIFEST, TRAINER_STATE, SHARDS, "optimizer.pt"}  # weights alone may be a user's
# What we or the upstream Trainer save, for where no manifest tells.
_WEIGHTS_AND_STATE = re.compile(
    rf"{MANIFEST}|{TRAINER_STATE}|{SHARDS}/(model|optimizer|random|values|stream|checksums)\b.*"
    r"|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|(generation_|adapter_)?config\.json|training_args\.bin"
)


def staging_for(folder: Location) -> Location:
    return folder.with_name(PARTIAL + folder.name)


def holds_save(folder: Location) -> bool:
    """Whole or damaged. Else it holds a user's files at most, or a save that is being written or was killed."""
    names = files.names_in(folder)
    if not (folder.name.startswith(PARTIAL) or UNFINISHED in names):
        return bool(names & _SIGNS_OF_A_SAVE)
    try:
        return MANIFEST in names and read_manifest(folder) is not None
    except Damaged:
        return False


def split_by_owner(folder: Location) -> tuple[list[str], list[str]]:
    """The files that a save wrote, and the user's."""
    names = files.files_in(folder)
    listed = {}
    if MANIFEST in names:
        with contextlib.suppress(Refusal):
            listed = (read_manifest(folder) or {})["files"]
    saved = [name for name in names if name in listed or _WEIGHTS_AND_STATE.fullmatch(name)]
    return saved, sorted(set(names) - {*saved, UNFINISHED})


def begin_in_place(folder: Location) -> list[str]:
    """Returns the user's files, which are all that it leaves there."""
    saved, users = split_by_owner(folder) if holds_save(folder) else ([], files.files_in(folder))
    _mark_unfinished(folder, users)
    _delete_manifest_first(folder, saved)
    return users


def delete_unfinished(folder: Location) -> None:
    """The mark goes last. Without it, what a kill leaves would pass for a damaged checkpoint, and stop a resume."""
    if folder.name.startswith(PARTIAL):
        return files.delete_tree(folder)
    try:
        users = json.loads((folder / UNFINISHED).read_text())
    except (FileNotFoundError, ValueError):  # the mark comes first, so a save has added nothing yet
        _, users = split_by_owner(folder)
    _delete_manifest_first(folder, sorted(set(files.files_in(folder)) - {*users, UNFINISHED}))
    files.delete_if_empty(folder / SHARDS)
    (folder / UNFINISHED).unlink(missing_ok=True)
    files.delete_if_empty(folder)


def delete(folder: Location) -> None:
    """A whole checkpoint, with the user's files. If this is killed, `recover` does the rest."""
    _mark_unfinished(folder, [])
    delete_unfinished(folder)
    files.delete_tree(folder)


def commit(staging: Location, folder: Location) -> None:
    """Give a finished save its name. Whenever this fails or is killed, `recover` can do it again."""
    if staging != folder and not files.try_rename(staging, folder):
        _merge(staging, folder)
    (folder / UNFINISHED).unlink(missing_ok=True)
    files.flush([folder.parent])


def move_aside(folder: Location) -> None:
    """To a name that no save takes, and no limit deletes. The user's files are then in both places."""
    taken = files.names_in(folder.parent)
    names = (f"{PASSED_OVER}{folder.name}{f'.{number}' if number else ''}" for number in itertools.count())
    aside = folder.with_name(next(name for name in names if name not in taken))
    saved, users = split_by_owner(folder)
    if files.try_rename(folder, aside):
        for name in users:
            files.copy_file(aside / name, folder / name)
    else:
        for name in sorted([*saved, *users], key=MANIFEST.__eq__):
            files.copy_file(folder / name, aside / name)
        _mark_unfinished(folder, users)
        delete_unfinished(folder)
    logger.warning(f"The run has passed over {folder}, which is now kept in {aside}.")


def recover(run_dir: Location) -> None:
    """After a kill or a failure, commit the saves that were finished, and delete the others."""
    for staging in files.matching(run_dir, f"{PARTIAL}checkpoint-*"):
        if holds_save(staging):
            commit(staging, staging.with_name(staging.name.removeprefix(PARTIAL)))
        else:
            delete_unfinished(staging)
    for folder in files.matching(run_dir, "checkpoint-[0-9]*"):
        names = files.names_in(folder)
        if UNFINISHED in names and holds_save(folder):
            commit(folder, folder)
        elif UNFINISHED in names:
            delete_unfinished(folder)
        elif not names:
            files.delete_if_empty(folder)
    for mark in files.matching(run_dir, f"{OPEN}checkpoint-*"):
        if holds_save(folder := run_dir / mark.name.removeprefix(OPEN)):
            move_aside(folder)
        mark.unlink()


def probe_file_system(run_dir: Location, cpu_group: Group) -> bool:
    """Try all that a save does, on every rank. Tells rank 0 whether folders can be renamed. Collective."""
    probe = run_dir / cpu_group.broadcast_object(f"{PARTIAL}checkpoint-probe-{uuid.uuid4().hex}", 0)
    try:
        with sharing_errors(cpu_group, saving=run_dir):
            # Making the folders asks the server, where looking for them might ask a cache.
            files.write_file(probe / SHARDS / str(cpu_group.rank), [b"probe"])
        with sharing_errors(cpu_group, saving=run_dir):
            if not files.becomes_visible(probe / SHARDS / "0"):
                raise Refusal(
                    f"Rank {cpu_group.rank} doesn't see what rank 0 writes in {run_dir}, and each rank saves its own "
                    "part of a checkpoint. Set checkpoint_dir to a URL, or to a folder that all machines share."
                )
    except (OSError, Refusal):
        with contextlib.suppress(OSError):
            files.delete_tree(probe)
        raise
    renamed = probe.with_name(f"{probe.name}-renamed")
    can_rename = False
    with sharing_errors(cpu_group, saving=run_dir):
        if cpu_group.rank == 0:
            can_rename = files.try_rename(probe, renamed)
            try:
                files.delete_tree(renamed if can_rename else probe)
            except OSError as error:
                raise Refusal(
                    f"Files in {run_dir} cannot be deleted ({error}), and saving needs that. Choose another "
                    "checkpoint_dir, or allow it, as s3:DeleteObject and Mountpoint's --allow-delete do."
                ) from None
    return can_rename


def _merge(staging: Location, folder: Location) -> None:
    """File by file, in place of an earlier save's and beside the user's. The manifest goes last."""
    new = (read_manifest(staging) or {})["files"]
    if files.names_in(folder) & _SIGNS_OF_A_SAVE:
        saved, _ = split_by_owner(folder)
        # A file with a new one's name is replaced below, or is the new one, if this is a second try.
        files.delete_files(folder, [name for name in saved if name not in new and name != MANIFEST])
        (folder / MANIFEST).unlink(missing_ok=True)
    for name in sorted(files.files_in(staging), key=MANIFEST.__eq__):
        files.move_file(staging / name, folder / name)
    files.flush([folder / SHARDS, folder])
    files.delete_tree(staging)


def _mark_unfinished(folder: Location, users: list[str]) -> None:
    files.write_file(folder / UNFINISHED, [json.dumps(users).encode()])


def _delete_manifest_first(folder: Location, names: list[str]) -> None:
    if MANIFEST in names:
        (folder / MANIFEST).unlink()
    files.delete_files(folder, set(names) - {MANIFEST})
