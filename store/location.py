"""A file or folder on a local disk or at a URI."""

import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from bigfair.core import uris
from bigfair.core.errors import InputError, utf8_path

# The content of an upload to these appears whole when it ends. Others need a rename for that.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
# Databricks mounts an object store there, whose files take no appends or writes in place.
_MOUNTED_STORES = () if sys.platform == "darwin" else ("/Volumes/", "/dbfs/")
_WAS_SIGNED = "#signed"  # ends a stored URI whose secret was left out
PARTIAL_ENDING = r"\.(?:[0-9a-f]{8}|[0-9a-f]{32})\.partial"
SPARE_NAME = r"\.(?P<name>[^/]+)\.bigfair-spare"
# Released folders may hold spare copies of these two files, under names of their own.
_NAMED_SPARES = {
    "forgotten.json": "forgotten.spare.json",
    "metrics.jsonl": "versions/metrics.jsonl",
}

_FULL_FORMS = {
    "dbfs": "Give its path under /dbfs or /Volumes, or the URI of the store behind it.",
    "hdfs": "Write it as hdfs://NAMENODE:PORT/PATH.",
}


@cache
def _connect(root: str, secret: str | None) -> tuple[fs.FileSystem, str]:
    if "://" not in root:
        return fs.LocalFileSystem(), root
    if secret is None:
        raise InputError(
            f"{root} was reached with a secret in its URI, and bigfair stores none.\n"
            f"Set {uris.SECRETS_VARIABLE} to that URI with its secret. A run's dataset can also be "
            "named with --dataset."
        )
    try:
        filesystem, path = fs.FileSystem.from_uri(uris.with_query(root, secret))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{root}: {error}\nCheck the URI and your credentials.") from None
    return filesystem, path.rstrip("/")


def _refuse_short_uri(text: str) -> None:
    """Hadoop's tools take `hdfs:/x`, which to all others is a local folder called `hdfs:`."""
    found = re.match(r"([a-z][a-z0-9+.-]+):/(/?)", text, re.IGNORECASE)
    if not found or (scheme := found[1].lower()) == "file":
        return
    if not found[2] or scheme == "dbfs":
        remedy = _FULL_FORMS.get(scheme, f"Write it as {scheme}://BUCKET/PATH.")
        raise InputError(f"{text} is neither a local path nor a URI that can be opened. {remedy}")


def local_folder(place: "Place", use: str) -> Path:
    if not (folder := Location.of(place).local):
        raise InputError(f"{place} is a URI, and {use} must be a folder on a disk.")
    return folder


