"""A table that is written once and mapped by all ranks, safely on a file system whose locks don't reach other nodes.

No file is ever rewritten, renamed or replaced. A writer makes a table under a name of its own, and then a summary
beside it, which says that the table is whole. Locks only save work: without them, several ranks write a copy each.
"""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock


def cached_table(folder: Path, write: Callable[[Path], dict]) -> tuple[Path, dict]:
    """The table in `folder`, and the summary that `write(table)` returned when it was made."""
    folder.mkdir(parents=True, exist_ok=True)
    if found := _whole_table(folder):
        return found
    # A lock, unlike a barrier, has no time limit, and suits both shared and separate disks.
    with _locked(Path(tempfile.gettempdir(), f"trainer-ext-{folder.name}.lock")), _locked(folder / "lock"):
        return _whole_table(folder) or _write_table(folder, write)


def _write_table(folder: Path, write: Callable[[Path], dict]) -> tuple[Path, dict]:
    table = folder / f"{uuid.uuid4().hex}.arrow"
    try:
        summary = write(table)
    except BaseException:
        table.unlink(missing_ok=True)
        raise
    if found := _whole_table(folder):  # another node was faster
        table.unlink()
        return found
    with table.open("rb") as file:
        os.fsync(file.fileno())
    table.with_suffix(".json").write_text(json.dumps({"num_bytes": table.stat().st_size, "summary": summary}))
    return table, summary


def _whole_table(folder: Path) -> tuple[Path, dict] | None:
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError):  # half written, or not yet visible from this node
            stored = json.loads(path.read_text())
            table = path.with_suffix(".arrow")
            if table.stat().st_size == stored["num_bytes"]:
                return table, stored["summary"]
    return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Lustre without `flock` refuses, as does NFS without its lock daemon
            # A soft lock would outlive a writer that was killed on another node.
            stack.enter_context(filelock.FileLock(path, fallback_to_soft=False))
        yield
