"""Rows and cells of a delimited file, as programs and spreadsheets save them."""

import codecs
import csv
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.files import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    NamedFile,
    refuse_binary,
    too_long_a_line,
)
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import NULLS, ROWS_AT_ONCE, Rows, batched, column_at
from bigfair.store.location import Location

HEAD_LINES = 50

_SEPARATORS = "\t;,|"
# A spreadsheet saves an empty row as its separators alone.
_FILLER = f'{_SEPARATORS} "\r\n'.encode()
_NUMBER_OR_TIME = re.compile(r"[+-]?\d[\d\WTZ]*(UTC|GMT|[AP]M)?")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def _is_blank(line: bytes) -> bool:
    return not line.strip(_FILLER)


def split_line(line: str, separator: str) -> list[str]:
    """The trimmed cells of a row that stands on one line."""
    quoted = '"' in line
    cells = next(csv.reader([line], delimiter=separator)) if quoted else line.split(separator)
    return [cell.strip() for cell in cells]


def find_separator(lines: Sequence[str]) -> str:
    """The separator that cuts most of these lines into equally many cells."""
    if 2 * sum("\t" in line for line in lines) > len(lines):
        return "\t"

    def regularity(separator: str) -> tuple[int, int]:
        widths = Counter(len(split_line(line, separator)) for line in lines)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))

    return max(_SEPARATORS, key=regularity)


@dataclass(frozen=True)
class TextLayout:
    names: list[str]
    headings: int  # the rows of titles and header
    by_position: bool = False


def find_layout(head: Sequence[list[str]], roles: Roles) -> TextLayout:
    """From the cells of a file's first rows. `roles.find` says what such a layout still lacks."""

    def likeness_to_header(row: int) -> tuple[int, bool]:
        return roles.count_required_in(head[row]), not _is_title(head[row])

    top = max(range(len(head)), key=likeness_to_header)
    named = TextLayout(head[top], top + 1)
    rows = list(itertools.dropwhile(_is_title, head))
    has_places = any(name.partition(".")[0].isdecimal() for name in roles.asked_names)
    if has_places and rows and roles.count_required_in(named.names) < 2:  # One may be chance.
        titles = len(head) - len(rows)
        if _starts_with_header(rows, roles):
            return TextLayout(rows[0], titles + 1)
        [(width, _)] = Counter(map(len, rows)).most_common(1)
        return TextLayout([str(place + 1) for place in range(width)], titles)
    if roles.count_required_in(named.names) == len(roles.required) or not roles.by_position:
        return named
    if not rows or not (names := roles.by_position(rows)):
        return named

    ids_have_digits = 2 * sum(has_digit(cells[0]) for cells in rows) >= len(rows)

    def is_heading(cells: list[str]) -> bool:
        """A header with names that we do not know has no digits, unlike ids and times."""
        names_a_role = roles.count_required_in(cells) and not has_digit(cells[0])
        lacks_digits = ids_have_digits and not has_digit("".join(cells))
        return bool(_is_title(cells) or names_a_role or lacks_digits)

    headings = list(itertools.takewhile(is_heading, head))
    width = len(headings[-1]) if headings else 0
    unnamed = [f"#{place + 1}" for place in range(len(names), width)]
    return TextLayout(names + unnamed, len(headings), by_position=True)


def _starts_with_header(rows: Sequence[list[str]], roles: Roles) -> bool:
    """A header names a role, or numbers the columns as pandas does, or has a word above numbers."""
    filled = list(filter(None, rows[0]))
    counted = [str(number) for number in range(len(filled) + 1)]
    if any(map(_NUMBER_OR_TIME.fullmatch, rows[0])):
        return filled in (counted[1:], counted[:-1])
    return roles.count_required_in(rows[0]) > 0 or any(
        2 * sum(bool(_NUMBER_OR_TIME.fullmatch(cell)) for cell in column) >= len(column)
        for column in itertools.zip_longest(*rows, fillvalue="")
        if column[0] not in NULLS
    )


def _is_title(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) <= 1


def has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


