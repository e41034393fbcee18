"""The first step: check each row, and join neighbours of one impression into a *fragment*.

Logs list an impression's rows together as a rule, so Spark then shuffles one row, not forty.
A shuffled log merely has smaller fragments.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged, starts_of_runs
from bigfair.core.spark import table_of
from bigfair.etl.writing.parts import MICROSECONDS_PER_DAY
from bigfair.etl.writing.rejects import PREAMBLE, account_of
from bigfair.inputs.rows import Rows
from bigfair.inputs.times import UNREADABLE_TIME, times_of
from bigfair.inputs.values import flags_of, ids_of
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource

# Rows with one impression id belong together, and a click belongs to a view, within this time.
PATIENCE = 6 * 3_600 * 10**6
ID_SEPARATOR = "\n"

FRAGMENTS = pa.schema(
    {
        "user_id": pa.string(),
        "impression_id": pa.string(),  # null until a separate log's click has found its view
        "time": pa.int64(),
        "source": pa.int32(),
        "line": pa.int64(),
        "from_click_log": pa.bool_(),
        "news_ids": pa.string(),
        "clicked": pa.binary(),
    }
)
# A reader ends with one row that holds what it counted.
READ = FRAGMENTS.append(pa.field("report", pa.string()))


@dataclass(frozen=True)
class Reader:
    """Reads one table, of events or of clicks."""

    location: Location
    time_format: str | None
    anonymous: Sequence[str]
    is_click_log: bool
    all_clicks: bool  # every row is a click
    has_labels: bool
    keeps_ids: bool  # a click log's impression ids mean nothing if the events have none
    first_day: int  # earlier rows are counted only
    views_from: int  # and up to this day, only clicks matter
    end_day: int | None

    def checked(self, rows: Rows) -> tuple[Rows, pa.Table, Counter[str]]:
        """The rows with their faults marked, the sound ones in plain types, and oddities."""
        if not self.is_click_log and self.has_labels != ("clicked" in rows.table.column_names):
            raise InputError(
                f"{rows.file} {'lacks' if self.has_labels else 'has'} the column of clicks, "
                "unlike the first file of events.\nGive all these files the same columns."
            )
        news, times = ids_of(rows, "news_id"), times_of(rows, self.time_format)
        broken = pc.match_substring(news, ID_SEPARATOR).fill_null(True)
        rows = rows.reject(broken, "no news id, or several").reject(
            times.is_null(), UNREADABLE_TIME
        )
        noted = Counter({PREAMBLE: max(rows.headings - 1, 0)})
        clicked = pa.repeat(self.all_clicks, len(rows))
        if "clicked" in rows.table.column_names:
            clicked = flags_of(rows, "clicked")
            if clicked.null_count:
                empty = ids_of(rows, "clicked").is_null()
                unknown = pc.and_not(clicked.is_null(), empty)
                rows = rows.reject(unknown, "a clicked that is not 0, 1, true or false")
                noted["rows with an empty clicked, taken as non-clicks"] = empty.true_count
        users = ids_of(rows, "user_id")
        users = pc.if_else(pc.is_in(users, pa.array(self.anonymous, pa.string())), None, users)
        named = (
            ids_of(rows, "impression_id") if self.keeps_ids else pa.nulls(len(rows), pa.string())
        )
        columns = {"user_id": users, "impression_id": named, "time": times, "line": rows.lines}
        events = pa.table(columns | {"news_id": news, "clicked": clicked.fill_null(False)})
        sound = rows.reasons.is_null()
        return rows, events if not sound.false_count else events.filter(sound), noted

    def read(self, source: int, batches: Iterable[Rows]) -> Iterator[pa.Table]:
        """`READ` rows."""
        account, rows_by_day = Account(), Counter[int]()
        for batch in batches:
            rows, events, noted = self.checked(batch)
            days = events["time"].to_numpy() // MICROSECONDS_PER_DAY
            rows_by_day.update(dict(np.transpose(np.unique(days, return_counts=True)).tolist()))
            views_from = self.views_from * MICROSECONDS_PER_DAY - PATIENCE
            wanted = events["clicked"].to_numpy()
            if self.is_click_log:
                noted["rows of the click log that are no clicks"] = int((~wanted).sum())
            else:
                wanted = wanted | (events["time"].to_numpy() >= views_from)
            wanted = wanted & (days >= self.first_day) & (days < (self.end_day or np.inf))
            account += account_of(self.location, rows.rejected()) + Account(noted=noted)
            if wanted.any():
                yield self._joined(events if wanted.all() else events.filter(wanted), source)
        report = EventSource(stamp="", rows_by_day=rows_by_day, account=account)
        yield table_of(READ, source=[source], report=[report.model_dump_json()])

    def _joined(self, events: pa.Table, source: int) -> pa.Table:
        keys = events.select(["user_id", "impression_id", "time"]).columns
        starts = np.flatnonzero(starts_of_runs(*keys) | self.is_click_log)
        offsets = np.append(starts, len(events)).astype(np.int32)
        news = pa.ListArray.from_arrays(offsets, events["news_id"].combine_chunks())
        first = events.take(starts)
        named = first["impression_id"]
        if not self.is_click_log:
            instant = [first["user_id"].fill_null(""), first["time"].cast(pa.string())]
            named = pc.coalesce(named, pc.binary_join_element_wise(*instant, "@"))
        return table_of(
            READ,
            user_id=first["user_id"],
            impression_id=named,
            time=first["time"],
            source=np.full(len(starts), source),
            line=first["line"],
            from_click_log=np.full(len(starts), self.is_click_log),
            news_ids=pc.binary_join(news, ID_SEPARATOR),
            clicked=Ragged(events["clicked"].to_numpy(), np.diff(offsets)).to_bytes(np.int8),
        )


def news_ids_in(fragments: pa.Table) -> pa.Array:
    return pc.split_pattern(fragments["news_ids"].combine_chunks(), ID_SEPARATOR).values
