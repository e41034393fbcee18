"""`serve --log`: writing the state's unlogged entries as Parquet. Any worker may do it."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any
from weakref import WeakSet

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError
from bigfair.core.options import plain_name
from bigfair.events.times import time_of
from bigfair.serve.state import StateAway
from bigfair.serve.state.entries import MOST_BYTES_SEALED, Edits, Entry, SealedEntries, StoryFields
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.signals.live.events import IN_THE_FUTURE, JOINED, JOINED_LATE, REPEATED, TOO_OLD
from bigfair.signals.totals import MICROSECONDS_PER_DAY, MOST_SEGMENTS
from bigfair.store.service import (
    CLICK_ALONE,
    DATE_CLEARED,
    EDITED,
    EVENTS,
    MERGES,
    NEWS,
    ServiceLog,
    new_name,
)
from bigfair.store.tables import BLOCKED, DELETED

MOST_BYTES_WAITING = 64 * 2**20

# The pause between writes grows with uptime: a first file comes soon, and later ones are few.
_FEWEST_SECONDS, _MOST_SECONDS, _SHARE_OF_ITS_AGE = 2, 300, 0.05
_EDITS_AT_ONCE = 1_000
_TAKEN_NAMES = {plain_name(name) for name in (*EVENTS.names, "day")}
_SECONDS_BEFORE_TAKING_OVER, _SECONDS_THAT_ARE_SLOW = 4, 15


class LogWriter:
    def __init__(
        self,
        log: ServiceLog,
        replica: Replica,
        kept_days: int | None,
        models: Callable[[], list[ServedModel]],
    ) -> None:
        """`models` gives those that answer, whose articles the log must have."""
        self._log, self._replica, self._kept_days, self._models = log, replica, kept_days, models
        self._began = self._tried_at = time.monotonic()
        self._first_in_line: tuple[object, float] = None, self._began  # and since when
        self._failure: str | None = None
        self._all_news_of: WeakSet[ServedModel] = WeakSet()  # whose articles are all in the log

    @property
    def is_full(self) -> bool:
        return self._replica.state.unlogged.size > MOST_BYTES_WAITING

    @property
    def is_behind(self) -> bool:
        is_slow = self._failure or self._seconds_waited() > _SECONDS_THAT_ARE_SLOW
        return bool(self._replica.state.unlogged.sealed and is_slow) or self.is_full

    def write_if_due(self) -> None:
        """The service calls it in the background, so no request waits for a file."""
        unlogged, now = self._replica.state.unlogged, time.monotonic()
        pause = min(max(_SHARE_OF_ITS_AGE * (now - self._began), _FEWEST_SECONDS), _MOST_SECONDS)
        if any(model not in self._all_news_of for model in self._models()):
            pause = _FEWEST_SECONDS  # A model may soon be withdrawn, and its articles with it.
        if self.is_full:
            self._all_news_of.clear()
        waited = self._seconds_waited()
        if unlogged.sealed:  # Their writer has failed, or is gone.
            is_due = min(waited, now - self._tried_at) > _SECONDS_BEFORE_TAKING_OVER
        else:
            is_due = waited > pause or unlogged.size > MOST_BYTES_SEALED
        if is_due:
            self.write()

    def write(self) -> None:
        """Write the sealed entries, and then the open ones. After a failure all wait for the next try."""
        with suppress(StateAway):
            if sealed := self._replica.state.unlogged.sealed:
                self._write_sealed(sealed)
            if (unlogged := self._replica.state.unlogged).open and not unlogged.sealed:
                self._replica.write(Entry(seal=(name := new_name())))
                if (sealed := self._replica.state.unlogged.sealed) and sealed.name == name:
                    self._write_sealed(sealed)

    def _seconds_waited(self) -> float:
        """For how long this worker has seen the same entries first in line."""
        unlogged, now = self._replica.state.unlogged, time.monotonic()
        first = sealed.name if (sealed := unlogged.sealed) else unlogged.open[:1]
        if not first or first != self._first_in_line[0]:
            self._first_in_line = first, now
        return now - self._first_in_line[1]

    def _write_sealed(self, sealed: SealedEntries) -> None:
        entries = [(Entry.from_bytes(each.content), each.outcomes) for each in sealed.entries]
        try:
            self._write_news()
            for day, events in _events_by_day(entries):
                self._log.add_events(sealed.name, day, events)
            if merges := [(each.received, *each.merged) for each, _ in entries if each.merged]:
                self._log.add_merges(sealed.name, pa.table(list(zip(*merges, strict=True)), MERGES))
            if self._kept_days:
                self._log.remove_days_before(datetime.now(UTC).date() - timedelta(self._kept_days))
        except (OSError, BigfairError) as error:
            self._tried_at = time.monotonic()
            was_failing, self._failure = self._failure, str(error)
            if not was_failing:
                warn(f"cannot write the log in {self._log.folder}, so its events wait: {error}")
            return
        if self._failure:
            self._failure = None
            note(f"The log in {self._log.folder} is written again.")
        self._replica.write(Entry(logged=sealed.name))

    def _write_news(self) -> None:
        """Write each article, viewed or not, and write it again when it has been edited."""
        models, edits, logged = self._models(), self._replica.state.edits, self._log.edit_times()
        due = {news_id for news_id, when in edits.times.items() if when > logged.get(news_id, 0)}
        for model in models:
            if model not in self._all_news_of or not logged:
                due |= model.all_ids(edits) - logged.keys()
        unremoved, rows = edits.model_copy(update={"removed": {}}), []
        for news_id in sorted(due):
            story = next(filter(None, (model.story(news_id, unremoved) for model in models)), None)
            words = {
                BLOCKED: any(model.is_blocked(news_id, edits) for model in models),
                DELETED: news_id in edits.removed,
            }
            withheld = " ".join(itertools.compress(words, words.values())) or None
            if story or withheld or news_id in logged:
                own = {"news_id": news_id, "withheld": withheld, EDITED: edits.times.get(news_id)}
                is_cleared = edits.corrected.get(news_id, {}).get("published", True) is None
                rows.append(dict(story or {}) | own | {DATE_CLEARED: is_cleared})
        if rows:
            self._log.add_news(pa.Table.from_pylist(rows, NEWS))
        self._all_news_of.update(models)

    def restore_edits(self) -> None:
        """Take in the log's later edits. A state lacks them if it is new, or a restored backup."""
        newest = max(self._replica.state.edits.times.values(), default=0)
        for rows in self._log.edits_after(newest).to_batches(_EDITS_AT_ONCE):
            self._replica.restore(self._edits_of(rows.to_pylist()), {})

    def _edits_of(self, rows: list[dict[str, Any]]) -> Edits:
        edits, before, model = Edits(), self._replica.state.edits, self._replica.model
        for news_id, row in {row["news_id"]: row for row in rows}.items():
            edits.times[news_id], withheld = time_of(row[EDITED]), row["withheld"] or ""
            if row["title"] is not None:
                story = edits.added[news_id] = StoryFields(**row, is_dated=bool(row["published"]))
                known = model.story(news_id, before)
                if news_id in before.corrected or (known and known.texts != story.texts):
                    edits.corrected[news_id] = story.as_correction()
            if DELETED in withheld:
                edits.removed[news_id] = None
            if BLOCKED in withheld or news_id in before.rules or model.is_blocked(news_id, before):
                rule = before.rules.get(news_id, {})
                edits.rules[news_id] = rule | {"blocked": BLOCKED in withheld}
        return edits


