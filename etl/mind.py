"""`etl mind`: MIND's folders or zips to a dataset, and its two files row by row."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.spark import scatter
from bigfair.etl.health import simulation_caveats
from bigfair.etl.impression_logs import LOG_ROWS, SplitLog, build_from_logs
from bigfair.etl.job import etl_job
from bigfair.etl.options import MindOptions
from bigfair.etl.stats import DatasetResult
from bigfair.etl.writing.news import NewsFile
from bigfair.etl.writing.rejects import Ledger
from bigfair.events.mind import BEHAVIORS, NEWS
from bigfair.events.times import parse_time
from bigfair.inputs.delimited import (
    HEAD_LINES,
    Chunk,
    cells_by_line,
    cut_into_chunks,
    find_layout,
    find_separator,
    separator_of,
    split_line,
)
from bigfair.inputs.files import NamedFile, find_files
from bigfair.inputs.rows import MAX_CANDIDATES, NULLS, PREAMBLE, TOO_MANY_CANDIDATES, split_ids
from bigfair.store import tables
from bigfair.store.dataset import STAGING
from bigfair.store.location import Location

_LABEL = re.compile(r"-[01]\b")
_BAD_TIME = "a time that is neither month first, as in 11/15/2019 6:42:51 PM, nor ISO"
_ROLES = ("impression_id", "user_id", "time", "history", "candidates")
_ARTICLES = pa.schema(dict.fromkeys(["news_id", "title", "category", "abstract"], pa.string()))
_Work = tuple[str, str, "BehaviorsFormat", Chunk]


def build_mind(options: MindOptions) -> DatasetResult:
    sources = options.sources
    with etl_job(options.out, options, sources.values()) as job:
        logs: dict[str, SplitLog] = {}
        work: list[_Work] = []
        for split, source in sources.items():
            if source is None:
                continue
            wanted = ("behaviors.tsv", "news.tsv")
            behaviors, news = find_files(
                Location.of(source), wanted, job.location / STAGING / split
            )
            chunks, digest = cut_into_chunks(behaviors.location, behaviors.name)
            articles = read_news(news, job.ledger)
            layout = BehaviorsFormat.of(chunks, behaviors.name, articles.ids.to_pylist())
            job.ledger.noted[PREAMBLE] += layout.headings
            logs[split] = SplitLog(behaviors.name, digest, layout.labelled, articles)
            work += [(split, behaviors.name, layout, chunk) for chunk in chunks]
        job.ledger.caveats += simulation_caveats(options.train)

        def read(some: Iterator[_Work]) -> Iterator[pa.Table]:
            return itertools.starmap(read_behaviors, some)

        return build_from_logs(job, "mind", logs, lambda: scatter(job.spark, work, read, LOG_ROWS))


class Malformed(Exception):
    """A row cannot be used. The message is the reason that it is counted under."""


@dataclass(frozen=True)
class BehaviorsFormat:
    """How one behaviors file is written."""

    separator: str
    headings: int
    columns: Sequence[int | None]  # in the order of _ROLES
    width: int
    labelled: bool
    id_separators: str  # what may stand between two ids, besides spaces

    @classmethod
    def of(
        cls, chunks: Sequence[Chunk], name: str, news_ids: Sequence[str] = ()
    ) -> "BehaviorsFormat":
        head = list(itertools.islice(chunks[0].rows(), HEAD_LINES)) if chunks else []
        lines = [line.decode(errors="replace") for _, _, line in head]
        if not lines:
            raise InputError(f"{name} is empty. Check that the download is whole.")
        separator = find_separator(lines)
        rows = [split_line(line, separator) for line in lines]
        layout = find_layout(rows, BEHAVIORS)
        if BEHAVIORS.count_required_in(layout.names) < len(BEHAVIORS.required):
            next(NamedFile(name, chunks[0].file).lines())  # which names a wrong encoding
            raise InputError(
                f"{name} does not look like MIND's behaviors.tsv. It starts: {lines[0][:80]!r}\n"
                "A row is an impression id, a user id, a time (11/15/2019 6:42:51 PM, or ISO), "
                "a history and candidates."
            )
        places, width = BEHAVIORS.find(layout.names, name), len(layout.names)
        shown = [row[places["candidates"]] for row in rows[layout.headings :] if len(row) >= width]
        in_ids = "".join(news_ids)
        return cls(
            separator=separator,
            headings=layout.headings,
            columns=[places.get(role) for role in _ROLES],
            width=width,
            labelled=2 * sum(bool(_LABEL.search(text)) for text in shown) >= len(shown),
            id_separators="".join(sign for sign in ",;|{}()" if sign not in in_ids),
        )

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
        history, shown = self._spaced(history), self._spaced(shown)
        self._check_candidates(shown)
        if (parsed := parse_time(time, month_first=True)) is None:
            raise Malformed(_BAD_TIME)
        return impression or None, user, parsed, history, shown

    def _spaced(self, ids: str) -> str:
        """With one space between ids, also if pandas or a warehouse saved them as a list."""
        if ids in NULLS:
            return ""
        # A list shows itself within its first id, which spares the usual row a search.
        first = ids.partition(" ")[0]
        if not first.isalnum() and (first[0] == "[" or any(s in first for s in self.id_separators)):
            listed = split_ids(ids, self.id_separators)
            if "..." in listed:
                raise Malformed("a list of ids that was cut short with ...")
            return " ".join(listed)
        return " ".join(ids.split()) if "  " in ids else ids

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


def read_behaviors(split: str, name: str, layout: BehaviorsFormat, chunk: Chunk) -> pa.Table:
    """One chunk as `LOG_ROWS`, which has no segments and no pages."""
    rows: list[tuple[object, ...]] = []
    for line, row, text in chunk.rows():
        if row <= layout.headings:
            continue
        place = (split, name, line, row - layout.headings)
        try:
            rows.append((*place, *layout.parse(text), 0, layout.labelled, True, None, None))
        except Malformed as reason:
            content = text.decode(errors="backslashreplace")
            rows.append((*place, *[None] * 8, str(reason), content))
    columns = [*map(list, zip(*rows, strict=True)), *[[None] * len(rows)] * 2]
    return pa.table(columns, LOG_ROWS) if rows else LOG_ROWS.empty_table()


def _lacks_a_column(cells: Sequence[str]) -> bool:
    """The abstract would then pass for the title."""
    return len(cells) < 8 and any(re.fullmatch(r"https?://\S+", cell) for cell in cells[:5])


def read_news(file: NamedFile, ledger: Ledger) -> NewsFile:
    rows = cells_by_line(file, separator_of(file))
    head = list(itertools.islice(rows, HEAD_LINES))
    layout = find_layout([cells for _, cells in head], NEWS) if head else None
    if not layout or NEWS.count_required_in(layout.names) < len(NEWS.required):
        raise InputError(f"{file.name} holds no articles. Check that it is the news file.")
    ledger.noted[PREAMBLE] += layout.headings
    places = NEWS.find(layout.names, file.name)
    columns = [places.get(role) for role in _ARTICLES.names]
    articles: list[list[str | None]] = []
    rejected: list[dict[str, object]] = []
    for line, cells in itertools.chain(head[layout.headings :], rows):
        news_id, title, category, abstract = (
            cells[i] if i is not None and i < len(cells) else None for i in columns
        )
        if not news_id or title is None or " " in news_id:
            reason = "an article without its id or title column"
        elif layout.by_position and _lacks_a_column(cells):
            reason = "a URL before the sixth column, so another is missing (add a header row)"
        else:
            articles.append([news_id, title, category or None, abstract])
            continue
        content = "\t".join(cells)
        rejected.append({"file": file.name, "line": line, "reason": reason, "content": content})
    total = len(articles) + len(rejected)
    ledger.set_aside_rows(file.name, pa.Table.from_pylist(rejected, tables.REJECTED), total)
    table = pa.table(
        [[article[i] for article in articles] for i in range(len(_ARTICLES))], _ARTICLES
    )
    return NewsFile.of(file.name, table, ledger)
