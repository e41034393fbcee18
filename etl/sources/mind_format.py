"""MIND's two files, behaviors.tsv and news.tsv, row by row."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.etl.sources.impression_logs import log_rows
from bigfair.etl.writing.catalogue import ARTICLES, NewsFile
from bigfair.etl.writing.rejects import MAX_CANDIDATES, PREAMBLE, TOO_MANY_CANDIDATES, Ledger
from bigfair.inputs.delimited import (
    HEAD_LINES,
    delimited_rows,
    find_separator,
    plain_name,
    split_line,
)
from bigfair.inputs.files import NamedFile
from bigfair.inputs.text import Chunk, decode
from bigfair.store import tables

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIND_TIME = re.compile(
    r"(\d\d?)/(\d\d?)/(\d{4}|\d\d),? +(\d\d?):(\d\d)(?::(\d\d))?\s*(?:([ap])m)?", re.I | re.A
)
_LABEL = re.compile(r"-[01]\b")
_BAD_TIME = "a time that is neither month first, as in 11/15/2019 6:42:51 PM, nor ISO"

# Names that people give the columns when they add a header, in MIND's order.
_BEHAVIOR_NAMES = (
    {"impressionid", "id"},
    {"userid", "user"},
    {"time", "timestamp"},
    {"history", "clickhistory"},
    {"impressions", "candidates"},
)
_NEWS_NAMES = ({"newsid", "id", "nid"}, {"title"}, {"category"})
_NEWS_COLUMNS = (0, 3, 1)


class Malformed(Exception):
    """A row cannot be used. The message is the reason that it is counted under."""


def parse_time(text: str) -> int:
    """UTC microseconds. MIND names no time zone, so a time without one is taken as UTC."""
    try:
        if match := _MIND_TIME.fullmatch(text):
            month, day, year, hour, minute, second = (int(n or 0) for n in match.groups()[:6])
            if half := match[7]:
                if hour > 12:
                    raise Malformed(_BAD_TIME)
                hour = hour % 12 + 12 * (half in "pP")
            time = datetime(year if year > 99 else 2000 + year, month, day, hour, minute, second)
        else:
            time = datetime.fromisoformat(text.upper().replace("/", "-") if ":" in text else "")
    except ValueError:
        raise Malformed(_BAD_TIME) from None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _is_time(text: str) -> bool:
    try:
        parse_time(text)
    except Malformed:
        return False
    return True


def _named_columns(cells: Sequence[str], names: Sequence[set[str]]) -> list[int | None]:
    plain = [plain_name(cell) for cell in cells]
    return [next((i for i, name in enumerate(plain) if name in each), None) for each in names]


def _is_heading(cells: Sequence[str]) -> bool:
    """A title stands alone in its row, and a header's names hold no digits, unlike ids and times."""
    filled = [cell for cell in cells if cell]
    return len(filled) == 1 or not any(character.isdigit() for character in "".join(filled))


