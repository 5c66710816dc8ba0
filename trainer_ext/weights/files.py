"""File operations for folders and URLs alike. Each file is written once, in order, as NFS and object stores need."""

import contextlib
import errno
import fnmatch
import io
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer_ext.runtime.logs import logger
from trainer_ext.weights.remote import Location, RemotePath

PROPAGATION_SECONDS = 65  # NFS may remember for a minute that a name was not there
_BLOCK_BYTES = 8 * 2**20
_BLOCKS_AT_ONCE = 16

FileRecord = dict[str, int]  # a file's size and checksum
FileRecords = dict[str, FileRecord]  # by the file's path in its checkpoint
Progress = list[tuple[int, int]]  # a file's size and checksum after each of its blocks


def write_file(path: Location, blocks: Iterable[bytes | memoryview], progress: Progress | None = None) -> FileRecord:
    """It is on disk when this returns."""
    size = checksum = 0
    with _created(path) as file:
        for block in blocks:
            size += file.write(block)
            checksum = zlib.crc32(block, checksum)
            if progress is not None:
                progress.append((size, checksum))
            del block  # before the next tensor is made
    return {"size": size, "crc32": checksum}


def record_of(path: Location, size: int | None = None) -> FileRecord:
    """A URL's `size` spares a request."""
    num_read = checksum = 0
    for block in _blocks_of(path, size):
        num_read += len(block)
        checksum = zlib.crc32(block, checksum)
    return {"size": num_read, "crc32": checksum}


def copy_file(source: Location, target: Location) -> None:
    if isinstance(target, RemotePath):
        target.copy_from(source)
    elif isinstance(source, RemotePath):
        source.download(target)
    else:
        target.unlink(missing_ok=True)
        write_file(target, _blocks_of(source))


def move_file(source: Location, target: Location) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not try_rename(source, target):
        copy_file(source, target)
        source.unlink()


def try_rename(source: Location, target: Location) -> bool:
    try:
        source.rename(target)  # type: ignore[arg-type]
    except OSError:
        return False
    return True


def names_in(folder: Location) -> set[str]:
    """Of its files and folders. A folder that doesn't exist has none, as on an object store."""
    if isinstance(folder, RemotePath):
        return set(folder.names())
    return set(os.listdir(folder)) if folder.is_dir() else set()


def matching(folder: Location, pattern: str) -> list[Location]:
    return [folder / name for name in sorted(fnmatch.filter(names_in(folder), pattern))]


def sizes_in(folder: Location) -> dict[str, int]:
    if isinstance(folder, RemotePath):
        return folder.sizes()
    return {name: (folder / name).stat().st_size for name in files_in(folder)}


def files_in(folder: Location) -> list[str]:
    """At any depth."""
    if isinstance(folder, RemotePath):
        return sorted(folder.sizes())
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def delete_files(folder: Location, names: Iterable[str]) -> None:
    """With the folders inside `folder` that this leaves empty."""
    names = list(names)
    if isinstance(folder, RemotePath):
        folder.unlink_all(names)
    else:
        for name in names:
            (folder / name).unlink(missing_ok=True)
    for inner in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        delete_if_empty(folder / inner.as_posix())


def delete_tree(folder: Location) -> None:
    if isinstance(folder, RemotePath):
        delete_files(folder, files_in(folder))
        delete_if_empty(folder)
    elif folder.is_dir():
        shutil.rmtree(folder)


def delete_if_empty(folder: Location) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def flush(paths: Iterable[Location]) -> None:
    """For folders, and for files that other code wrote."""
    for path in paths:
        if isinstance(path, Path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def becomes_visible(path: Location) -> bool:
    """Waits for a file that another machine wrote. S3, GCS and Azure show it at once."""
    if isinstance(path, RemotePath):
        return path.exists()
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


@contextlib.contextmanager
def _created(path: Location) -> Iterator[io.BufferedIOBase]:
    if isinstance(path, RemotePath):
        # From memory, since a file that fsspec opens would send one part at a time, and keep a broken write.
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
    path.parent.mkdir(parents=True, exist_ok=True)  # in a mounted bucket, other machines don't see an empty folder
    with path.open("wb") as file:
        yield file
        file.flush()
        _sync(file.fileno())


def _blocks_of(path: Location, size: int | None = None) -> Iterator[bytes]:
    if isinstance(path, Path):
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
    elif size is None:
        yield path.read_bytes()
    else:
        ranges = [(start, min(start + _BLOCK_BYTES, size)) for start in range(0, size, _BLOCK_BYTES)]
        for first in range(0, len(ranges), _BLOCKS_AT_ONCE):
            yield from path.read_ranges(ranges[first : first + _BLOCKS_AT_ONCE])


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some have nothing to flush
            raise
