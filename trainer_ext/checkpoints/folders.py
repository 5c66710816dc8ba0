"""Makes saving a checkpoint atomic. A folder counts as a checkpoint once it has its manifest, which is written last.

It is written under a staging name and then renamed. Where folders cannot be renamed, as on object stores, it is written
under its own name, with a marker file inside until it is finished.
"""

import contextlib
import shutil
import uuid
from pathlib import Path

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.checkpoints.manifest import MANIFEST, read_manifest
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.files import becomes_visible, copy_file, files_in, flush, write_file
from trainer_ext.weights.storage import SHARDS

# The upstream Trainer neither counts such folders as checkpoints nor uploads them.
PARTIAL = "_partial-"
_REPLACED = "_replaced-"
UNFINISHED = "_unfinished"


def staging_for(folder: Path) -> Path:
    return folder.with_name(PARTIAL + folder.name)


def begin_in_place(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    write_file(folder / UNFINISHED, [])


def is_unfinished(folder: Path) -> bool:
    """Whether a save is still writing it, was killed before its manifest, or a killed deletion has left it empty."""
    if not (folder.name.startswith(PARTIAL) or (folder / UNFINISHED).exists()):
        return not any(folder.iterdir())
    try:
        return read_manifest(folder) is None
    except Damaged:
        return True


def delete_unfinished(folder: Path) -> None:
    """The mark goes last. Without it, what a kill leaves would pass for a damaged checkpoint, and stop a resume."""
    for path in set(folder.iterdir()) - {folder / UNFINISHED}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    shutil.rmtree(folder)


def commit(staging: Path, folder: Path) -> None:
    """Give a finished save its name. Whenever this fails or is killed, `recover` can do it again."""
    replaced = folder.with_name(_REPLACED + folder.name)
    if staging != folder:
        try:
            if folder.exists():
                folder.rename(replaced)
            staging.rename(folder)
        except OSError:
            begin_in_place(folder)
            for name in sorted(files_in(staging), key=MANIFEST.__eq__):  # the manifest last
                copy_file(staging / name, folder / name)
            (staging / MANIFEST).unlink()
    (folder / UNFINISHED).unlink(missing_ok=True)
    flush([folder.parent])
    for leftover in {staging, replaced} - {folder}:
        shutil.rmtree(leftover, ignore_errors=True)


def recover(output_dir: Path) -> None:
    """After a kill or a failure, commit the saves that were finished, and delete the others."""
    named = filter(Path.is_dir, output_dir.glob("checkpoint-[0-9]*"))
    in_place = [folder for folder in named if (folder / UNFINISHED).exists() or is_unfinished(folder)]
    for staging in [*in_place, *output_dir.glob(f"{PARTIAL}checkpoint-*")]:
        if is_unfinished(staging):
            delete_unfinished(staging)
        else:
            commit(staging, staging.with_name(staging.name.removeprefix(PARTIAL)))
    for replaced in output_dir.glob(f"{_REPLACED}checkpoint-*"):
        folder = replaced.with_name(replaced.name.removeprefix(_REPLACED))
        if folder.exists():
            shutil.rmtree(replaced)
        else:
            replaced.rename(folder)


def probe_file_system(output_dir: Path, cpu_group: Group) -> bool:
    """Try all that a save does, on every rank. Tells rank 0 whether folders can be renamed. Collective."""
    probe = output_dir / cpu_group.broadcast_object(f"{PARTIAL}checkpoint-probe-{uuid.uuid4().hex}", 0)
    try:
        with sharing_errors(cpu_group, saving=output_dir):
            # Making the folders asks the server, where looking for them might ask a cache.
            write_file(probe / SHARDS / str(cpu_group.rank), [b"probe"])
        with sharing_errors(cpu_group, saving=output_dir):
            if not becomes_visible(probe / SHARDS / "0"):
                raise Refusal(
                    f"Rank {cpu_group.rank} doesn't see what rank 0 writes in {output_dir}, and each rank saves "
                    "its own part of a checkpoint. Put output_dir on a file system that all machines share."
                )
    except (OSError, Refusal):
        shutil.rmtree(probe, ignore_errors=True)
        raise
    renamed = probe.with_name(f"{probe.name}-renamed")
    with sharing_errors(cpu_group, saving=output_dir):
        if cpu_group.rank == 0:
            with contextlib.suppress(OSError):
                probe = probe.rename(renamed)
            try:
                shutil.rmtree(probe)
            except OSError as error:
                raise Refusal(
                    f"Files in {output_dir} cannot be deleted ({error}), and saving needs that. Choose another "
                    "output_dir, or allow it, as Mountpoint's --allow-delete does."
                ) from None
    return probe == renamed
