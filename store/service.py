"""What a service stores: its log, and the file of its state.

`serve --log` writes immutable Parquet files of events, articles and merged readers.
"""

import os
import re
import sqlite3
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair.core.errors import InputError
from bigfair.core.hashing import reader_key
from bigfair.store.documents import Document
from bigfair.store.forgotten import (
    ERASURES_NAME,
    FORGOTTEN_PATH,
    ErasureList,
    Forgotten,
    without_forgotten,
)
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.ownership import FolderKind
from bigfair.store.production import Production
from bigfair.store.tables import TAGS_AND_DATA, TIME, conformed, read_parquet

LOG_FILE = "log.json"
CLICK_ALONE = "click_alone"  # a click that belongs to an earlier row's view
EDITED = "edited_in_service"  # Of an article's rows the latest holds. It is null in a model's own.
DATE_CLEARED = "date_cleared"  # A null `published` alone may mean that the service was told none.

# After these comes a column for each segment of a context.
EVENTS = pa.schema(
    {
        "time": TIME,
        "user_id": pa.string(),
        "impression_id": pa.string(),
        "news_id": pa.string(),
        "clicked": pa.bool_(),
        CLICK_ALONE: pa.bool_(),
        "page": pa.string(),
        "position": pa.int32(),
        "model": pa.string(),
        "arm": pa.string(),
        "arm_share": pa.float64(),  # of readers, as planned for this row's arm
        "experiment": pa.string(),
        "history_length": pa.int64(),
        "shuffled": pa.bool_(),  # whether chance gave the story its position
    }
)
NEWS = pa.schema(
    {name: pa.string() for name in ("news_id", "title", "abstract", "category")}
    | {"published": TIME, "withheld": pa.string(), EDITED: TIME}
    | TAGS_AND_DATA
    | {DATE_CLEARED: pa.bool_()}
)
_FIRST_NEWS_COLUMNS = 5  # which are all that release 0.3.0 wrote
# Up to that time, the events of `user_id` are those of the account that it was merged into.
MERGES = pa.schema({"time": TIME, "user_id": pa.string(), "merged_into": pa.string()})
ERASED = "erased:"

_NAME = r"\d+-[0-9a-f]+\.parquet"
_DAY = r"day=\d{4}-\d\d-\d\d"

APPLICATION_ID = int.from_bytes(b"bigf")

_STATE_ENDING = ".state.db"


class _LogRecord(Document):
    kind: str


SERVICE_LOG = FolderKind(
    name="service's log",
    paths=(
        r"log\.json",
        FORGOTTEN_PATH,
        f"(events|merges)/{_DAY}/{_NAME}",
        f"news/{_NAME}",
        f"erased/{ERASURES_NAME}",
    ),
    is_one=lambda folder: _LogRecord.read_if_whole(folder / LOG_FILE) is not None,
)


def is_of_a_service(name: str, schema: pa.Schema) -> bool:
    """Whether a Parquet file is one of a log's, wherever it has been copied to."""
    if schema.names[: len(EVENTS)] == EVENTS.names:
        return bool(schema.types[: len(EVENTS)] == EVENTS.types)
    is_news = list(schema) == list(NEWS)[: max(len(schema), _FIRST_NEWS_COLUMNS)]
    return bool(is_news and re.fullmatch(_NAME, name))


def erased_id(user_id: str) -> str:
    """What a merge calls a reader who was erased before it was logged. `forget` follows it."""
    return ERASED + reader_key(user_id)


