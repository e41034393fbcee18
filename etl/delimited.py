"""Rows and cells of a delimited file, as programs and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from bigfair.core.errors import InputError
from bigfair.etl.text import MAX_LINE_BYTES, SEPARATORS, is_blank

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


def delimited_rows(text: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    lines = io.StringIO(text, newline="").readlines()
    head = [line.rstrip("\r\n") for line in lines[:HEAD_LINES] if not is_blank(line.encode())]
    separator = find_separator(head)
    plain = separator == "\t" and not _is_quoted(text)
    reader = csv.reader(
        lines,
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


def _is_quoted(text: str) -> bool:
    """Whether every quote in a tab-separated file is CSV quoting.

    In MIND, quotes are plain characters, and some titles never close theirs. The same file saved
    by a spreadsheet has its quotes wrapped and doubled.
    """
    return '"' not in _QUOTED_CELL.sub("", text)
