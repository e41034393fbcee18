"""Rows and cells of a delimited file, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from bigfair.core.errors import InputError
from bigfair.inputs.text import MAX_LINE_BYTES, SEPARATORS, is_blank

HEAD_LINES = 50

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def plain_name(cell: str) -> str:
    """A column's name with its spelling evened out: `User ID` and `user_id` are the same."""
    return re.sub(r"[\W_]", "", cell).casefold()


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


def delimited_rows(
    lines: Callable[[], Iterator[str]], name: str
) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    filled = (line.rstrip("\r\n") for line in lines() if not is_blank(line.encode()))
    separator = find_separator(list(itertools.islice(filled, HEAD_LINES)))
    plain = separator == "\t" and not _is_quoted(lines())
    reader = csv.reader(
        lines(),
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
            f"{name}, line {number}: a quote is out of place ({error}).\n"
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
