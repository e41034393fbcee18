"""What one version of a dataset consists of, and how its thin days share files.

A thin day's table keeps its name, its rows and its row groups, and only lies in a *pack*: a Parquet
file with the tables of one kind for many days. So a dataset's files follow its events, not its days.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Annotated, Any, TypeVar

import pyarrow as pa
from pydantic import AfterValidator

from bigfair.core.metrics import PositionEffect
from bigfair.store import tables
from bigfair.store.documents import Document, IfAny, Record
from bigfair.store.location import Location
from bigfair.store.migrations import sources_without_secrets
from bigfair.store.tables import DataFile

EPOCH = date(1970, 1, 1)
DAY = r"\d{4}-\d\d-\d\d"  # as a folder is named
SPLITS = ("train", "valid", "test")
NO_SPLIT = "none"  # of a day that has failed a health check
MOST_IMPRESSIONS_IN_A_PART = 100_000
WORDS = "words"  # the name of the token table that the small models read

THIN_DAY = 1_024  # A day with fewer impressions is thin.
DAYS_IN_A_PACK = 64

Item = TypeVar("Item")
Holder = TypeVar("Holder", bound=Record)
Moves = Mapping[DataFile, DataFile]


def day_text(number: int) -> str:
    return str(EPOCH + timedelta(number))


class HealthCounts(Record):
    """An id is untitled if it had no article when its part was written."""

    candidates: int
    untitled_candidates: int
    history_ids: int
    untitled_history_ids: int
    clicks_in_history: int
    controls: int  # each impression's first non-click
    controls_in_history: int
    lone_rereads: int = 0  # the clicks in their history that have no non-click beside them


class Part(Record):
    """Some impressions of one UTC day, with a user's rows together, and their training samples."""

    day: date
    split: str
    impressions: DataFile
    samples: DataFile | None = None
    labelled: int
    clicks: int
    cold_impressions: int
    anonymous_impressions: int
    history_clicks: int
    # Each of these has a row for each of those in `impressions`, or in `samples`.
    signals: DataFile | None = None
    sample_signals: DataFile | None = None
    segments: DataFile | None = None
    pages: DataFile | None = None  # the id of the article being read, or null on any other page
    positions: IfAny[DataFile | None] = None  # each candidate's, and whether its list was shuffled
    waits: DataFile | None = None  # if some views or clicks came after their impression began
    longest_wait_seconds: int = 0
    position_counts: IfAny[DataFile | None] = None  # views and clicks, by position
    signals_digest: str | None = None  # of all but those that are counted within segments
    shown: bool = True  # A benchmark may ask for rankings that nobody saw.
    health: HealthCounts | None = None
    forgotten_impressions: int = 0  # which none of the above count any longer

    @property
    def day_number(self) -> int:
        return (self.day - EPOCH).days

    @property
    def rereads(self) -> int:
        return self.health.lone_rereads if self.health else 0

    def files(self) -> list[DataFile]:
        return [value for _, value in self if isinstance(value, DataFile)]

    def may_share_readers(self, other: "Part") -> bool:
        """Within a day, a reader has one part, unless the splits differ or that part was full."""
        is_same = self.impressions == other.impressions
        are_apart = (self.split, self.shown) != (other.split, other.shown)
        written = (part.impressions.rows + part.forgotten_impressions for part in (self, other))
        was_cut = MOST_IMPRESSIONS_IN_A_PART in written
        return self.day == other.day and (is_same or are_apart or was_cut)


def by_day(parts: Iterable[Part]) -> dict[int, list[Part]]:
    """In the order of the days."""
    days = defaultdict(list)
    for part in parts:
        days[part.day_number].append(part)
    return dict(sorted(days.items()))


class PopularityDay(Record):
    stamp: str  # of all that the day's signals were made from
    totals: DataFile


class Popularity(Record):
    delay_seconds: int
    days: dict[int, PopularityDay]
    has_details: bool = False
    # Formats 1 and 2 lack these two.
    reports: dict[int, DataFile] = {}  # by the minute, also for what is reported after the last day
    signals: list[str] = []  # the names of all that some part has
    view_weights: IfAny[PositionEffect | None] = None  # that all days were counted with

    def files(self) -> list[DataFile]:
        return [*(day.totals for day in self.days.values()), *self.reports.values()]


