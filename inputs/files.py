"""The files that a path, a folder, a glob or a zip names, and their text, within stated limits."""

import codecs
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
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from bigfair.core.errors import InputError
from bigfair.store.location import PARTIAL_ENDING, Location, Place

PARQUET, JSON_LINES, JSON_ARRAY, TEXT, ZIP = "Parquet", "JSON Lines", "JSON", "text", "zip"
MAX_UNPACKED_BYTES = 20 * 2**30
MAX_LINE_BYTES = 2**20
CHUNK_BYTES = 16 * 2**20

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
    def format(self) -> str:
        """PARQUET, JSON_LINES, JSON_ARRAY, TEXT, ZIP, or the name of one that is not read."""
        with self._stream() as stream:
            start = stream.read(_BYTES_THAT_TELL)
        if start[:4] in _BY_START:
            return _BY_START[start[:4]]
        if json := _JSON_START.match(start.decode(self.encoding or "utf-8", "replace")):
            return JSON_ARRAY if json["array"] else JSON_LINES
        return _BY_SUFFIX.get(self.suffix) or ("binary" if _is_binary(start) else TEXT)

    def members(self) -> list["NamedFile"]:
        """A zip's files, in the order of their names."""
        if self.member:
            raise self.not_a_table("twice zipped")
        with _refusing_damage(self.name):
            archive = zipfile.ZipFile(self.location.open())
        if _PARTS_OF_A_SPREADSHEET & set(archive.namelist()):
            raise self.not_a_table("spreadsheet")
        found = sorted((each.filename, each.file_size) for each in archive.infolist())
        zipped = replace(self, archive=archive)
        return [zipped._member(path, size) for path, size in found if size and not _is_litter(path)]

    def _member(self, path: str, size: int) -> "NamedFile":
        folders = self.partitions + _partitions(path)
        return replace(self, name=f"{self.name}:{path}", size=size, member=path, partitions=folders)

    def not_a_table(self, kind: str) -> InputError:
        return InputError(
            f"{self.name}: {kind} files are not read. "
            "Give Parquet, CSV, TSV or JSON, plain, gzipped or zipped."
        )

    def lines(self) -> Iterator[str]:
        """The lines of a text, with their ends."""
        other_remedy = ", or name its encoding with --encoding NAME" if self.encoding else ""
        with self._as_utf8() as stream:
            seen = 0
            for block, lines in whole_lines(stream, self.name):
                yield from io.StringIO(decode(block, self.name, seen, other_remedy), newline="")
                seen += len(lines)

    def blocks(self, size: int) -> Iterator[str]:
        """A text in pieces, however long its lines are."""
        with self._as_utf8() as stream:
            yield from codecs.iterdecode(iter(lambda: stream.read(size), b""), "utf-8-sig")

    def unpacked_to(self, target: Location) -> "NamedFile":
        def blocks() -> Iterator[
            bytes
        ]:  # A generator, so that a failed write is not called damage.
            with self._opened() as packed:
                yield from iter(lambda: packed.read(2**20), b"")

        with target.writer() as unpacked:
            for block in blocks():
                unpacked.write(block)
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
    def _as_utf8(self) -> Iterator[IO[bytes]]:
        encoding = self.encoding or "utf-8"
        try:
            with self._stream() as stream:
                yield pa.transcoding_input_stream(stream, encoding, "utf-8")
        except UnicodeError as error:
            remedy = "Name its encoding with --encoding, which holds for all text tables."
            raise InputError(
                f"{self.name} is not {encoding.upper()} text ({error}).\n"
                + (remedy if self.encoding else "Save the file as UTF-8.")
            ) from error

    @contextmanager
    def _stream(self) -> Iterator[pa.NativeFile]:
        with self._opened() as file:
            packing = "gzip" if file.read(len(_GZIP)) == _GZIP else None
            file.seek(0)
            yield pa.input_stream(file, packing)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _refusing_damage(self.name), self._open() as file:
            yield file

    def _open(self) -> IO[bytes]:
        if not (self.archive and self.member):
            file: IO[bytes] = self.location.open()
            return file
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
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{name} is cut short or damaged ({error}). Copy it again.") from error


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
    if source.is_folder():
        found = _pick(source, source.files(), wanted, folders)
        return [
            NamedFile(f"{source}/{path}", source / path, (source / path).size()) for path in found
        ]
    if not source.is_file():
        raise InputError(f"{source}: no such folder or zip. Check the path.")
    if not source.name.lower().endswith(".zip"):
        raise InputError(f"{source} is a single file. {_ask_for(wanted)}")
    members = {str(each.member): each for each in NamedFile(str(source), source).members()}
    found = _pick(source, list(members), wanted, folders)
    return [
        members[path].unpacked_to(staging / name) for path, name in zip(found, wanted, strict=True)
    ]


