"""The files that a path names: itself, those of a folder, or those that match a glob."""

import fnmatch
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow as pa
from pyarrow import fs

from bigfair.core.errors import InputError
from bigfair.inputs.text import text_lines
from bigfair.store.location import Location, Place


@dataclass(frozen=True)
class NamedFile:
    name: str  # as the user knows it, also when it was unpacked elsewhere
    location: Location
    size: int = 0
    modified: int = 0

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.location.name.lower().removesuffix(".gz")).suffix

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, pa.ArrowInvalid) as error:
            raise InputError(
                f"{self.name} is cut short or damaged ({error}). Copy it again."
            ) from error

    def lines(self) -> Iterator[str]:
        """The lines of a plain or gzipped text, with their ends."""
        packing = "gzip" if self.location.name.lower().endswith(".gz") else None
        files = self.location.filesystem
        with self.reading(), files.open_input_stream(self.location.path, packing) as stream:
            yield from text_lines(stream, self.name)


def is_litter(path: str) -> bool:
    """What macOS, Spark and editors leave beside data files."""
    return any(part.startswith((".", "_", "~$")) for part in PurePosixPath(path).parts)


def list_files(place: Place) -> list[NamedFile]:
    """In the order of their names. Files of no bytes, which Spark writes, are left out."""
    source = Location.of(place)
    if source.is_file():
        return [_named(source, source.filesystem.get_file_info(source.path))]
    folder, pattern = (source, []) if source.is_folder() else _split_glob(source)
    selector = fs.FileSelector(folder.path, allow_not_found=True, recursive=True)
    found = {
        info.path[len(folder.path) + 1 :]: info
        for info in folder.filesystem.get_file_info(selector)
        if info.is_file and info.size
    }
    paths = [p for p in sorted(found) if not is_litter(p) and _matches(p.split("/"), pattern)]
    if not paths:
        raise InputError(f"{source} names no file that holds anything. Check the path.")
    return [_named(folder / path, found[path]) for path in paths]


def _named(location: Location, info: fs.FileInfo) -> NamedFile:
    return NamedFile(str(location), location, info.size, info.mtime_ns or 0)


def _split_glob(source: Location) -> tuple[Location, list[str]]:
    """The folder before the first wildcard, and the names from there on."""
    path, mark, query = (source.uri, "", "") if source.local else source.uri.partition("?")
    if not (wildcard := re.search(r"/[^/]*[*?\[]", path)):
        raise InputError(f"{source}: no such file or folder. Check the path.")
    folder, pattern = path[: wildcard.start()], path[wildcard.start() + 1 :]
    return Location.of((folder or "/") + mark + query), pattern.split("/")


def _matches(names: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder takes all that is in it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
