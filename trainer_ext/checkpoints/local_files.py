"""Users' code and the upstream Trainer's know only folders. This carries their files to and from a checkpoint."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from strategies.mesh.collectives import Group
from trainer_ext.checkpoints import folders
from trainer_ext.checkpoints.manifest import MANIFEST, TRAINER_STATE, Manifest
from trainer_ext.weights.errors import sharing_errors
from trainer_ext.weights.files import FileRecords, copy_file, files_in, record_of
from trainer_ext.weights.index import gather_distinct
from trainer_ext.weights.pretrained import WEIGHTS
from trainer_ext.weights.remote import Location
from trainer_ext.weights.storage import SHARDS


@contextlib.contextmanager
def folder_for(location: Location) -> Iterator[Path]:
    """A folder itself. For a URL, an empty one of the same name, which this rank has to itself until the block ends."""
    if isinstance(location, Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="trainer-ext-") as scratch:
        (local := Path(scratch, location.name)).mkdir()
        yield local


def upload(local: Path, names: list[str], target: Location, cpu_group: Group) -> FileRecords:
    """Of the ranks that have a file, the first sends it. Returns this rank's. Collective."""
    first_holders: dict[str, int] = {}
    for held, ranks in gather_distinct(names, cpu_group):
        first_holders = dict.fromkeys(held, ranks[0]) | first_holders
    records = {}
    with sharing_errors(cpu_group, saving=target):
        for name in names:
            if first_holders[name] == cpu_group.rank:
                copy_file(local / name, target / name)
                records[name] = record_of(local / name)
    return records


def download(folder: Location, manifest: Manifest | None, local: Path, with_users_files: bool) -> None:
    """All but the tensors that the ranks read by range. A checkpoint of the upstream Trainer's comes whole."""
    if manifest is None:
        names = files_in(folder)
    elif with_users_files:
        ours = None if manifest.get("has_users_weights") else WEIGHTS
        names = [name for name in files_in(folder) if not name.startswith(f"{SHARDS}/") and name != ours]
    else:
        names = [name for name in (TRAINER_STATE, "config.json") if name in manifest["files"] or name == TRAINER_STATE]
    for name in set(names) - {MANIFEST}:
        copy_file(folder / name, local / name)


class UsersFiles:
    """Those in `output_dir/checkpoint-N`, where callbacks put them even if the checkpoint lies in `checkpoint_dir`."""

    def __init__(self, local: Path, folder: Location, taken: set[str], cpu_group: Group) -> None:
        self.local = local
        self.folder = folder
        self.taken = taken  # by the checkpoint's own files
        self.cpu_group = cpu_group
        self._sent: set[tuple[str, int, int]] = set()

    def send_new(self) -> None:
        """Collective."""
        self.cpu_group.any([False])  # a rank may still be writing a file that another sees too
        with sharing_errors(self.cpu_group, saving=self.folder):
            _, names = folders.split_by_owner(self.local)
            stats = {name: (self.local / name).stat() for name in set(names) - self.taken}
        versions = {(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        upload(self.local, sorted(name for name, *_ in versions - self._sent), self.folder, self.cpu_group)
        self._sent = versions