def text_rows(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    separator = separator_of(file)
    rows = cells_by_line(file, separator)
    if not (head := list(itertools.islice(rows, HEAD_LINES))):
        return
    layout = find_layout([cells for _, cells in head], roles)
    names, headings = layout.names, layout.headings
    places = roles.places_to_read(names, file.name)
    rows = itertools.chain(head[headings:], rows)
    batches = batched(rows, lambda row: len("\t".join(row[1])), ROWS_AT_ONCE)
    # The first batch may be empty, so that the columns of a file with one row are checked too.
    while (batch := next(batches, [])) or headings:
        # Files that were joined end to end repeat their header.
        body = [row for row in batch if row[1] != names]
        headings += len(batch) - len(body)
        yield replace(
            _from_cells(file.name, names, places, body), headings=headings, separator=separator
        )
        headings = 0


def _from_cells(
    file: str, names: list[str], places: list[int], rows: list[tuple[int, list[str]]]
) -> Rows:
    width = len(names)
    while not names[width - 1] and width - 1 not in places:
        width -= 1
    blank, reason = [""] * width, f"not {width} columns"
    sound = [c if len(c) >= width and not any(c[width:]) else blank for _, c in rows]
    columns = {column_at(i): pa.array([c[i] for c in sound], pa.string()) for i in places}
    reasons = pa.array([reason if cells is blank else None for cells in sound], pa.string())
    lines = np.array([line for line, _ in rows], np.int64)
    return Rows(file, names, pa.table(columns), lines, reasons, lambda i: "\t".join(rows[i][1]))


def separator_of(file: NamedFile) -> str:
    filled = (line.rstrip("\r\n") for line in file.lines() if not _is_blank(line.encode()))
    return find_separator(list(itertools.islice(filled, HEAD_LINES)))


def cells_by_line(file: NamedFile, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    plain = separator == "\t" and not _is_quoted(file.lines())
    reader = csv.reader(
        file.lines(),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            if any(trimmed := list(map(str.strip, cells))):
                yield number, trimmed
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {number}: a quote is out of place ({error}).\n"
            'A cell that starts with a quote must end with one, and double those inside: "a ""b""".'
        ) from error


# A quoted cell that holds a tab and a line break is two stray quotes that swallowed a row's end.
_QUOTED_CELL = re.compile(
    r'(?<![^\t\r\n])"(?:(?:[^"\t]|"")*+|(?:[^"\r\n]|"")*+)"(?![^\t\r\n])',
)


def _is_quoted(lines: Iterable[str]) -> bool:
    """Whether every quote in a tab-separated file is CSV quoting.

    In MIND, quotes are plain characters, and some titles never close theirs. The same file saved
    by a spreadsheet has its quotes wrapped and doubled.
    """
    row, inside = "", False
    for line in lines:
        if inside or '"' in line:
            row, inside = row + line, inside != bool(line.count('"') % 2)
            if len(row) > MAX_LINE_BYTES or (not inside and '"' in _QUOTED_CELL.sub("", row)):
                return False
            row = row if inside else ""
    return not inside


@dataclass(frozen=True)
class Chunk:
    """Whole lines of a file, which an executor reads for itself."""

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
            if not _is_blank(line):
                row += 1
                yield number, row, line


def cut_into_chunks(file: Location, name: str) -> tuple[list[Chunk], str]:
    """The file's chunks and a digest of its content, from one pass that keeps no rows."""
    chunks, digest = [], hashlib.sha256()
    rest, start, lines_before, rows_before = b"", 0, 0, 0
    with file.open() as source:
        while block := rest + (fresh := source.read(CHUNK_BYTES)):
            if not start:
                refuse_binary(block, name)
            cut = (block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1) if fresh else len(block)
            block, rest = block[:cut], block[cut:]
            lines = block.removeprefix(codecs.BOM_UTF8).splitlines()
            for number, line in enumerate([*lines, rest], lines_before + 1):
                if len(line) > MAX_LINE_BYTES:
                    raise too_long_a_line(name, number)
            if block:
                chunks.append(Chunk(file, start, len(block), lines_before, rows_before))
            digest.update(block)
            start += len(block)
            lines_before += len(lines)
            rows_before += sum(not _is_blank(line) for line in lines)
    return chunks, digest.hexdigest()[:12]
