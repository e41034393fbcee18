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

from bigfair.core.ragged import Ragged, starts_of_runs
from bigfair.core.spark import table_of
from bigfair.etl.events.hidden_labels import LabelWatch
from bigfair.etl.writing.context import (
    count_first_positions,
    merged_segments,
    packed_segments,
    pages_of,
    position_columns,
)
from bigfair.etl.writing.rejects import account_of
from bigfair.events.impressions import LONGEST_PAUSE
from bigfair.events.rules import EventRules
from bigfair.inputs.rows import FORGOTTEN, Rows
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource

ID_SEPARATOR = "\n"

FRAGMENTS = pa.schema(
    {
        "user_id": pa.string(),
        "impression_id": pa.string(),  # null for a click that names none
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
# Reading a file ends with one row that holds what was counted in it.
READ = FRAGMENTS.append(pa.field("account", pa.string()))


@dataclass(frozen=True)
class FragmentReader:
    """Reads one table, of events or of clicks."""

    location: Location
    rules: EventRules
    watch: LabelWatch | None  # where every row is taken for a click
    first_day: int  # earlier rows are counted only
    views_from: int  # and up to this day, only clicks matter
    end_day: int | None
    segments: Sequence[str]

    def checked(self, rows: Rows) -> tuple[Rows, pa.Table, Counter[str]]:
        """The rows with their faults marked, the sound ones in plain types, and oddities."""
        if self.watch:
            self.watch.check(rows)
        checked = self.rules.check(rows)
        rows, sound, noted = checked.rows, checked.sound, checked.noted
        events = pa.table(
            {
                "user_id": checked.users,
                "impression_id": checked.impressions,
                "time": checked.times,
                "line": rows.lines,
                "news_id": checked.news,
                "clicked": checked.clicked,
                "from_click_log": checked.click_alone,
                "segments": packed_segments(rows, self.segments),
                "page": pages_of(rows),
                **position_columns(rows, sound, noted),
            }
        )
        return rows, events if not sound.false_count else events.filter(sound), noted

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
            views_from = self.views_from * MICROSECONDS_PER_DAY - LONGEST_PAUSE
            wanted = events["clicked"].to_numpy() | (events["time"].to_numpy() >= views_from)
            wanted = wanted & (days >= self.first_day) & (days < (self.end_day or np.inf))
            rejected = rows.rejected()
            theirs = self.rules.forgotten.named_in(rejected["content"])
            noted[FORGOTTEN] += int(theirs.sum())
            account += account_of(self.location, rejected.filter(~theirs)) + Account(noted=noted)
            if wanted.any():
                yield self._joined(events if wanted.all() else events.filter(wanted), source)
        counted = EventSource(
            stamp="", rows_by_day=rows_by_day, rows_by_position=rows_by_position, account=account
        )
        yield table_of(READ, source=[source], account=[counted.model_dump_json()])

    def _joined(self, events: pa.Table, source: int) -> pa.Table:
        keys = events.select(["user_id", "impression_id", "time", "from_click_log"]).columns
        starts = np.flatnonzero(starts_of_runs(*keys) | events["from_click_log"].to_numpy())
        offsets = np.append(starts, len(events)).astype(np.int32)
        news = pa.ListArray.from_arrays(offsets, events["news_id"].combine_chunks())
        first = events.take(starts)
        unnamed = pc.if_else(first["from_click_log"], None, instant_ids(first))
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


def instant_ids(fragments: pa.Table) -> pa.ChunkedArray:
    """The id of views that the log gives none."""
    instant = [fragments["user_id"].fill_null(""), fragments["time"].cast(pa.string())]
    return pc.binary_join_element_wise(*instant, "@")


def news_ids_in(fragments: pa.Table) -> pa.Array:
    return pc.split_pattern(fragments["news_ids"].combine_chunks(), ID_SEPARATOR).values
