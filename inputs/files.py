"""The files that a path names: itself, those of a folder, or those that match a glob."""

import codecs
import fnmatch
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from bigfair.core.errors import InputError
from bigfair.inputs.text import text_lines
from bigfair.store.location import PARTIAL_ENDING, Location, Place

PARQUET, JSON_LINES, TEXT = "Parquet", "JSON Lines", "text"

# Hive, Athena and Spark give their files all sorts of names, so the first bytes come first.
_BY_START = {
    b"PAR1": PARQUET,
    b"PK\x03\x04": "zip or Excel",
    b"Obj\x01": "Avro",
    b"\x28\xb5\x2f\xfd": "Zstandard",
}
_BY_SUFFIX = dict.fromkeys([".parquet", ".parq", ".pq"], PARQUET)
_BY_SUFFIX |= dict.fromkeys([".jsonl", ".ndjson", ".json"], JSON_LINES)
_BY_SUFFIX |= {
    end: end
    for end in (".zip", ".xlsx", ".xls", ".orc", ".avro", ".bz2", ".zst", ".pkl", ".pickle")
}
_GZIP = b"\x1f\x8b"
_JSON_OBJECT = re.compile(rb'\s*\{\s*"')
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class NamedFile:
    name: str  # as the user knows it, also when it was unpacked elsewhere
    location: Location
    size: int = 0
    modified: int = 0
    partitions: tuple[tuple[str, str | None], ...] = ()  # the columns that its folders name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.location.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def format(self) -> str:
        """PARQUET, JSON_LINES, TEXT, or the name of one that is not read."""
        with self.reading(), self._unpacked() as stream:
            start = stream.read(256)
        if _JSON_OBJECT.match(start.removeprefix(codecs.BOM_UTF8)):
            return JSON_LINES
        return _BY_START.get(start[:4]) or _BY_SUFFIX.get(self.suffix, TEXT)

    def _unpacked(self) -> pa.NativeFile:
        with self.location.open() as file:
            packing = "gzip" if file.read(len(_GZIP)) == _GZIP else None
        return self.location.filesystem.open_input_stream(self.location.path, packing)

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
        with self.reading(), self._unpacked() as stream:
            yield from text_lines(stream, self.name)


def is_litter(path: str) -> bool:
    """What macOS, Spark and editors leave beside data files, and what we are still writing."""
    parts = PurePosixPath(path).parts
    is_hidden = any(re.match(r"\.|~\$|_[^=]*$", part) for part in parts)  # _day=1 is a partition.
    return is_hidden or bool(re.search(f"{PARTIAL_ENDING}$", path))


def list_files(place: Place) -> list[NamedFile]:
    """In the order of their names. Files of no bytes, which Spark writes, are left out."""
    source = Location.of(place)
    if source.is_file():
        return [_named(source, source.filesystem.get_file_info(source.path))]
    folder, pattern = (source, []) if source.is_folder() else _split_glob(source)
    listing = folder.listing(recursive=True)
    found = {path: info for path, info in listing.items() if info.is_file and info.size}
    paths = [p for p in sorted(found) if not is_litter(p) and _matches(p.split("/"), pattern)]
    if not paths:
        raise InputError(f"{source} names no file that holds anything. Check the path.")
    return [_named(folder / path, found[path], path) for path in paths]


def _named(location: Location, info: fs.FileInfo, path: str = "") -> NamedFile:
    """As in Spark, only the folders below the one that was given are partitions."""
    pairs = [folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder]
    partitions = tuple(
        (unquote(name), None if value == _HIVE_NULL else unquote(value)) for name, value in pairs
    )
    return NamedFile(str(location), location, info.size, info.mtime_ns or 0, partitions)


def _split_glob(source: Location) -> tuple[Location, list[str]]:
    """The folder before the first wildcard, and the names from there on."""
    path, mark, query = (source.uri, "", "") if source.local else source.uri.partition("?")
    if not (wildcard := re.search(r"/[^/]*[*?\[]", path)):
        raise InputError(f"{source}: no such file or folder. Check the path.")
    folder, pattern = path[: wildcard.start()], path[wildcard.start() + 1 :]
    return Location((folder or "/") + mark + query, secret=source.secret), pattern.split("/")


def _matches(names: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder takes all that is in it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
