"""Writes checkpoints, each rank its own shard. With `async_save` a thread does so while training goes on."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strategies.mesh.topology import CPU, Topology
from trainer_ext.checkpoints import folders, history
from trainer_ext.checkpoints.claim import FolderClaim
from trainer_ext.checkpoints.manifest import Manifest, write_manifest
from trainer_ext.weights.errors import SaveFailed, sharing_errors
from trainer_ext.weights.files import FileRecords, files_in, flush, record_of
from trainer_ext.weights.index import Boxes
from trainer_ext.weights.storage import SHARDS, save_boxes
from trainer_ext.weights.values import write_json


@dataclass
class CheckpointContents:
    """What one rank adds to a checkpoint."""

    manifest: Manifest
    tensors: dict[str, dict[str, Boxes]]  # by kind: model, optimizer
    values: dict[str, Any]  # by file name
    written: FileRecords  # the files that it has put there already
    model_file: str | None = None  # in place of this rank's own file


class Saver:
    """Every method but `close` is collective, and so is building one."""

    def __init__(self, topology: Topology, in_background: bool) -> None:
        self.cpu_group = self._writers = topology.cpu_world
        self._thread = ThreadPoolExecutor(1, "trainer-ext-save") if in_background else None
        self._pending: Future[None] | None = None
        self._claim: FolderClaim | None = None  # rank 0's
        self._probed: Path | None = None
        self._can_rename = True
        self._latest = 0  # the time of the folder's newest checkpoint
        if in_background:  # a group of its own, since the thread's collectives would interleave with the steps'
            self._writers = topology.along(topology.layout.axes, CPU, thread="saving")

    def open(self, output_dir: Path) -> None:
        """Claim the folder for this run, finish or delete interrupted saves, and test its file system."""
        self.wait()
        with sharing_errors(self.cpu_group, saving=output_dir):
            claim = self._claim
            if self.cpu_group.rank == 0 and not (claim and claim.folder == output_dir and claim.is_held()):
                self.close()
                self._claim = FolderClaim(output_dir)
                folders.recover(output_dir)
                self._latest = max((each.saved_at for each in history.newest_first(output_dir)), default=0)
        if not self.cpu_group.broadcast_object(self._probed == output_dir, 0):
            self._can_rename = folders.probe_file_system(output_dir, self.cpu_group)
            self._probed = output_dir

    def close(self) -> None:
        """Let another run have the folder, once the save in the background has ended."""
        claim = self._claim
        self._claim = None
        self._probed = None
        if claim and self._pending:
            self._pending.add_done_callback(lambda _: claim.release())
        elif claim:
            claim.release()

    def stage(self, folder: Path) -> Path:
        """The empty folder that `save` will turn into `folder`."""
        self.open(folder.parent)
        staging = folders.staging_for(folder)
        with sharing_errors(self.cpu_group, saving=folder):
            # The newest checkpoint must outlive the writing of the next, even if that takes a copy.
            if self.cpu_group.rank == 0 and (self._can_rename or history.is_newest(folder)):
                staging.mkdir()
            elif self.cpu_group.rank == 0:
                folders.begin_in_place(staging := folder)
        return self.cpu_group.broadcast_object(staging, 0)

    def save(self, staging: Path, folder: Path, contents: CheckpointContents, afterwards: Callable[[], None]) -> None:
        """Rank 0 runs `afterwards` once the checkpoint is safe on disk."""
        with sharing_errors(self.cpu_group, saving=folder):
            for name, value in contents.values.items():
                contents.written[f"{SHARDS}/{name}"] = write_json(staging / SHARDS / name, value)
            if self._thread is not None:  # the next step changes the tensors in place
                contents.tensors = {
                    kind: {name: boxes.copy_on_cpu() for name, boxes in tensors.items()}
                    for kind, tensors in contents.tensors.items()
                }
        if self._thread is None:
            self._write(staging, folder, contents, afterwards)
        else:
            self._pending = self._thread.submit(self._write, staging, folder, contents, afterwards)

    def wait(self) -> None:
        """Until the save in the background is on disk. Raises its error, if it had one."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def discard(self, staging: Path) -> None:
        """After a failure, give the room back, unless the save was finished."""
        if self.cpu_group.rank == 0 and staging.is_dir() and folders.is_unfinished(staging):
            with contextlib.suppress(OSError):
                folders.delete_unfinished(staging)

    def _write(self, staging: Path, folder: Path, contents: CheckpointContents, afterwards: Callable[[], None]) -> None:
        cpu_group = self._writers
        own = contents.written
        try:
            for kind, tensors in contents.tensors.items():
                own |= save_boxes(staging, kind, tensors, cpu_group, contents.model_file if kind == "model" else None)
            files = {name: record for each in cpu_group.all_gather_object(own) for name, record in each.items()}
            with sharing_errors(cpu_group, saving=folder):
                if cpu_group.rank == 0:
                    self._latest = max(time.time_ns() // 1000, self._latest + 1)  # the machines' clocks may differ
                    _finish(staging, contents.manifest | {"saved_at": self._latest}, files)
        except OSError:
            self.discard(staging)
            raise
        try:
            with sharing_errors(cpu_group, saving=folder):
                if cpu_group.rank == 0:
                    folders.commit(staging, folder)
        except SaveFailed as error:
            raise SaveFailed(
                f"{error} The new checkpoint is whole, and is kept in {staging}. Mend the file system, and go on from "
                'it with resume_from_checkpoint="auto".'
            ) from error
        with sharing_errors(cpu_group):
            if cpu_group.rank == 0:
                afterwards()


def _finish(staging: Path, manifest: Manifest, files: FileRecords) -> None:
    """Each rank has synced and checksummed its shards. Do that for the other files, and write the manifest last."""
    others = [name for name in files_in(staging) if name not in files and name != folders.UNFINISHED]
    flush([*(staging / name for name in others), staging / SHARDS, staging])
    write_manifest(staging, manifest, files | {name: record_of(staging / name) for name in others})
    flush([staging])
