"""The first step: check each row, and join neighbours of one impression into a *fragment*.

Logs list an impression's rows together as a rule, so Spark then shuffles one row, not forty.
A shuffled log merely has smaller fragments.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged, starts_of_runs
from bigfair.core.spark import table_of
from bigfair.etl.sources.events.hidden_labels import LabelWatch
from bigfair.etl.sources.events.positions import count_first_positions, position_columns
from bigfair.etl.writing.parts import MICROSECONDS_PER_DAY
from bigfair.etl.writing.rejects import FORGOTTEN, PREAMBLE, account_of
from bigfair.etl.writing.segments import merged_segments, packed_segments, pages_of
from bigfair.inputs.event_types import PATIENCE, EventTypes
from bigfair.inputs.rows import Rows
from bigfair.inputs.times import UNREADABLE_TIME, times_of
from bigfair.inputs.values import flags_of, ids_of
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource
from bigfair.store.service_log import CLICK_ALONE

ID_SEPARATOR = "\n"
NO_ARTICLE = "events about no article, left out"
NO_CLICKS = "rows of the click log that are no clicks"

FRAGMENTS = pa.schema(
    {
        "user_id": pa.string(),
        "impression_id": pa.string(),  # null until a separate log's click has found its view
        "time": pa.int64(),
        "source": pa.int32(),
        "line": pa.int64(),
        "from_click_log": pa.bool_(),  # or a click that has a row of its own among the events
        "news_ids": pa.string(),
        "clicked": pa.binary(),
        "segments": pa.string(),
        "page": pa.string(),
        "positions": pa.binary(),
        "shuffled": pa.bool_(),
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
    types: EventTypes
    watch: LabelWatch | None  # where every row is taken for a click
    keeps_ids: bool  # a click log's impression ids mean nothing if the events have none
    first_day: int  # earlier rows are counted only
    views_from: int  # and up to this day, only clicks matter
    end_day: int | None
    segments: Sequence[str]
    forgotten: Forgotten = field(default_factory=Forgotten)

    def checked(self, rows: Rows) -> tuple[Rows, pa.Table, Counter[str]]:
        """The rows with their faults marked, the sound ones in plain types, and oddities."""
        found = rows.table.column_names
        if not self.is_click_log and "news_id" in found and self.has_labels != ("clicked" in found):
            raise InputError(
                f"{rows.file} {'lacks' if self.has_labels else 'has'} the column of clicks, "
                "unlike the first file of events.\nGive all these files the same columns."
            )
        if self.watch:
            self.watch.check(rows)
        noted = Counter({PREAMBLE: max(rows.headings - 1, 0)})
        matters, own_click = self._by_type(rows, noted)
        news, times = ids_of(rows, "news_id"), times_of(rows, self.time_format)
        noted[NO_ARTICLE] = pc.and_(matters, news.is_null()).true_count
        matters = pc.and_(matters, news.is_valid())
        users = ids_of(rows, "user_id")
        users = pc.if_else(pc.is_in(users, pa.array(self.anonymous, pa.string())), None, users)
        is_forgotten = pc.and_(matters, pa.array(self.forgotten.among(users)))
        noted[FORGOTTEN] = is_forgotten.true_count
        matters = pc.and_not(matters, is_forgotten)

        several = pc.match_substring(news, ID_SEPARATOR).fill_null(False)
        rows = rows.reject(pc.and_(matters, several), "several news ids")
        rows = rows.reject(pc.and_(matters, times.is_null()), UNREADABLE_TIME)
        clicked = pa.repeat(self.all_clicks, len(rows))
        if "clicked" in rows.table.column_names:
            clicked = flags_of(rows, "clicked")
            if clicked.null_count:
                empty = pc.and_(matters, ids_of(rows, "clicked").is_null())
                unknown = pc.and_not(pc.and_(matters, clicked.is_null()), empty)
                rows = rows.reject(unknown, "a clicked that is not 0, 1, true or false")
                noted["rows with an empty clicked, taken as non-clicks"] = empty.true_count
        clicked = clicked.fill_null(False)
        if not self.is_click_log:
            clicked = pc.or_(clicked, own_click)

        named = (
            ids_of(rows, "impression_id") if self.keeps_ids else pa.nulls(len(rows), pa.string())
        )
        columns = {"user_id": users, "impression_id": named, "time": times, "line": rows.lines}
        columns |= {"news_id": news, "clicked": clicked, "from_click_log": own_click}
        columns |= {"segments": packed_segments(rows, self.segments), "page": pages_of(rows)}
        columns |= position_columns(rows, matters, noted)
        events, sound = pa.table(columns), pc.and_(matters, rows.reasons.is_null())
        return rows, events if not sound.false_count else events.filter(sound), noted

    def _by_type(self, rows: Rows, noted: Counter[str]) -> tuple[pa.Array, pa.Array]:
        """Whether each row is a view or a click at all, and whether it is a click apart from its view."""
        sound, own_click = rows.reasons.is_null(), pa.repeat(self.is_click_log, len(rows))
        if CLICK_ALONE in rows.table.column_names:  # as in a service's log
            own_click = flags_of(rows, CLICK_ALONE).fill_null(False)
        if "event" not in rows.table.column_names:
            return sound, own_click
        is_view, is_click, others = self.types.sort(rows)
        noted.update(others)
        if self.is_click_log:
            noted[NO_CLICKS] += is_view.true_count
            return is_click, own_click
        return pc.or_(is_view, is_click), own_click if self.all_clicks else is_click

    def read(self, source: int, batches: Iterable[Rows]) -> Iterator[pa.Table]:
        """`READ` rows."""
        account, rows_by_day, rows_by_position = Account(), Counter[int](), Counter[int]()
        for batch in batches:
            rows, events, noted = self.checked(batch)
            days = events["time"].to_numpy() // MICROSECONDS_PER_DAY
            rows_by_day.update(dict(np.transpose(np.unique(days, return_counts=True)).tolist()))
            if "position" in events.column_names:
                views = events["position"].filter(pc.invert(events["from_click_log"]))
                rows_by_position += count_first_positions(views.to_numpy())
            views_from = self.views_from * MICROSECONDS_PER_DAY - PATIENCE
            wanted = events["clicked"].to_numpy()
            if self.is_click_log:
                noted[NO_CLICKS] += int((~wanted).sum())
            else:
                wanted = wanted | (events["time"].to_numpy() >= views_from)
            wanted = wanted & (days >= self.first_day) & (days < (self.end_day or np.inf))
            rejected = rows.rejected()
            theirs = self.forgotten.named_in(rejected["content"])
            noted[FORGOTTEN] += int(theirs.sum())
            account += account_of(self.location, rejected.filter(~theirs)) + Account(noted=noted)
            if wanted.any():
                yield self._joined(events if wanted.all() else events.filter(wanted), source)
        report = EventSource(
            stamp="", rows_by_day=rows_by_day, rows_by_position=rows_by_position, account=account
        )
        yield table_of(READ, source=[source], report=[report.model_dump_json()])

    def _joined(self, events: pa.Table, source: int) -> pa.Table:
        keys = events.select(["user_id", "impression_id", "time", "from_click_log"]).columns
        starts = np.flatnonzero(starts_of_runs(*keys) | events["from_click_log"].to_numpy())
        offsets = np.append(starts, len(events)).astype(np.int32)
        news = pa.ListArray.from_arrays(offsets, events["news_id"].combine_chunks())
        first = events.take(starts)
        instant = [first["user_id"].fill_null(""), first["time"].cast(pa.string())]
        unnamed = pc.if_else(
            first["from_click_log"], None, pc.binary_join_element_wise(*instant, "@")
        )
        placed = {}
        if "position" in events.column_names:
            positions = Ragged(events["position"].to_numpy(), np.diff(offsets))
            shuffled = np.logical_and.reduceat(events["shuffled"].to_numpy(), starts)
            placed = {"positions": positions.to_bytes(np.int16), "shuffled": shuffled}
        return table_of(
            READ,
            user_id=first["user_id"],
            impression_id=pc.coalesce(first["impression_id"], unnamed),
            time=first["time"],
            source=np.full(len(starts), source),
            line=first["line"],
            from_click_log=first["from_click_log"],
            news_ids=pc.binary_join(news, ID_SEPARATOR),
            clicked=Ragged(events["clicked"].to_numpy(), np.diff(offsets)).to_bytes(np.int8),
            segments=merged_segments(events["segments"], starts),
            page=first["page"],
            **placed,
        )


def news_ids_in(fragments: pa.Table) -> pa.Array:
    return pc.split_pattern(fragments["news_ids"].combine_chunks(), ID_SEPARATOR).values