@dataclass(frozen=True)
class Location:
    """Holds only text, so it travels to Spark's executors, which connect for themselves."""

    root: str
    parts: tuple[str, ...] = ()
    # Of the URI's query. It is no part of the place's name. None if it is needed but not known.
    secret: str | None = field(default="", compare=False, repr=False)

    @classmethod
    def of(cls, place: "Place") -> "Location":
        if isinstance(place, Location):
            return place
        text = os.fspath(place)
        _refuse_short_uri(text)
        if "://" not in text and not text.startswith("file:/"):
            return cls(utf8_path(os.path.abspath(os.path.expanduser(text))))
        try:
            uri = urlsplit(text)
        except ValueError:  # Its text may quote a password.
            raise InputError("a URI's host is not valid. Write it as SCHEME://HOST/PATH.") from None
        if uri.password or uris.holds_password(text):
            # Runs record their dataset's URI, and messages print it.
            raise InputError("a URI holds a password. Put credentials in the environment instead.")
        if uri.scheme == "file":
            return cls(os.path.abspath(unquote(uri.path)))
        root, secret = uris.split_secret(utf8_path(text.replace("s3a://", "s3://", 1)))
        if secret:
            uris.remember_secret(root, secret)
        return cls(root, secret=uris.secret_for(root))

    @classmethod
    def stored(cls, name: str, holder: "Location") -> "Location":
        """The place that `holder` has recorded. In one container, the holder's secret serves both."""
        # Earlier releases stored the secret.
        uri, old_secret = uris.split_secret(name.removesuffix(_WAS_SIGNED))
        place = cls.of(uri)
        if place.local or place.secret or uri == name:
            return place
        shared = holder.secret if uris.in_one_container(uri, holder.uri) else None
        return replace(place, secret=shared or old_secret or None)

    @property
    def stored_name(self) -> str:
        """The name to record, which `stored` reads. It says only whether there was a secret."""
        return self.uri if self.secret == "" else self.uri + _WAS_SIGNED

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, (*self.parts, name), self.secret)

    @property
    def uri(self) -> str:
        """Without any secret."""
        return "".join(self.split_query())

    def split_query(self) -> tuple[str, str]:
        """`uri` up to its query, and the rest. In a local path a ? is a character like any other."""
        base, mark, query = (self.root, "", "") if self.local else self.root.partition("?")
        return "/".join([base.rstrip("/"), *self.parts]), mark + query

    def __str__(self) -> str:
        """The short form, for messages."""
        if self.local and self.local.is_relative_to(Path.cwd()):
            return str(self.local.relative_to(Path.cwd()))
        return self.uri

    @property
    def filesystem(self) -> fs.FileSystem:
        return _connect(self.root, self.secret)[0]

    @property
    def path(self) -> str:
        return "/".join([_connect(self.root, self.secret)[1], *self.parts])

    @property
    def local(self) -> Path | None:
        return None if "://" in self.root else Path(self.path)

    @property
    def on_disk(self) -> Path | None:
        """Its local path, if files there can be locked, appended to and changed in place."""
        is_mounted = self.local and os.path.realpath(self.local).startswith(_MOUNTED_STORES)
        return None if is_mounted else self.local

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        path, query = self.split_query()
        return Location((path.rpartition("/")[0] or "/") + query, secret=self.secret)

    def resolved(self) -> "Location":
        """This place with no link in its path. Two that name one place are then equal."""
        if self.local:
            return Location(os.path.realpath(self.local))
        return Location(self.uri, secret=self.secret)

    def below(self, folder: "Location") -> str | None:
        """Its path from that folder, if it lies there."""
        if bool(self.local) != bool(folder.local) or not self.path.startswith(f"{folder.path}/"):
            return None
        return self.path[len(folder.path) + 1 :]

    def _info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def is_file(self) -> bool:
        return bool(self._info().type == fs.FileType.File)

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def is_link(self) -> bool:
        return bool(self.local and self.local.is_symlink())

    def exists(self) -> bool:
        return self.is_link() or self._info().type != fs.FileType.NotFound

    def has_content(self) -> bool:
        """On Azure, a file is there, and empty, from the moment that its upload begins."""
        info = self._info()
        return bool(info.is_file and info.size)

    def size(self) -> int:
        return int(self._info().size)

    def names(self) -> list[str]:
        """What the folder holds directly. Nothing, if it does not exist."""
        return sorted(self.listing(recursive=False))

    def files(self) -> list[str]:
        """Relative paths of all files below the folder."""
        return sorted(path for path, info in self.listing(recursive=True).items() if info.is_file)

    def listing(self, recursive: bool) -> dict[str, fs.FileInfo]:
        """By relative path."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = self.filesystem.get_file_info(selector)
        try:
            return {info.path[len(self.path) :].strip("/"): info for info in found}
        except UnicodeDecodeError as error:
            utf8_path(os.fsdecode(error.object))  # which names it
            raise

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write(self, content: bytes | pa.Buffer) -> None:
        """A file that has this content already is left alone, since readers may depend on it."""
        if self._info().size == len(content) and pa.py_buffer(self.read()) == pa.py_buffer(content):
            return
        with self.writer() as file:
            file.write(content)

    def overwrite(self, content: bytes) -> None:
        """For a file that must not be lost. After a kill, `restore` gives the old content or the new.

        Not every store replaces a file in one step: Azure empties it as the upload begins, and HDFS
        deletes it before the rename. So off a disk, a spare copy is written first.
        """
        self.restore()
        if not self.on_disk:
            self.spare.write(content)
        self.write(content)
        self.spare.remove()

    def restore(self) -> None:
        """Finish what a killed `overwrite` began. Only the file's writer may."""
        if self.spare.has_content() and not self.has_content():
            self.write(self.spare.read())
        self.spare.remove()

    @property
    def spare(self) -> "Location":
        return self.parent / _NAMED_SPARES.get(self.name, f".{self.name}.bigfair-spare")

    @contextmanager
    def writer(self) -> Iterator[pa.NativeFile]:
        if self.filesystem.type_name in _OBJECT_STORES:
            upload = self.filesystem.open_output_stream(self.path, compression=None)
            try:
                yield upload
            except BaseException:
                with suppress(OSError):
                    upload.close()  # which stores the part that was written
                    self.filesystem.delete_file(self.path)
                raise
            upload.close()
            return
        self.filesystem.create_dir(self.path.rpartition("/")[0])
        partial = f"{self.path}.{uuid.uuid4().hex[:8]}.partial"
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
        """`ownership.py` says what may be removed."""
        if self.is_folder():
            self.filesystem.delete_dir(self.path)
        elif self.is_file():
            self.filesystem.delete_file(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if self.local:
                self.local.rmdir()
            elif not self.filesystem.get_file_info(fs.FileSelector(self.path)):
                self.filesystem.delete_dir(self.path)


Place: TypeAlias = str | os.PathLike[str] | Location
