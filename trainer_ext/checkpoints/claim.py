"""Keeps a second live run out of a folder of checkpoints. It uses no file locks, which many shared file systems ignore.

A run's claim is an empty file, whose name has its start time and its process. As a heartbeat, a thread replaces it
every few seconds by one with a higher count. On the owner's machine, a claim is alive if its process is; on others, if
its count goes up. A run writes its claim before it looks for others, so two cannot both miss each other.
"""

import contextlib
import os
import re
import socket
import threading
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import psutil

from strategies.refusal import Refusal
from trainer_ext.runtime.logs import logger
from trainer_ext.weights.files import names_in
from trainer_ext.weights.remote import Location

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 30.0
_NAME = re.compile(r"_running-(\d+)-(\d+)-(.+)-(\d+)")


class _Owner(NamedTuple):
    since_ns: int
    pid: int
    machine: str

    def is_alive(self) -> bool | None:
        """None where the process is on another machine, or in another container."""
        if self.machine != _this_machine():
            return None
        if self in _released:
            return False
        try:
            process = psutil.Process(self.pid)
            # A process that began after the claim has only inherited the number.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.since_ns / 1e9 + 2
        except psutil.NoSuchProcess:
            return False


_released: set[_Owner] = set()  # this process's claims, whose files a store that was down may still have


class FolderClaim:
    """Building one takes the folder, or refuses."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._owner = _Owner(time.time_ns(), os.getpid(), _this_machine())
        self._count = 0
        self._lock = threading.Lock()
        self._released = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._path(0).write_bytes(b"")
        threading.Thread(target=self._send_heartbeats, name="trainer-ext-claim", daemon=True).start()
        try:
            self._wait_for_other_claims()
        except BaseException:
            self.release()
            raise

    def is_held(self) -> bool:
        """A run that was frozen for long may have been taken for dead."""
        with self._lock:
            return self._path(self._count).exists()

    def release(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._released.set()
            _released.add(self._owner)
            for name, owner in self._claims().items():  # a heartbeat that failed halfway leaves two
                if owner == self._owner:
                    (self.folder / name).unlink()

    def _path(self, count: int) -> Location:
        return self.folder / "-".join(map(str, ("_running", *self._owner, count)))

    def _send_heartbeats(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with self._lock, contextlib.suppress(OSError):  # a full disk is the next save's to report
                if not self._released.is_set() and self._path(self._count).exists():
                    self._path(self._count + 1).write_bytes(b"")
                    self._count += 1
                    self._path(self._count - 1).unlink()

    def _wait_for_other_claims(self) -> None:
        first_seen = self._others()
        start = time.monotonic()
        if any(owner.is_alive() is None for owner in first_seen.values()):
            logger.warning(f"Waiting up to {SILENCE_SECONDS:.0f} s to see whether the last run in {self.folder} lives.")
        while others := {name: owner for name, owner in self._others().items() if owner in first_seen.values()}:
            for name, owner in others.items():
                is_alive = owner.is_alive()
                is_late = time.monotonic() > start + (BEAT_SECONDS if is_alive else SILENCE_SECONDS)
                if is_alive is None and (name not in first_seen or is_late):
                    is_alive = name not in first_seen
                if is_alive is False:
                    (self.folder / name).unlink(missing_ok=True)
                elif is_alive and (owner < self._owner or is_late):  # of two that start together, the later gives way
                    raise Refusal(
                        f"Another run is saving in {self.folder}: process {owner.pid} on "
                        f"{owner.machine.rpartition('.')[0]}. Stop it, or give this run a checkpoint_dir of its own."
                    )
            time.sleep(0.05 if is_alive is False else 0.5)

    def _others(self) -> dict[str, _Owner]:
        return {name: owner for name, owner in self._claims().items() if owner != self._owner}

    def _claims(self) -> dict[str, _Owner]:
        matches = filter(None, map(_NAME.fullmatch, names_in(self.folder)))
        return {each[0]: _Owner(int(each[1]), int(each[2]), each[3]) for each in matches}


def _this_machine() -> str:
    """Names the PID namespace. Containers may share a host name and still have separate PIDs."""
    space = ""
    with contextlib.suppress(OSError):
        space = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()}.{zlib.crc32(space.encode()):08x}"
