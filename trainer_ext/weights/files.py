"""File operations that NFS and object stores allow: each file is written once, in order, through one handle."""

import contextlib
import errno
import functools
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer_ext.runtime.logs import logger

PROPAGATION_SECONDS = 65  # NFS may remember for a minute that a name was not there
_BLOCK_BYTES = 8 * 2**20

FileRecord = dict[str, int]  # a file's size and checksum
FileRecords = dict[str, FileRecord]  # by the file's path in its checkpoint


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """It is on disk when this returns."""
    size = checksum = 0
    path.parent.mkdir(parents=True, exist_ok=True)  # on an object store, other machines don't see an empty folder
    with path.open("wb") as file:
        for block in blocks:
            size += file.write(block)
            checksum = zlib.crc32(block, checksum)
            del block  # before the next tensor is made
        file.flush()
        _sync(file.fileno())
    return {"size": size, "crc32": checksum}


def record_of(path: Path) -> FileRecord:
    checksum = functools.reduce(lambda so_far, block: zlib.crc32(block, so_far), _blocks_of(path), 0)
    return {"size": path.stat().st_size, "crc32": checksum}


def copy_file(source: Path, target: Path) -> FileRecord:
    target.unlink(missing_ok=True)
    return write_file(target, _blocks_of(source))


def move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target, copy_function=lambda *_: copy_file(source, target))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def flush(paths: Iterable[Path]) -> None:
    """For folders, and for files that other code wrote."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def becomes_visible(path: Path) -> bool:
    """Waits for a file that another machine wrote."""
    for attempt in range(int(5 * PROPAGATION_SECONDS)):
        if path.exists():
            break
        if attempt == 25:
            logger.warning(f"Waiting up to {PROPAGATION_SECONDS} s for {path} to show on this machine.")
        time.sleep(0.2 if attempt else 0)
        for folder in reversed(path.parents[:4]):  # opening a folder makes NFS check what it has cached of it
            with contextlib.suppress(OSError):
                os.listdir(folder)
    return path.exists()


def _blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _BLOCK_BYTES), b"")


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some have nothing to flush
            raise
