"""`etl mind`: MIND's folders or zips to a dataset, and its two files row by row."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.spark import scatter
from bigfair.etl.health import simulation_caveats
from bigfair.etl.impression_logs import LOG_ROWS, SplitLog, build_from_logs
from bigfair.etl.job import Job, etl_job
from bigfair.etl.options import MindOptions
from bigfair.etl.stats import DatasetResult
from bigfair.events.articles import MIND_NEWS, Articles, distinct_articles
from bigfair.events.log import MIND_BEHAVIORS
from bigfair.events.times import parse_time
from bigfair.inputs import delimited
from bigfair.inputs.delimited import HEAD_LINES, Chunk, find_layout, split_line
from bigfair.inputs.files import NamedFile, find_files
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import MAX_CANDIDATES, NULLS, PREAMBLE, TOO_MANY_CANDIDATES, split_ids
from bigfair.store import tables
from bigfair.store.dataset import STAGING
from bigfair.store.location import Location, Place


def _around_the_time(rows: Sequence[list[str]]) -> list[str] | None:
    """An early release has no impression ids, and pandas puts its index before them."""
    for cells in rows:
        for place, cell in enumerate(cells):
            if place and ":" in cell and parse_time(cell, month_first=True) is not None:
                unnamed = (f"#{n + 1}" for n in range(place - 2))
                return [*unnamed, *MIND_BEHAVIORS[max(2 - place, 0) :]]
    return None


_BEHAVIORS = Roles(
    required=MIND_BEHAVIORS[1:],
    optional=("impression_id",),
    aliases={
        "impression_id": ["id"],
        "user_id": ["user"],
        "time": ["timestamp"],
        "history": ["click_history"],
        "candidates": ["impressions"],
    },
    by_position=_around_the_time,
)
_NEWS = Roles(
    required=("news_id", "title"),
    optional=("category", "abstract"),
    aliases={"news_id": ["id", "nid"]},
    by_position=lambda rows: MIND_NEWS[:5],
)
_ARTICLES = pa.schema(dict.fromkeys([*_NEWS.required, *_NEWS.optional], pa.string()))


def build_mind(options: MindOptions) -> DatasetResult:
    with etl_job(options.out, options, options.sources.values()) as job:
        logs = {split: _open(job, split, source) for split, source in options.sources.items()}
        job.ledger.caveats += simulation_caveats(options.train)
        return build_from_logs(job, "mind", logs)


def _open(job: Job, split: str, source: Place) -> SplitLog:
    wanted, staging = ("behaviors.tsv", "news.tsv"), job.location / STAGING / split
    log, news_file = find_files(Location.of(source), wanted, staging)
    chunks, digest = delimited.cut_into_chunks(log.location, log.name)
    job.ledger.add_articles(news := read_news(news_file))
    reader = BehaviorsReader(split, log.name, chunks, news.table["news_id"].to_pylist())
    job.ledger.noted[PREAMBLE] += reader.headings
    read = partial(scatter, items=chunks, work=reader.read, schema=LOG_ROWS)
    return SplitLog(log.name, digest, reader.labelled, news, read)


class Malformed(Exception):
    """A row cannot be used. The message is the reason that it is counted under."""


class BehaviorsReader:
    """It learns from a file's first lines how the file is written."""

    def __init__(
        self, split: str, name: str, chunks: Sequence[Chunk], news_ids: Sequence[str]
    ) -> None:
        head = list(itertools.islice(chunks[0].rows(), HEAD_LINES)) if chunks else []
        if not (lines := [line.decode(errors="replace") for _, _, line in head]):
            raise InputError(f"{name} is empty. Check that the download is whole.")
        self._split, self._name, self._separator = split, name, delimited.find_separator(lines)
        rows = [split_line(line, self._separator) for line in lines]
        layout = find_layout(rows, _BEHAVIORS)
        if _BEHAVIORS.count_required_in(layout.names) < len(_BEHAVIORS.required):
            next(NamedFile(name, chunks[0].file).lines())  # which names a wrong encoding
            raise InputError(
                f"{name} does not look like MIND's behaviors.tsv. It starts: {lines[0][:80]!r}\n"
                "A row is an impression id, a user id, a time (11/15/2019 6:42:51 PM, or ISO), "
                "a history and candidates."
            )
        places = _BEHAVIORS.find(layout.names, name)
        self._width = len(layout.names)
        self._columns, self.headings = [places.get(r) for r in MIND_BEHAVIORS], layout.headings
        shown = [r[places["candidates"]] for r in rows[self.headings :] if len(r) >= self._width]
        self.labelled = 2 * sum(bool(re.search(r"-[01]\b", text)) for text in shown) >= len(shown)
        in_ids = "".join(news_ids)
        self._between_ids = "".join(sign for sign in ",;|{}()" if sign not in in_ids)

    def read(self, chunks: Iterator[Chunk]) -> Iterator[pa.Table]:
        """As `LOG_ROWS`, with no segments and no pages."""
        for chunk in chunks:
            if rows := [self._row(*each) for each in chunk.rows() if each[1] > self.headings]:
                columns = [*map(list, zip(*rows, strict=True)), *[[None] * len(rows)] * 2]
                yield pa.table(columns, LOG_ROWS)

    def _row(self, line: int, row: int, text: bytes) -> tuple[object, ...]:
        place = (self._split, self._name, line, row - self.headings)
        try:
            return (*place, *self._parse(text), 0, self.labelled, True, None, None)
        except Malformed as reason:
            return (*place, *[None] * 8, str(reason), text.decode(errors="backslashreplace"))

    def _parse(self, line: bytes) -> tuple[str | None, str | None, int, str, str]:
        try:
            cells = split_line(line.decode(), self._separator)
        except UnicodeDecodeError:
            raise Malformed("not UTF-8 text") from None
        if len(cells) < self._width or any(cells[self._width :]):
            raise Malformed(f"not {self._width} columns")
        impression, user, time, past, shown = ("" if i is None else cells[i] for i in self._columns)
        if not user or (not impression and self._columns[0] is not None):
            raise Malformed("no user id or impression id")
        past = self._spaced(past)
        shown = self._spaced(shown)
        self._check_candidates(shown)
        if (parsed := parse_time(time, month_first=True)) is None:
            raise Malformed(
                "a time that is neither month first, as in 11/15/2019 6:42:51 PM, nor ISO"
            )
        return impression or None, user, parsed, past, shown

    def _spaced(self, ids: str) -> str:
        """With one space between ids, also if pandas or a warehouse saved them as a list."""
        if ids in NULLS:
            return ""
        # A list shows itself within its first id, which spares the usual row a search.
        first = ids.partition(" ")[0]
        if not first.isalnum() and (first[0] == "[" or any(s in first for s in self._between_ids)):
            if "..." in (listed := split_ids(ids, self._between_ids)):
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


