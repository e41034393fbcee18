"""Text files: cutting one into chunks that executors read for themselves, within stated limits."""

import codecs
import hashlib
import io
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from bigfair.core.errors import InputError
from bigfair.store.location import Location

MAX_LINE_BYTES = 2**20
CHUNK_BYTES = 16 * 2**20
SEPARATORS = "\t;,|"

# A spreadsheet saves an empty row as its separators alone.
_FILLER = f'{SEPARATORS} "\r\n'.encode()
_CONTROL_CODE = re.compile(rb"[\x00\x04-\x08\x0e-\x19]")  # Hive separates cells with 1 to 3.
_UTF_16_OR_32 = re.compile(rb"\xff\xfe|(\0\0)?\xfe\xff|\0?([\t-~]\0){6}")
_BYTES_THAT_TELL = 1_024


def is_blank(line: bytes) -> bool:
    return not line.strip(_FILLER)


def is_binary(content: bytes) -> bool:
    """Whether a file that starts so is no text in any encoding. This only chooses a message."""
    start = content[:_BYTES_THAT_TELL]
    if _UTF_16_OR_32.match(start):
        return False
    has_many_codes = 100 * len(_CONTROL_CODE.findall(start)) > len(start)
    return start.startswith(b"%PDF") or (has_many_codes and (b"\0" in start or not start.isascii()))


def _refuse_binary(content: bytes, name: object) -> None:
    if is_binary(content):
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


def text_lines(stream: IO[bytes], name: str, other_remedy: str = "") -> Iterator[str]:
    seen = 0
    for block, lines in whole_lines(stream, name):
        yield from io.StringIO(decode(block, name, seen, other_remedy), newline="")
        seen += len(lines)


@dataclass(frozen=True)
class Chunk:
    file: Location
    start: int
    size: int
    lines_before: int
    rows_before: int

    def rows(self) -> Iterator[tuple[int, int, bytes]]:
        """Each line that is not blank: its line number, its number among such rows, its text."""
        with self.file.open() as source:
            content = source.read_at(self.size, self.start).removeprefix(codecs.BOM_UTF8)
        row = self.rows_before
        for number, line in enumerate(content.splitlines(), self.lines_before + 1):
            if not is_blank(line):
                row += 1
                yield number, row, line


def cut_into_chunks(file: Location, name: str) -> tuple[list[Chunk], str]:
    """The file's chunks and a digest of its content, from one pass that keeps no rows."""
    chunks, digest = [], hashlib.sha256()
    start = lines_before = rows_before = 0
    with file.open() as stream:
        for block, lines in whole_lines(stream, name):
            chunks.append(Chunk(file, start, len(block), lines_before, rows_before))
            digest.update(block)
            if not start:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            start += len(block)
            lines_before += len(lines)
            rows_before += sum(not is_blank(line) for line in lines)
    return chunks, digest.hexdigest()[:12]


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