class TokenFile(Record):
    """The token ids of one news file, and how well the tokenizer suited its titles."""

    news_path: str
    file: DataFile
    words: int
    tokens: int
    unknown_tokens: int
    truncated_titles: int
    abstracts: int = 0


class TokenTable(Record):
    name: str
    fingerprint: str
    tokenizer_path: str
    files: list[TokenFile]


class Account(Record):
    """The rows of a file or a day that did not enter the dataset as they were."""

    rejected: dict[str, int] = {}
    rejected_files: list[DataFile] = []
    noted: dict[str, int] = {}

    def __add__(self, other: "Account") -> "Account":
        return Account(
            rejected=Counter(self.rejected) + Counter(other.rejected),
            rejected_files=self.rejected_files + other.rejected_files,
            noted=Counter(self.noted) + Counter(other.noted),
        )


class EventSource(Record):
    """An input file that has been read. While its stamp stays the same, it is not read again."""

    stamp: str
    rows_by_day: dict[int, int] = {}
    rows_by_position: IfAny[dict[int, int]] = {}  # at 0, at 1, and at 2 or later
    account: Account = Account()


class Ingestion(Record):
    """Where `etl events` left off. Days are counted from 1970, in UTC."""

    end: int  # the day after the last one taken in
    due: int | None = None  # the day after the last that should be whole; None in format 1
    settled: int  # the first day that a late event can still change
    # By table and URI, in the order first seen.
    sources: Annotated[dict[str, EventSource], AfterValidator(sources_without_secrets)]
    days: dict[int, Account]
    late_rows: int
    histories: list[DataFile]  # each user's, as `settled` began
    open_events: list[DataFile]  # all that can still bear on days from `settled` on
    current_news: dict[int, DataFile]  # for logs of clicks only: what was clicked on each day
    merges: IfAny[list[DataFile]] = []  # all that a service's log has had

    @property
    def is_of_format_1(self) -> bool:
        """Until its next update. Other commands raise only the manifest's version."""
        return self.due is None

    def files(self) -> list[DataFile]:
        return [*self.histories, *self.open_events, *self.current_news.values(), *self.merges]


class SourceLog(Record):
    name: str
    rows: int


class Manifest(Document):
    NEWEST_FORMAT = 4

    format_version: int = NEWEST_FORMAT
    version: int
    settings: dict[str, Any]
    cold_threshold: int
    articles: int
    news: list[DataFile]
    token_tables: list[TokenTable]
    parts: list[Part]
    users: dict[str, int]  # distinct ones in each split, and in "all"
    rejected: dict[str, int]  # rows, by reason
    rejected_files: list[DataFile]
    noted: dict[str, int]  # oddities that are counted but are no fault, such as duplicates
    caveats: list[str] = []  # what a reader of any result on this data must be told
    logs: dict[str, SourceLog] = {}  # for each split that is the whole of one log
    segments: list[str] = []  # the columns that were kept; a day from before one was added lacks it
    ingestion: Ingestion | None = None
    popularity: Popularity | None = None
    position_effect: IfAny[PositionEffect | None] = None  # as given, or else as estimated
    # Forgetting changes the digest of some splits. This maps it to the one that their runs know.
    former_identities: dict[str, str] = {}

    @property
    def is_sampled(self) -> bool:
        """Whether the log held clicks only, so that the non-clicks were drawn."""
        return bool(self.settings.get("clicks_only"))

    def paths(self) -> set[str]:
        """Every file that this version needs."""
        files = [*self.news, *self.rejected_files]
        files += self.ingestion.files() if self.ingestion else []
        files += [entry.file for table in self.token_tables for entry in table.files]
        files += [file for part in self.parts for file in part.files()]
        files += self.popularity.files() if self.popularity else []
        tokenizers = {table.tokenizer_path for table in self.token_tables}
        return {file.stored_path for file in files} | tokenizers


def busy_days(parts: Iterable[Part]) -> set[int]:
    sizes = {day: sum(part.impressions.rows for part in own) for day, own in by_day(parts).items()}
    return {day for day, size in sizes.items() if size >= THIN_DAY}


def in_batches(items: Sequence[Item], is_busy: Callable[[Item], bool]) -> list[list[Item]]:
    """The thin ones as many at a time as a pack takes, and each busy one alone."""
    thin = [item for item in items if not is_busy(item)]
    starts = range(0, len(thin), DAYS_IN_A_PACK)
    return [
        *(thin[start : start + DAYS_IN_A_PACK] for start in starts),
        *([item] for item in items if is_busy(item)),
    ]