def zipped_lines(file: NamedFile, usual_name: str) -> Iterator[str]:
    """The lines of a zip's one text file."""
    texts = [each for each in file.members() if each.suffix == ".txt"]
    texts = [each for each in texts if usual_name in str(each.member).lower()] or texts
    if len(texts) != 1:
        raise InputError(f"{file.name} holds {len(texts)} text files. Zip one {usual_name}.txt.")
    return texts[0].lines()


def _ask_for(wanted: Sequence[str]) -> str:
    return f"Give the folder or zip with {' and '.join(wanted)}."


def _pick(
    source: Location, paths: Sequence[str], wanted: Sequence[str], folders: Sequence[str]
) -> list[str]:
    picked = []
    for name in wanted:
        matches = [p for p in paths if PurePosixPath(p).name.lower() == name and not _is_litter(p)]
        matches = [path for path in matches if "/" not in path] or matches
        for folder in folders:
            matches = [p for p in matches if PurePosixPath(p).parent.name == folder] or matches
        if not matches:
            raise InputError(f"{source} has no {name}. {_ask_for(wanted)}")
        if len(matches) > 1:
            raise InputError(
                f"{source} has more than one {name} ({matches[0]}, {matches[1]}).\n"
                "Give the folder of one split, after unpacking if this is a zip."
            )
        picked.append(matches[0])
    return picked


def _is_binary(content: bytes) -> bool:
    """Whether a file that starts so is no text in any encoding. This only chooses a message."""
    start = content[:_BYTES_THAT_TELL]
    if _UTF_16_OR_32.match(start):
        return False
    has_many_codes = 100 * len(_CONTROL_CODE.findall(start)) > len(start)
    return start.startswith(b"%PDF") or (has_many_codes and (b"\0" in start or not start.isascii()))


def _refuse_binary(content: bytes, name: object) -> None:
    if _is_binary(content):
        raise InputError(f"{name} is not a text file. Check that it is the right file.")


def decode(content: bytes, name: str, lines_before: int = 0, other_remedy: str = "") -> str:
    wrong_at = 0
    if not _UTF_16_OR_32.match(content):  # With no mark at its start, it would pass for UTF-8.
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            wrong_at = error.start
    line = lines_before + content.count(b"\n", 0, wrong_at) + 1
    raise InputError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8{other_remedy}.")


def whole_lines(stream: IO[bytes], name: str) -> Iterator[tuple[bytes, list[bytes]]]:
    """Blocks that end at a line's end, each with its lines."""
    rest, seen = b"", 0
    while block := rest + (fresh := stream.read(CHUNK_BYTES)):
        if not seen:
            _refuse_binary(block, name)
        cut = (block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1) if fresh else len(block)
        block, rest = block[:cut], block[cut:]
        lines = block.splitlines()
        for number, line in enumerate([*lines, rest], seen + 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(
                    f"{name}, line {number}: longer than the limit of {MAX_LINE_BYTES // 2**20} MiB."
                    "\nCheck that this is the right file, with one row on each line."
                )
        seen += len(lines)
        if block:
            yield block, lines


def read_toml(path: Path) -> dict[str, Any]:
    """Its keys may be spelled as flags are."""
    try:
        _refuse_binary(content := path.read_bytes(), path)
        values = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}.\nWrite one key a line, as in name = "text".'
        ) from error
    return {name.lower().replace("-", "_"): value for name, value in values.items()}
