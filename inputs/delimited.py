"""Rows and cells of a delimited file, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.inputs.files import NamedFile
from bigfair.inputs.layout import find_layout
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import ROWS_AT_ONCE, Rows
from bigfair.inputs.text import MAX_LINE_BYTES, SEPARATORS, is_blank

HEAD_LINES = 50

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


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

    return max(SEPARATORS, key=regularity)


def text_rows(file: NamedFile, roles: Roles) -> Iterator[Rows]:
    separator = separator_of(file)
    rows = cells_by_line(file, separator)
    if not (head := list(itertools.islice(rows, HEAD_LINES))):
        return
    layout = find_layout([cells for _, cells in head], roles)
    names, headings = layout.names, layout.headings
    places = roles.find(names, file.name)
    rows = itertools.chain(head[headings:], rows)
    while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
        # Files that were joined end to end repeat their header.
        body = [row for row in batch if row[1] != names]
        headings += len(batch) - len(body)
        yield replace(
            _from_cells(file.name, names, places, body), headings=headings, separator=separator
        )
        headings = 0


def _from_cells(
    file: str, names: list[str], places: dict[str, int], rows: list[tuple[int, list[str]]]
) -> Rows:
    width = len(names)
    while not names[width - 1]:
        width -= 1
    blank, reason = [""] * width, f"not {width} columns"
    sound = [c if len(c) >= width and not any(c[width:]) else blank for _, c in rows]
    columns = {role: pa.array([c[i] for c in sound], pa.string()) for role, i in places.items()}
    reasons = pa.array([reason if cells is blank else None for cells in sound], pa.string())
    lines = np.array([line for line, _ in rows], np.int64)
    return Rows(file, names, pa.table(columns), lines, reasons, lambda i: "\t".join(rows[i][1]))


def separator_of(file: NamedFile) -> str:
    filled = (line.rstrip("\r\n") for line in file.lines() if not is_blank(line.encode()))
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
            if any(trimmed := [cell.strip() for cell in cells]):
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
