"""What one version of a dataset consists of."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Annotated, Any

from pydantic import AfterValidator

from bigfair.core.position import PositionEffect
from bigfair.store.documents import Document, IfAny, Record
from bigfair.store.migrations import sources_without_secrets
from bigfair.store.tables import DataFile

EPOCH = date(1970, 1, 1)
DAY = r"\d{4}-\d\d-\d\d"  # as a folder is named
SPLITS = ("train", "valid", "test")
NO_SPLIT = "none"  # of a day that has failed a health check
MOST_IMPRESSIONS_IN_A_PART = 100_000
WORDS = "words"  # the name of the token table that the small models read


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
        beside = (self.signals, self.sample_signals, self.segments, self.pages, self.waits)
        placed = (self.positions, self.position_counts)
        return [file for file in (self.impressions, self.samples, *beside, *placed) if file]

    def may_share_readers(self, other: "Part") -> bool:
        """On one day. A reader's rows lie together, unless their splits differ or a part was full."""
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
    # For each identity that forgetting gave some splits, the one that their runs know them by.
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
