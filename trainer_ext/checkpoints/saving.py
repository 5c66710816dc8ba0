"""Writes checkpoints, each rank its own part, either at once or beside the next steps."""

import dataclasses
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strategies.topology import CPU, Topology
from trainer_ext.checkpoints import folders
from trainer_ext.weights.errors import together
from trainer_ext.weights.storage import SHARDS, Boxes, save_boxes
from trainer_ext.weights.values import write_json


@dataclass
class Contents:
    """What one rank adds to a checkpoint."""

    manifest: folders.Manifest
    tensors: dict[str, dict[str, Boxes]]  # by kind: model, optimizer
    values: dict[str, Any]  # by file name
    model_file: str | None = None  # in place of this rank's own file


class Saver:
    """Every method is collective, and so is building one."""

    def __init__(self, topology: Topology, in_background: bool) -> None:
        self.cpu_group = self._writers = topology.cpu_world
        self._thread = ThreadPoolExecutor(1, "trainer-ext-save") if in_background else None
        self._pending: Future[None] | None = None
        if in_background:
            self._writers = topology.along(topology.layout.axes, CPU, thread="saving")

    def stage(self, folder: Path) -> Path:
        """The empty folder that `save` will turn into `folder`."""
        self.wait()
        staging = folders.staging_for(folder)
        with together(self.cpu_group, saving=folder):
            if self.cpu_group.rank == 0:
                folders.clear_leftovers(folder.parent)
                (staging / SHARDS).mkdir(parents=True)
        return staging

    def save(self, folder: Path, contents: Contents, afterwards: Callable[[], None]) -> None:
        """Rank 0 runs `afterwards` once the checkpoint is safe on disk."""
        with together(self.cpu_group, saving=folder):
            for name, value in contents.values.items():
                write_json(folders.staging_for(folder) / SHARDS / name, value)
            if self._thread is not None:
                copies = {
                    kind: {name: boxes.copy_on_cpu() for name, boxes in tensors.items()}
                    for kind, tensors in contents.tensors.items()
                }
                contents = dataclasses.replace(contents, tensors=copies)
        if self._thread is None:
            self._write(folder, contents, afterwards)
        else:
            self._pending = self._thread.submit(self._write, folder, contents, afterwards)

    def wait(self) -> None:
        """Until the save in the background is on disk. Raises its error, if it had one."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def discard(self, folder: Path) -> None:
        """After a failure, give the room back."""
        if self.cpu_group.rank == 0:
            shutil.rmtree(folders.staging_for(folder), ignore_errors=True)

    def _write(self, folder: Path, contents: Contents, afterwards: Callable[[], None]) -> None:
        cpu_group, staging = self._writers, folders.staging_for(folder)
        try:
            for kind, tensors in contents.tensors.items():
                save_boxes(staging, kind, tensors, cpu_group, contents.model_file if kind == "model" else None)
            with together(cpu_group, saving=folder):  # only the machine that wrote a file can flush it
                folders.flush((staging / SHARDS).glob(f"*-{cpu_group.rank:05}.*"))
            with together(cpu_group, saving=folder):
                if cpu_group.rank == 0:
                    folders.commit(folder, contents.manifest)
        except OSError:
            self.discard(folder)
            raise
        with together(cpu_group):
            if cpu_group.rank == 0:
                afterwards()