def read_news(file: NamedFile) -> Articles:
    rows = delimited.cells_by_line(file, delimited.separator_of(file))
    head = list(itertools.islice(rows, HEAD_LINES))
    layout = find_layout([cells for _, cells in head], _NEWS) if head else None
    if not layout or _NEWS.count_required_in(layout.names) < len(_NEWS.required):
        raise InputError(f"{file.name} holds no articles. Check that it is the news file.")
    places, sound, rejected = _NEWS.find(layout.names, file.name), [], []
    for line, cells in itertools.chain(head[layout.headings :], rows):
        article = {role: cells[place] for role, place in places.items() if place < len(cells)}
        # If a column is missing, the abstract would pass for the title.
        is_shifted = len(cells) < 8 and any(re.fullmatch(r"https?://\S+", c) for c in cells[:5])
        if not article.get("news_id") or "title" not in article or " " in article["news_id"]:
            reason = "an article without its id or title column"
        elif layout.by_position and is_shifted:
            reason = "a URL before the sixth column, so another is missing (add a header row)"
        else:
            sound.append(article | {"category": article.get("category") or None})
            continue
        content = "\t".join(cells)
        rejected.append({"file": file.name, "line": line, "reason": reason, "content": content})
    noted = Counter({PREAMBLE: layout.headings})
    table = distinct_articles(pa.Table.from_pylist(sound, _ARTICLES), noted)
    set_aside = pa.Table.from_pylist(rejected, tables.REJECTED)
    return Articles(file.name, table, set_aside, len(sound) + len(rejected), noted)