class ServiceLog:
    """Any number of workers may write it at once."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.erasures = folder, ErasureList(folder / "erased")
        self._news_files: set[str] = set()
        self._edit_times: dict[str, int] = {}
        if not SERVICE_LOG.is_one(folder):
            # No lock, since replicas begin it at the same moment.
            names = folder.names() if folder.is_folder() else []
            others = [name for name in names if not name.startswith((".", f"{LOG_FILE}."))]
            if folder.is_file() or (others and not SERVICE_LOG.is_one(folder)):
                raise InputError(
                    f"{folder} is no service's log, and is not empty. Give --log a new folder."
                )
            _LogRecord(kind=SERVICE_LOG.name).write(folder / LOG_FILE)

    def add_events(self, name: str, day: date, events: pa.Table, kind: str = "events") -> None:
        """A name stands for its rows, so a second writer of it adds nothing.

        `forget` cannot see an upload that is under way. So its list is read again afterwards, by
        this writer or, if that is killed, by the one that takes over.
        """
        file = self.folder / kind / f"day={day}" / f"{name}.parquet"
        while True:
            if (events := without_forgotten(events, [Forgotten.read(self.folder)])).num_rows:
                _write(events, file)
            if not (forgotten := Forgotten.read(self.folder)) or not file.has_content():
                return
            if not forgotten.among(read_parquet(file, ["user_id"])[0]).any():
                return
            file.remove()

    def add_merges(self, name: str, merges: pa.Table) -> None:
        accounts = merges["merged_into"].to_pylist()
        for row in Forgotten.read(self.folder).among(merges["merged_into"]).nonzero()[0]:
            accounts[row] = erased_id(accounts[row])
        day = merges["time"][0].as_py().date()
        self.add_events(name, day, merges.set_column(2, "merged_into", [accounts]), "merges")

    def merges(self) -> pa.Table:
        return self._read(self._paths("merges"), MERGES)

    def readers(self) -> list[str]:
        user_ids = self._read(self._paths("events"), pa.schema([EVENTS.field("user_id")]))[0]
        return list(pc.unique(user_ids).drop_null().to_pylist())

    def add_news(self, news: pa.Table) -> None:
        """A file's name begins with a time that none of its edits is later than."""
        name = new_name(not_before=pc.max(news[EDITED]).value or 0)
        _write(news, self.folder / "news" / f"{name}.parquet")

    def edit_times(self) -> Mapping[str, int]:
        """For each article that any worker has written, the microsecond of its last edit, or 0."""
        if not self._news_files <= set(paths := self._paths("news")):
            self._news_files, self._edit_times = set(), {}
        for path in set(paths) - self._news_files:
            news = self._read([path], pa.schema(map(NEWS.field, ["news_id", EDITED])))
            edited = news[EDITED].cast("int64").fill_null(0).to_pylist()
            for news_id, when in zip(news["news_id"].to_pylist(), edited, strict=True):
                self._edit_times[news_id] = max(when, self._edit_times.get(news_id, 0))
            if len(news):  # Otherwise it is still being written.
                self._news_files.add(path)
        return self._edit_times

    def edits_after(self, microseconds: int) -> pa.Table:
        """Oldest first."""
        paths = (p for p in self._paths("news") if int(re.split("[/-]", p)[1]) > microseconds)
        news = self._read(paths, NEWS)
        return news.filter(pc.field(EDITED) > pa.scalar(microseconds, TIME)).sort_by(EDITED)

    def _paths(self, kind: str) -> list[str]:
        return [p for p in SERVICE_LOG.own_files(self.folder, kind) if p.endswith(".parquet")]

    def _read(self, paths: Iterable[str], schema: pa.Schema) -> pa.Table:
        """On Azure an upload that has just begun is an empty file, which has no rows yet."""
        files = filter(Location.has_content, (self.folder / path for path in paths))
        found = (conformed(read_parquet(file, schema.names), schema) for file in files)
        return pa.concat_tables([schema.empty_table(), *found])

    def remove_days_before(self, day: date) -> None:
        for kind in ("events", "merges"):
            for name in (self.folder / kind).names():
                if name.startswith("day=") and name < f"day={day}":
                    SERVICE_LOG.clear(self.folder, f"{kind}/{name}")


def new_name(not_before: int = 0) -> str:
    return f"{max(time.time_ns() // 1_000, not_before)}-{uuid.uuid4().hex[:8]}"


def _write(table: pa.Table, file: Location) -> None:
    if not file.has_content():
        content = pa.BufferOutputStream()
        pq.write_table(table, content, compression="zstd", write_page_checksum=True)
        file.write(content.getvalue())


def is_state(file: Location) -> bool:
    if not file.local:
        return False
    uri = f"{file.local.as_uri()}?mode=ro&immutable=1"  # which neither locks nor makes a file
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # Without its journal it may seem damaged.
        return bool(database.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,))
    return False


def default_state(place: Location) -> Path:
    """`PLACE.state.db`, or a link to the state that one of its models has under another path.

    Which state a service gets must not depend on how its model was named.
    """
    if (own := state_beside(place)).exists() or own.is_symlink():
        return own
    models, identities = _models_of(place), _identities_of(place)
    beside = set(own.parent.glob(f"*{_STATE_ENDING}"))
    owners = {file: Location.of(str(file).removesuffix(_STATE_ENDING)) for file in beside}
    related = {file for file, owner in owners.items() if identities & _identities_of(owner)}
    related |= {file for file in map(state_beside, models) if file.exists()}
    if len(states := {file.resolve() for file in related}) == 1:
        own.symlink_to(os.path.relpath(states.pop(), own.parent.resolve()))
    elif identities and (states or beside):  # If there is no model, that is said next.
        raise InputError(
            f"{place} has no state yet, but there is {' and '.join(map(str, sorted(states or beside)))}. "
            "A new one would lack its editors' changes and its erasures.\n"
            f"Give --state the one to go on with, or for another site --state {own}."
        )
    return own


def state_beside(place: Location) -> Path:
    """That of a URI is in the current folder."""
    return Path(f"{place.local or place.name}{_STATE_ENDING}").absolute()


def _models_of(place: Location) -> list[Location]:
    production = Production.read(place)
    return [place.resolved(), *production.models, *production.withdrawn, *production.candidates]


def _identities_of(place: Location) -> set[str]:
    identities = set()
    with suppress(InputError):
        for model in _models_of(place):
            with suppress(InputError):
                identities.add(ModelFolder.open(model).record.identity)
    return identities