@dataclass(frozen=True)
class Layout:
    """How one behaviors file is arranged."""

    separator: str
    headings: int
    columns: Sequence[int | None]  # impression id, user id, time, history, candidates
    width: int
    labelled: bool

    @classmethod
    def of(cls, chunks: Sequence[Chunk], name: str) -> "Layout":
        head = itertools.islice(chunks[0].rows(), HEAD_LINES) if chunks else ()
        lines = [line.decode(errors="replace") for _, _, line in head]
        if not lines:
            raise InputError(f"{name} is empty. Check that the download is whole.")
        separator = find_separator(lines)
        rows = [split_line(line, separator) for line in lines]
        time = next((i for cells in rows for i, cell in enumerate(cells) if _is_time(cell)), None)
        if time is None:
            decode(next(chunks[0].rows())[2], name)
        headings = list(itertools.takewhile(_is_heading, rows))
        header = headings[-1] if headings else []
        columns = _named_columns(header, _BEHAVIOR_NAMES)
        if None in columns[1:]:
            if not time:
                raise InputError(
                    f"{name} does not look like MIND's behaviors.tsv. It starts: {lines[0][:80]!r}\n"
                    "A row is an impression id, a user id, a time (11/15/2019 6:42:51 PM, or ISO), "
                    "a history and candidates."
                )
            # An early release has no impression ids.
            columns = [time - 2 if time > 1 else None, time - 1, time, time + 1, time + 2]
        width = max(len(header), *(column + 1 for column in columns if column is not None))
        shown = [cells[columns[4] or 0] for cells in rows[len(headings) :] if len(cells) >= width]
        labelled = 2 * sum(bool(_LABEL.search(text)) for text in shown) >= len(shown)
        return cls(separator, len(headings), columns, width, labelled)

    def parse(self, line: bytes) -> tuple[str | None, str | None, int, str, str]:
        try:
            cells = split_line(line.decode(), self.separator)
        except UnicodeDecodeError:
            raise Malformed("not UTF-8 text") from None
        if len(cells) < self.width or any(cells[self.width :]):
            raise Malformed(f"not {self.width} columns")
        impression, user, time, history, shown = (
            "" if i is None else cells[i] for i in self.columns
        )
        if not user or (not impression and self.columns[0] is not None):
            raise Malformed("no user id or impression id")
        if "  " in history or "  " in shown:
            history, shown = " ".join(history.split()), " ".join(shown.split())
        self._check_candidates(shown)
        return impression or None, user, parse_time(time), history, shown

    def _check_candidates(self, shown: str) -> None:
        if not shown:
            raise Malformed("no candidates")
        spaced = f" {shown} "
        candidates = spaced.count(" ") - 1
        labels = spaced.count("-0 ") + spaced.count("-1 ")
        if candidates > MAX_CANDIDATES:
            raise Malformed(TOO_MANY_CANDIDATES)
        if self.labelled and (labels != candidates or " -" in spaced):
            raise Malformed("a candidate that is not ID-0 or ID-1")
        if not self.labelled and labels == candidates:
            raise Malformed("labels in a file that starts without any")


def read_behaviors(split: str, name: str, layout: Layout, chunk: Chunk) -> pa.Table:
    """One chunk as `LOG_ROWS`."""
    rows: list[tuple[object, ...]] = []
    for line, row, text in chunk.rows():
        if row <= layout.headings:
            continue
        place = (split, name, line, row - layout.headings)
        try:
            rows.append((*place, *layout.parse(text), 0, layout.labelled, None, None))
        except Malformed as reason:
            content = text.decode(errors="backslashreplace")
            rows.append((*place, *[None] * 7, str(reason), content))
    return log_rows(rows)


def _lacks_a_column(cells: Sequence[str]) -> bool:
    """The abstract would then pass for the title."""
    return len(cells) < 8 and any(re.fullmatch(r"https?://\S+", cell) for cell in cells[:5])


def read_news(file: NamedFile, ledger: Ledger) -> NewsFile:
    columns: Sequence[int | None] = _NEWS_COLUMNS
    articles: list[list[str | None]] = []
    rejected: list[dict[str, object]] = []
    for line, cells in delimited_rows(file.lines, file.name):
        if not articles and not rejected:
            named = _named_columns(cells, _NEWS_NAMES)
            is_header = named[1] is not None and not re.search(r"\d", cells[0])
            if is_header or sum(map(bool, cells)) == 1:
                columns = columns if None in named[:2] else named
                ledger.noted[PREAMBLE] += 1
                continue
        news_id, title, category = (
            cells[i] if i is not None and i < len(cells) else None for i in columns
        )
        if not news_id or title is None or " " in news_id:
            reason = "an article without its id or title column"
        elif columns is _NEWS_COLUMNS and _lacks_a_column(cells):
            reason = "a URL before the sixth column, so another is missing (add a header row)"
        else:
            articles.append([news_id, title, category or None])
            continue
        content = "\t".join(cells)
        rejected.append({"file": file.name, "line": line, "reason": reason, "content": content})
    total = len(articles) + len(rejected)
    ledger.set_aside_rows(file.name, pa.Table.from_pylist(rejected, tables.REJECTED), total)
    table = pa.table([[article[i] for article in articles] for i in range(3)], ARTICLES)
    return NewsFile.of(file.name, table, ledger)