def _events_by_day(entries: list[tuple[Entry, bytes]]) -> Iterator[tuple[date, pa.Table]]:
    """A day may have no row left after an erasure, and yet a file that a killed writer uploaded."""
    rows = list[dict[str, Any]]()
    days = set()
    for entry, outcomes in entries:
        placements = entry.placements or ()
        for event, placement, outcome in zip(entry.events, placements, outcomes, strict=True):
            if outcome not in (TOO_OLD, IN_THE_FUTURE):
                days.add(event.microseconds // MICROSECONDS_PER_DAY)
            if outcome not in (TOO_OLD, IN_THE_FUTURE, REPEATED):
                own = {"time": event.microseconds, CLICK_ALONE: outcome in (JOINED, JOINED_LATE)}
                rows.append(event._asdict() | placement._asdict() | own)
    table = pa.Table.from_pylist(rows, EVENTS)
    contexts = [dict(row["context"]) for row in rows]
    for segment, _ in Counter(itertools.chain(*contexts)).most_common(2 * MOST_SEGMENTS):
        name = f"context_{segment}" if segment in _TAKEN_NAMES else segment
        table = table.append_column(name, pa.array([c.get(segment) for c in contexts], "string"))
    dates = table["time"].cast(pa.date32())
    for day in pa.array(sorted(days), pa.date32()):
        yield day.as_py(), table.filter(pc.equal(dates, day))
