"""Text files: cutting one into chunks that executors read for themselves, within stated limits."""

import codecs
import hashlib
import io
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


def is_blank(line: bytes) -> bool:
    return not line.strip(_FILLER)


def decode(content: bytes, name: str, lines_before: int = 0) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = lines_before + content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def refuse_long_line(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: longer than the limit of {MAX_LINE_BYTES // 2**20} MiB.\n"
        "Check that this is the right file, with one row on each line."
    )


def whole_lines(stream: IO[bytes], name: str) -> Iterator[tuple[bytes, list[bytes]]]:
    """Blocks that end at a line's end, each with its lines."""
    rest, seen = b"", 0
    while block := rest + (fresh := stream.read(CHUNK_BYTES)):
        cut = (block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1) if fresh else len(block)
        block, rest = block[:cut], block[cut:]
        lines = block.splitlines()
        for number, line in enumerate([*lines, rest], seen + 1):
            if len(line) > MAX_LINE_BYTES:
                raise refuse_long_line(name, number)
        seen += len(lines)
        if block:
            yield block, lines


def text_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    seen = 0
    for block, lines in whole_lines(stream, name):
        yield from io.StringIO(decode(block, name, seen), newline="")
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
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f'{path} is not TOML in UTF-8: {error}.\nWrite one key a line, as in name = "text".'
        ) from error
    return {name.lower().replace("-", "_"): value for name, value in values.items()}