class Batch:
    """Holds the tables of some days, and then writes them: as packs, if the days are enough."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._tables: dict[DataFile, pa.Table] = {}
        self._contents: dict[str, pa.Buffer] = {}

    def add(
        self,
        folder: str,
        table: pa.Table,
        group_rows: int = tables.ROWS_PER_ROW_GROUP,
        uneven_groups: tuple[int, ...] = (),
    ) -> DataFile:
        file, content = tables.encoded(folder, table, group_rows, uneven_groups)
        self._tables[file], self._contents[file.path] = table, content
        return file

    def write(self, days: Sequence[Holder]) -> list[Holder]:
        """Takes the records that name the tables, and returns them with where those now lie."""
        if len(days) >= DAYS_IN_A_PACK:
            moves = write_packs(self._root, self._tables)
            return [_moved(day, moves) for day in days]
        for path, content in self._contents.items():
            (self._root / path).write(content)
        return list(days)


def write_packs(root: Location, named: Mapping[DataFile, pa.Table]) -> Moves:
    """One pack for the tables that have the same columns and, but for their day, the same folder."""
    alike = defaultdict(list)
    for file, table in named.items():
        alike[re.sub(f"/{DAY}$", "", file.folder), table.schema].append(file)
    moves = {}
    for (folder, _), files in alike.items():
        whole, start = pa.concat_tables(named[file] for file in files), 0
        pack = tables.write_table(root, folder, whole, files[0].group_rows)
        for file in files:
            moves[file] = file.model_copy(update={"pack": pack, "start": start if file.rows else 0})
            start += file.rows
    return moves


def pack_stored(root: Location, files: Sequence[DataFile]) -> Moves:
    return write_packs(root, {file: tables.read_table(root, file) for file in files})


def repacked(manifest: Manifest, pack: Callable[[tuple[DataFile, ...]], Moves]) -> Manifest:
    """Pack the thin days that updates have added, once there are enough for a pack.

    A pack of which some table was replaced is written anew. So a version needs every row of its
    packs, and the rows that it has dropped, such as an erased reader's, go with the old files.
    """
    popularity = manifest.popularity
    files = [(part.day_number, file) for part in manifest.parts for file in part.files()]
    if popularity:
        files += [(day, entry.totals) for day, entry in popularity.days.items()]
        files += popularity.reports.items()
    needed_rows = Counter[str]()
    for file in {file for _, file in files}:
        needed_rows[file.stored_path] += file.rows
    due, busy = defaultdict(list), busy_days(manifest.parts)
    for day, file in files:
        if needed_rows[file.pack.path] < file.pack.rows if file.pack else day not in busy:
            due[day].append(file)
    moves: dict[DataFile, DataFile] = {}
    for days in in_batches(sorted(due), lambda _: False):
        is_full = len(days) == DAYS_IN_A_PACK
        moves |= pack(tuple(file for day in days for file in due[day] if is_full or file.pack))
    if not moves:
        return manifest
    if popularity:
        changes = {
            "days": {day: _moved(entry, moves) for day, entry in popularity.days.items()},
            "reports": {day: moves.get(file, file) for day, file in popularity.reports.items()},
        }
        popularity = popularity.model_copy(update=changes)
    parts = [_moved(part, moves) for part in manifest.parts]
    return manifest.model_copy(update={"parts": parts, "popularity": popularity})


def _moved(record: Holder, moves: Moves) -> Holder:
    files = {name: value for name, value in record if isinstance(value, DataFile)}
    return record.model_copy(update={name: moves.get(file, file) for name, file in files.items()})


def joined(days: Iterable[Sequence[DataFile]]) -> list[Sequence[DataFile]]:
    """Join the tables of consecutive days, wherever all of them lie end to end in their packs."""
    runs: list[Sequence[DataFile]] = []
    for files in days:
        if runs and len(files) == len(runs[-1]) and all(map(_follows, files, runs[-1])):
            runs[-1] = [
                first.model_copy(update={"rows": first.rows + file.rows, "uneven_groups": ()})
                for first, file in zip(runs[-1], files, strict=True)
            ]
        else:
            runs.append(files)
    return runs


def _follows(file: DataFile, before: DataFile) -> bool:
    return bool(file.pack) and (file.pack, file.start) == (before.pack, before.start + before.rows)
