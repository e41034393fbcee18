"""A file or folder on a local disk or at a URI, with writes that readers see whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from bigfair.core.errors import InputError

# An upload to these appears whole when it ends. Other filesystems need a rename for that.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
_PARTIAL = ".partial"


@cache
def _connect(root: str) -> tuple[fs.FileSystem, str]:
    if "://" not in root:
        return fs.LocalFileSystem(), root
    try:
        filesystem, path = fs.FileSystem.from_uri(root)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{root}: {error}\nCheck the URI and your credentials.") from error
    return filesystem, path.rstrip("/")


@dataclass(frozen=True)
class Location:
    """Holds only text, so it travels to Spark's executors, which connect for themselves."""

    root: str
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, place: "Place") -> "Location":
        if isinstance(place, Location):
            return place
        text = os.fspath(place)
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        uri = urlsplit(text)
        if uri.password:
            # Runs record their dataset's URI, and messages print it.
            raise InputError("a URI holds a password. Put credentials in the environment instead.")
        if uri.scheme == "file":
            return cls(os.path.abspath(unquote(uri.path)))
        return cls(text.replace("s3a://", "s3://", 1))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, (*self.parts, name))

    @property
    def uri(self) -> str:
        base, mark, query = (self.root, "", "") if self.local else self.root.partition("?")
        return "/".join([base.rstrip("/"), *self.parts]) + mark + query

    def __str__(self) -> str:
        """The short form, for messages."""
        if self.local and self.local.is_relative_to(Path.cwd()):
            return str(self.local.relative_to(Path.cwd()))
        return self.uri

    @property
    def filesystem(self) -> fs.FileSystem:
        return _connect(self.root)[0]

    @property
    def path(self) -> str:
        return "/".join([_connect(self.root)[1], *self.parts])

    @property
    def local(self) -> Path | None:
        return None if "://" in self.root else Path(self.path)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        path, mark, query = (self.uri, "", "") if self.local else self.uri.partition("?")
        return Location((path.rpartition("/")[0] or "/") + mark + query)

    def _info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def is_file(self) -> bool:
        return bool(self._info().type == fs.FileType.File)

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def size(self) -> int:
        return int(self._info().size)

    def names(self) -> list[str]:
        """What the folder holds directly. Nothing, if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return sorted(info.base_name for info in self.filesystem.get_file_info(selector))

    def files(self) -> list[str]:
        """Relative paths of all files below the folder."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        found = self.filesystem.get_file_info(selector)
        return sorted(info.path[len(self.path) + 1 :] for info in found if info.is_file)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write(self, content: bytes | pa.Buffer) -> None:
        with self.writer() as file:
            file.write(content)

    @contextmanager
    def writer(self) -> Iterator[pa.NativeFile]:
        if self.filesystem.type_name in _OBJECT_STORES:
            with self.filesystem.open_output_stream(self.path, compression=None) as file:
                yield file
            return
        self.filesystem.create_dir(self.path.rpartition("/")[0])
        partial = f"{self.path}.{uuid.uuid4().hex[:8]}{_PARTIAL}"
        try:
            with self.filesystem.open_output_stream(partial, compression=None) as file:
                yield file
            if self.local:
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
            self.filesystem.move(partial, self.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(partial)
            raise

    def remove(self) -> None:
        if self.is_folder():
            self.filesystem.delete_dir(self.path)
        elif self.is_file():
            self.filesystem.delete_file(self.path)

    def remove_partial_files(self) -> None:
        """Clear away what a killed writer left. Only the holder of the folder's lock may."""
        for name in self.files():
            if name.endswith(_PARTIAL):
                (self / name).remove()


Place: TypeAlias = str | os.PathLike[str] | Location
