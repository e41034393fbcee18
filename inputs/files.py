"""The files that a path, a folder, a glob or a zip names, and their text, within stated limits."""

import fnmatch
import io
import re
import shutil
import tempfile
import tomllib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from bigfair.core.errors import InputError
from bigfair.store.location import PARTIAL_ENDING, Location, Place

PARQUET, JSON_LINES, JSON_ARRAY, TEXT, ZIP = "Parquet", "JSON Lines", "JSON", "text", "zip"
MAX_UNPACKED_BYTES = 20 * 2**30
MAX_LINE_BYTES = 2**20
CHUNK_BYTES = 16 * 2**20
BYTE_ORDER_MARK = "\ufeff"

# Hive, Athena and Spark give their files all sorts of names, so the first bytes come first.
_BY_START = {
    b"PAR1": PARQUET,
    b"PK\x03\x04": ZIP,
    b"Obj\x01": "Avro",
    b"\x28\xb5\x2f\xfd": "Zstandard",
}
_BY_SUFFIX = dict.fromkeys([".parquet", ".parq", ".pq"], PARQUET)
_BY_SUFFIX |= dict.fromkeys([".jsonl", ".ndjson", ".json"], JSON_LINES)
_BY_SUFFIX[".zip"] = ZIP
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".orc", ".avro", ".bz2", ".zst", ".pkl", ".pickle")
_BY_SUFFIX |= {suffix: suffix for suffix in _UNREAD_SUFFIXES}
# Excel's and OpenDocument's files are zips.
_PARTS_OF_A_SPREADSHEET = {"[Content_Types].xml", "mimetype"}
_GZIP = b"\x1f\x8b"
_JSON_START = re.compile(r'\ufeff?\s*(?:\{\s*"|(?P<array>\[)\s*[{\]])')
_CONTROL_CODE = re.compile(rb"[\x00\x04-\x08\x0e-\x19]")  # Hive separates cells with 1 to 3.
_UTF_16_OR_32 = re.compile(rb"\xff\xfe|(\0\0)?\xfe\xff|\0?([\t-~]\0){6}")
_MISREAD_UTF_16 = re.compile(r".{0,2}([\t-~]\0){6}")  # Its NULs are valid in other encodings.
_BYTES_THAT_TELL = 1_024
_DEFLATE_64 = 9
_DAMAGE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid)
# What marks a table whose log says which of its files still count.
_TABLES_WITH_A_LOG = {
    "a Delta": re.compile(r"(.*/)?_delta_log/"),
    "a Hudi": re.compile(r"(.*/)?\.hoodie/"),
    "an Iceberg": re.compile(r"(.*/)?metadata/[^/]*\.metadata\.json"),
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class NamedFile:
    """A user's file, which may be gzipped or lie in a zip."""

    name: str  # as the user knows it, also when it was unpacked elsewhere
    location: Location
    size: int = 0
    modified: int = 0
    partitions: tuple[tuple[str, str | None], ...] = ()  # the columns that its folders name
    member: str | None = None  # its path in the zip at `location`
    archive: zipfile.ZipFile | None = None  # that zip, which stays open for all its members
    encoding: str | None = None  # None for a command that has no --encoding

    @property
    def suffix(self) -> str:
        name = self.member or self.location.name
        return PurePosixPath(name.lower().removesuffix(".gz")).suffix

    @cached_property
    def _start(self) -> bytes:
        with self._stream() as stream:
            return bytes(stream.read(_BYTES_THAT_TELL))

    @cached_property
    def format(self) -> str:
        """PARQUET, JSON_LINES, JSON_ARRAY, TEXT, ZIP, or the name of one that is not read."""
        if self._start[:4] in _BY_START:
            return _BY_START[self._start[:4]]
        if json := _JSON_START.match(self._start.decode(self.encoding or "utf-8", "replace")):
            return JSON_ARRAY if json["array"] else JSON_LINES
        return _BY_SUFFIX.get(self.suffix) or ("binary" if _is_binary(self._start) else TEXT)

    def members(self) -> list["NamedFile"]:
        """A zip's files, in the order of their names."""
        if self.member:
            raise self.not_a_table("twice zipped")
        with self._refusing_damage():
            archive = zipfile.ZipFile(self.location.open())
        if _PARTS_OF_A_SPREADSHEET & set(archive.namelist()):
            raise self.not_a_table("spreadsheet")
        return [
            replace(
                self,
                name=f"{self.name}:{path}",
                size=size,
                partitions=self.partitions + _partitions(path),
                member=path,
                archive=archive,
            )
            for path, size in sorted((each.filename, each.file_size) for each in archive.infolist())
            if size and not _is_litter(path)
        ]

    def not_a_table(self, kind: str) -> InputError:
        return InputError(
            f"{self.name}: {kind} files are not read. "
            "Give Parquet, CSV, TSV or JSON, plain, gzipped or zipped."
        )

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        encoding = self.encoding or "utf-8"
        if b"\0" not in "a".encode(encoding):
            refuse_binary(self._start, self.name)
        if _MISREAD_UTF_16.match(self._start.decode(encoding, "replace")):
            raise self._not_text(f"{self.name}, line 1:")
        try:
            with self._stream(CHUNK_BYTES) as stream:
                yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError as error:
            raise self._not_text(f"{self.name} is") from error

    def lines(self) -> Iterator[str]:
        """The lines of a text, with their ends."""
        number = 0
        with self.text() as text:
            try:
                while line := text.readline(MAX_LINE_BYTES + 2):
                    number += 1
                    if len(line.encode().rstrip(b"\r\n")) > MAX_LINE_BYTES:
                        raise too_long_a_line(self.name, number)
                    yield line.removeprefix(BYTE_ORDER_MARK)
            except UnicodeDecodeError as error:
                number += 1 + error.object.count(b"\n", 0, error.start)
                raise self._not_text(f"{self.name}, line {number}:") from error

    def _not_text(self, place: str) -> InputError:
        other_remedy = ", or name its encoding with --encoding NAME" if self.encoding else ""
        encoding = (self.encoding or "utf-8").upper()
        return InputError(f"{place} not {encoding} text. Save the file as UTF-8{other_remedy}.")

    def unpacked_to(self, target: Location) -> "NamedFile":
        # A generator, so that a failed write is not called damage.
        def blocks() -> Iterator[bytes]:
            with self._opened() as packed:
                yield from iter(lambda: packed.read(2**20), b"")

        with target.writer() as unpacked:
            unpacked.writelines(blocks())
        return NamedFile(self.name, target, self.size)

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        with self._opened() as file:
            if not self.member:
                yield file
                return
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                yield unpacked

    @contextmanager
    def _stream(self, buffer_bytes: int | None = None) -> Iterator[pa.NativeFile]:
        with self._opened() as file:
            packing = "gzip" if file.read(len(_GZIP)) == _GZIP else None
            file.seek(0)
            yield pa.input_stream(file, packing, buffer_bytes)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with self._refusing_damage(), self._in_zip() or self.location.open() as file:
            yield file

    def _in_zip(self) -> IO[bytes] | None:
        if not (self.archive and self.member):
            return None
        remedy = "Unpack it yourself and give what it holds."
        if self.size > MAX_UNPACKED_BYTES:  # zipfile never reads past the declared size.
            limit = f"the limit of {MAX_UNPACKED_BYTES // 2**30} GiB"
            raise InputError(f"{self.name} unpacks to more than {limit}.\n{remedy}")
        try:
            return self.archive.open(self.member)
        except RuntimeError as error:
            is_64 = self.archive.getinfo(self.member).compress_type == _DEFLATE_64
            cause = "Deflate64, which Windows uses for large files" if is_64 else error
            raise InputError(
                f"{self.name} is packed in a way that is not read ({cause}).\n{remedy}"
            ) from error

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            message = f"{self.name} is cut short or damaged ({error}). Copy it again."
            raise InputError(message) from error


def _is_litter(path: str) -> bool:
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
    paths = [p for p in sorted(found) if not _is_litter(p) and _matches(p.split("/"), pattern)]
    if not paths:
        raise InputError(f"{source} names no file that holds anything. Check the path.")
    _refuse_tables_with_a_log(folder, listing, paths)
    return [_named(folder / path, found[path], path) for path in paths]


def _refuse_tables_with_a_log(folder: Location, listing: Iterable[str], taken: list[str]) -> None:
    while "=" in folder.name:  # The log lies above the partitions.
        folder = folder.parent
        listing = [*listing, *(f"{name}/" for name in folder.names())]
    for kind, mark in _TABLES_WITH_A_LOG.items():
        for table in {found[1] or "" for found in map(mark.match, listing) if found}:
            if any(path.startswith(table) for path in taken):
                raise InputError(
                    f"{folder}/{table} is {kind} table, whose folder also holds rows that were "
                    "deleted or replaced.\nGive a Spark DataFrame of it to api.etl_events, or "
                    "export its current rows as Parquet."
                )


def _named(location: Location, info: fs.FileInfo, path: str = "") -> NamedFile:
    return NamedFile(str(location), location, info.size, info.mtime_ns or 0, _partitions(path))


def _partitions(path: str) -> tuple[tuple[str, str | None], ...]:
    """As in Spark, only the folders below the one that was given are partitions."""
    pairs = [folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder]
    return tuple(
        (unquote(name), None if value == _HIVE_NULL else unquote(value)) for name, value in pairs
    )


def _split_glob(source: Location) -> tuple[Location, list[str]]:
    """The folder before the first wildcard, and the names from there on."""
    path, query = source.split_query()
    if not (wildcard := re.search(r"/[^/]*[*?\[]", path)):
        raise InputError(f"{source}: no such file or folder. Check the path.")
    folder, pattern = path[: wildcard.start()], path[wildcard.start() + 1 :]
    return Location((folder or "/") + query, secret=source.secret), pattern.split("/")


def _matches(names: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder takes all that is in it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def find_files(
    source: Location, wanted: Sequence[str], staging: Location, folders: Sequence[str] = ()
) -> list[NamedFile]:
    """The `wanted` files of a folder or zip, in any letter case. A zip's go to `staging`.

    Where it holds several splits, the first of `folders` that it has is taken.
    """
    ask = f"Give the folder or zip with {' and '.join(wanted)}."
    if source.is_folder():
        listing = source.listing(recursive=True).items()
        files = {p: _named(source / p, info) for p, info in listing if info.is_file}
    elif not source.is_file():
        raise InputError(f"{source}: no such folder or zip. Check the path.")
    elif source.name.lower().endswith(".zip"):
        files = {str(each.member): each for each in NamedFile(str(source), source).members()}
    else:
        raise InputError(f"{source} is a single file. {ask}")

    def pick(name: str) -> NamedFile:
        paths = [p for p in files if PurePosixPath(p).name.lower() == name and not _is_litter(p)]
        paths = [path for path in paths if "/" not in path] or sorted(paths)
        for folder in folders:
            paths = [p for p in paths if PurePosixPath(p).parent.name == folder] or paths
        if not paths:
            raise InputError(f"{source} has no {name}. {ask}")
        if len(paths) > 1:
            raise InputError(
                f"{source} has more than one {name} ({paths[0]}, {paths[1]}).\n"
                "Give the folder of one split, after unpacking if this is a zip."
            )
        return files[paths[0]]

    found = {name: pick(name) for name in wanted}
    return [each.unpacked_to(staging / n) if each.member else each for n, each in found.items()]


def zipped_lines(file: NamedFile, usual_name: str) -> Iterator[str]:
    """The lines of a zip's one text file."""
    texts = [each for each in file.members() if each.suffix == ".txt"]
    texts = [each for each in texts if usual_name in str(each.member).lower()] or texts
    if len(texts) != 1:
        raise InputError(f"{file.name} holds {len(texts)} text files. Zip one {usual_name}.txt.")
    return texts[0].lines()


def _is_binary(content: bytes) -> bool:
    """Whether a file that starts so is no text in any encoding. This only chooses a message."""
    start = content[:_BYTES_THAT_TELL]
    if _UTF_16_OR_32.match(start):
        return False
    has_many_codes = 100 * len(_CONTROL_CODE.findall(start)) > len(start)
    return start.startswith(b"%PDF") or (has_many_codes and (b"\0" in start or not start.isascii()))


def refuse_binary(content: bytes, name: object) -> None:
    if _is_binary(content):
        raise InputError(f"{name} is not a text file. Check that it is the right file.")


def too_long_a_line(name: str, number: int) -> InputError:
    return InputError(
        f"{name}, line {number}: longer than the limit of {MAX_LINE_BYTES // 2**20} MiB.\n"
        "Check that this is the right file, with one row on each line."
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Its keys may be spelled as flags are."""
    try:
        refuse_binary(content := path.read_bytes(), path)
        values = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}.\nWrite one key a line, as in name = "text".'
        ) from error
    return {name.lower().replace("-", "_"): value for name, value in values.items()}
