"""A path behind an fsspec URL, with the methods of `pathlib.Path` that checkpoints need.

The client library does the retries. Whatever it gives up on becomes an `OSError` without credentials, and is never
taken for a missing file.
"""

import contextlib
import dataclasses
import errno
import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import fsspec

from strategies.refusal import Refusal
from trainer_ext.runtime.credentials import LOGIN, without_credentials


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    url: str  # without credentials, so it may be shown and stored
    path: str = dataclasses.field(compare=False, repr=False)  # as `file_system` knows it
    file_system: Any = dataclasses.field(compare=False, repr=False)
    password: str = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, url=f"{self.url}/{name}", path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, url=posixpath.dirname(self.url), path=posixpath.dirname(self.path))

    @property
    def takes_requests_at_once(self) -> bool:
        """Other clients may share one connection between their threads."""
        return self.file_system.async_impl

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        """fsspec's own `exists` answers False to any error."""
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return bool(client.info(self.path))
        return False

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            paths = {path.rstrip("/") for path in client.ls(self.path, detail=False)}
            return [posixpath.basename(path) for path in paths - {self.path}]
        return []

    def sizes(self) -> dict[str, int]:
        """Of all files below it. S3 lists 1,000 in a request."""
        with self._client() as client:
            found = client.find(self.path, detail=True)
        inside = f"{self.path}/"
        files = [path for path in found if path.startswith(inside) and not path.endswith("/")]
        return {path.removeprefix(inside): found[path]["size"] for path in files}

    def read_bytes(self) -> bytes:
        with self._client() as client:
            return client.cat_file(self.path)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Side by side, where the client can."""
        starts, ends = map(list, zip(*ranges, strict=True))
        with self._client() as client:
            return client.cat_ranges([self.path] * len(ranges), starts, ends, on_error="raise")

    def write_bytes(self, data: bytes) -> None:
        """An object store's client sends a large file's parts side by side, and the file shows once it is whole."""
        self.parent.mkdir()
        with self._client() as client:
            client.pipe_file(self.path, data)

    def copy_from(self, source: "Location") -> None:
        self.parent.mkdir()
        if isinstance(source, RemotePath) and source.file_system is not self.file_system:
            return self.write_bytes(source.read_bytes())
        with self._client() as client:
            if isinstance(source, RemotePath):
                client.cp_file(source.path, self.path)  # within the server
            else:
                client.put_file(str(source), self.path)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._client() as client:
            client.get_file(self.path, str(target))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Object stores, whose clients are the asynchronous ones, have no folders. There it would make a bucket."""
        if not self.file_system.async_impl:
            with self._client() as client:
                client.makedirs(self.path, exist_ok=True)

    def rmdir(self) -> None:
        if not self.file_system.async_impl:
            with self._client() as client:
                client.rmdir(self.path)

    def rename(self, target: Any) -> Self:
        raise OSError(errno.ENOTSUP, "Object stores rename nothing")

    def unlink(self, missing_ok: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            client.rm_file(self.path)

    def unlink_all(self, names: Sequence[str]) -> None:
        """S3 deletes 1,000 files in a request, but its client reads their names as patterns, and hides refusals."""
        plain = [name for name in names if not glob.has_magic((self / name).path)]
        if len(plain) > 1:
            with contextlib.suppress(FileNotFoundError), self._client() as client:
                client.rm([(self / name).path for name in plain])
            names = list(self.sizes().keys() & names)
        for name in names:
            (self / name).unlink()

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        self.file_system.invalidate_cache()  # other machines write there too
        try:
            yield self.file_system
        except Exception as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"{self}: {_describe(error, self.password)}") from None


Location = Path | RemotePath


def is_url(where: object) -> bool:
    return isinstance(where, str) and re.match(r"(\w+::)*\w[\w+.-]+://", where) is not None


def locate(where: str | os.PathLike[str] | RemotePath) -> Location:
    """Of a folder or a URL, as a user gives it."""
    if isinstance(where, RemotePath):
        return where
    if not (isinstance(where, str) and is_url(where)):
        return Path(where).expanduser()
    shown = without_credentials(where).rstrip("/")
    protocol = re.split("::|://", where)[0]
    login = LOGIN.search(where)
    password = unquote(login["password"]) if login else ""
    options: dict[str, Any] = {}
    if login and protocol in ("s3", "s3a"):  # s3fs would take them for a part of the bucket's name
        options = {"key": unquote(login["user"]), "secret": password}
        where = shown
    try:
        if fsspec.get_filesystem_class(protocol).async_impl:
            options["use_listings_cache"] = False  # else one thread may empty the cache while another reads it
        file_system, path = fsspec.url_to_fs(where, **options)
    except Exception as error:
        raise Refusal(f"fsspec cannot open {shown}. {_describe(error, password)}") from None
    return Path(path) if protocol in ("file", "local") else RemotePath(shown, path.rstrip("/"), file_system, password)


def _describe(error: Exception, password: str) -> str:
    text = without_credentials(f"{type(error).__name__}: {error}")
    return text.replace(password, "...") if password else text
