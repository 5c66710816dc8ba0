"""Writes checkpoints, each rank its own shard. With `async_save` a thread does so while training goes on."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strategies.mesh.topology import CPU, Topology
from trainer_ext.checkpoints import folders, history, local_files
from trainer_ext.checkpoints.claim import FolderClaim
from trainer_ext.checkpoints.manifest import Manifest, write_manifest
from trainer_ext.weights.errors import SaveFailed, sharing_errors
from trainer_ext.weights.files import FileRecords, delete_files, delete_if_empty, files_in, flush, names_in, record_of
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.remote import Location
from trainer_ext.weights.storage import SHARDS, save_boxes
from trainer_ext.weights.values import write_json


@dataclass
class Draft:
    """A checkpoint that is being written."""

    folder: Location
    staging: Location  # where it is written, which may be `folder`
    users_files: list[str]  # those that were in `staging` already
    is_replacing: bool
    written: FileRecords = field(default_factory=dict)  # by this rank
    added_files: set[str] = field(default_factory=set)  # by `save_model` and its kin, on any rank


@dataclass
class CheckpointContents:
    """What one rank adds to a checkpoint."""

    manifest: Manifest
    tensors: dict[str, dict[str, Boxes]]  # by kind: model, optimizer
    values: dict[str, Any]  # by file name
    model_file: str | None = None  # in place of this rank's own file


class Saver:
    """Every method but `close` and `discard` is collective, and so is building one."""

    def __init__(self, topology: Topology, in_background: bool) -> None:
        self.cpu_group = self._writers = topology.cpu_world
        self._thread = ThreadPoolExecutor(1, "trainer-ext-save") if in_background else None
        self._pending: Future[None] | None = None
        self._claim: FolderClaim | None = None  # rank 0's
        self._probed: Location | None = None
        self._can_rename = True
        self._latest = 0  # the time of the folder's newest checkpoint
        self._found: set[str] = set()  # what the folder held before this run, and no save has touched
        if in_background:  # a group of its own, since the thread's collectives would interleave with the steps'
            self._writers = topology.along(topology.layout.axes, CPU, thread="saving")

    def open(self, run_dir: Location) -> None:
        """Claim the folder for this run, finish or delete interrupted saves, and test its file system."""
        self.wait()
        with sharing_errors(self.cpu_group, saving=run_dir):
            claim = self._claim
            if self.cpu_group.rank == 0 and not (claim and claim.folder == run_dir and claim.is_held()):
                self.close()
                self._claim = FolderClaim(run_dir)
                folders.recover(run_dir)
                self._found = names_in(run_dir)
                self._latest = max((each.saved_at for each in history.newest_first(run_dir)), default=0)
        if not self.cpu_group.broadcast_object(self._probed == run_dir, 0):
            self._can_rename = folders.probe_file_system(run_dir, self.cpu_group)
            self._probed = run_dir

    def close(self) -> None:
        """Let another run have the folder, once the save in the background has ended."""
        claim = self._claim
        self._claim = None
        self._probed = None
        if claim and self._pending:
            self._pending.add_done_callback(lambda _: claim.release())
        elif claim:
            claim.release()

    def stage(self, folder: Location, resumed_run: str | None) -> Draft:
        """What `resumed_run` had saved in `folder` before it went back to an earlier step is moved aside."""
        self.open(folder.parent)
        plan = None
        with sharing_errors(self.cpu_group, saving=folder):
            if self.cpu_group.rank == 0:
                plan = self._make_room(folder, resumed_run)
        is_in_place, users_files, is_replacing = self.cpu_group.broadcast_object(plan, 0)
        return Draft(folder, folder if is_in_place else folders.staging_for(folder), users_files, is_replacing)

    def save(self, draft: Draft, local: Path, contents: CheckpointContents) -> None:
        """`local` is the folder in which `save_model` and its kin have written: the staging one, if that is no URL."""
        cpu_group = self.cpu_group
        if local != draft.staging:
            draft.written |= local_files.upload(local, files_in(local), draft.staging, cpu_group)
        with sharing_errors(cpu_group, saving=draft.folder):
            # Now, since a user's file may arrive while the shards are written, and is not the manifest's to list.
            added = files_in(local) if cpu_group.rank == 0 or local != draft.staging else []
        everyones = {name for names in cpu_group.all_gather_object(added) for name in names}
        draft.added_files = everyones - {*draft.users_files, folders.UNFINISHED}
        with sharing_errors(cpu_group, saving=draft.folder):
            for name, value in contents.values.items():
                draft.written[f"{SHARDS}/{name}"] = write_json(draft.staging / SHARDS / name, value)
            if self._thread is not None:  # the next step changes the tensors in place
                contents.tensors = {
                    kind: {name: boxes.copy_on_cpu() for name, boxes in tensors.items()}
                    for kind, tensors in contents.tensors.items()
                }
        if self._thread is None:
            self._write(draft, contents)
        else:
            self._pending = self._thread.submit(self._write, draft, contents)

    def once_saved(self, function: Callable[[], None]) -> None:
        """Rank 0 runs it when the last checkpoint is safe, and never if that fails."""
        pending = self._pending

        def run() -> None:
            if pending is not None:
                pending.result()
            with sharing_errors(self._writers):
                if self._writers.rank == 0:
                    function()

        if self._thread is None:
            run()
        else:
            self._pending = self._thread.submit(run)

    def wait(self) -> None:
        """Until the save in the background is on disk. Raises its error, if it had one."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def discard(self, draft: Draft) -> None:
        """After a failure, give the room back, unless the save was finished."""
        with contextlib.suppress(OSError):
            if self.cpu_group.rank == 0 and not folders.holds_save(draft.staging):
                folders.delete_unfinished(draft.staging)
                delete_if_empty(draft.folder)

    def _make_room(self, folder: Location, resumed_run: str | None) -> tuple[bool, list[str], bool]:
        """Returns whether to write in `folder` itself, the user's files there if so, and whether it holds a save."""
        saved = history.newest_first(folder.parent) if folders.holds_save(folder) else []
        earlier = next((each for each in saved if each.folder == folder), None)
        if folder.name in self._found and earlier is None:  # perhaps with weights, from a save that was killed
            delete_files(folder, folders.split_by_owner(folder)[0])
        elif folder.name in self._found and earlier and earlier.run == resumed_run:
            folders.move_aside(folder)
            earlier = None
        self._found.discard(folder.name)
        # The newest checkpoint must outlive the writing of the next, even if that takes a copy.
        if self._can_rename or (earlier and earlier is saved[0]):
            folders.staging_for(folder).mkdir()
            return False, [], earlier is not None
        return True, folders.begin_in_place(folder), False

    def _write(self, draft: Draft, contents: CheckpointContents) -> None:
        cpu_group = self._writers
        staging = draft.staging
        own = draft.written
        try:
            for kind, tensors in contents.tensors.items():
                own |= save_boxes(staging, kind, tensors, cpu_group, contents.model_file if kind == "model" else None)
            files = {name: record for each in cpu_group.all_gather_object(own) for name, record in each.items()}
            with sharing_errors(cpu_group, saving=draft.folder):
                if cpu_group.rank == 0:
                    self._latest = max(time.time_ns() // 1000, self._latest + 1)  # the machines' clocks may differ
                    _finish(draft, contents.manifest | {"saved_at": self._latest}, files)
        except OSError:
            self.discard(draft)
            raise
        try:
            with sharing_errors(cpu_group, saving=draft.folder):
                if cpu_group.rank == 0:
                    folders.commit(staging, draft.folder)
        except SaveFailed as error:
            raise SaveFailed(
                f"{error} The new checkpoint is whole, and is kept in {staging}. Mend the file system, and go on from "
                'it with resume_from_checkpoint="auto".'
            ) from error


def _finish(draft: Draft, manifest: Manifest, files: FileRecords) -> None:
    """Each rank has synced and checksummed its shards. Do that for the other files, and write the manifest last."""
    staging = draft.staging
    others = draft.added_files - files.keys()
    flush([*(staging / name for name in others), staging / SHARDS, staging])
    write_manifest(staging, manifest, files | {name: record_of(staging / name) for name in others})
    flush([staging])
