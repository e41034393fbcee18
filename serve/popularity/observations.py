"""All that events have taught. It belongs to no model, so it outlasts each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from bigfair.core.popularity import (
    CLICK,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    USUAL_DELAY_SECONDS,
    VIEW,
)
from bigfair.core.ragged import Array
from bigfair.serve.arguments import key_of
from bigfair.serve.forks import fork_safe_lock
from bigfair.serve.popularity.events import Event, Receipt
from bigfair.serve.popularity.recent import RecentReports
from bigfair.serve.popularity.table import OwnCounts
from bigfair.serve.popularity.tallies import Tallies, Tally, cell_of

_MINUTES_THAT_A_CLOCK_MAY_ERR = 60
_MINUTES_THAT_AN_IMPRESSION_LASTS = 360  # As in the ETL, the same id then begins a new one.

_key_of_article = lru_cache(2**15)(key_of)


@dataclass
class Observations:
    tallies: Tallies = field(default_factory=Tallies)
    impressions: RecentReports = field(default_factory=RecentReports)  # to know a repeat
    readers: RecentReports = field(default_factory=RecentReports)  # each one's, day by day
    delay: int = USUAL_DELAY_SECONDS  # from an event to its report

    def __post_init__(self) -> None:
        self.lock = fork_safe_lock()

    def change_delay(self, delay: int) -> None:
        """Move the reports to the minutes where a model with this delay has its own of them."""
        with self.lock:
            if minutes := round((delay - self.delay) / 60):
                self.tallies = self.tallies.later_by(minutes)
            self.delay = delay

    def sift(self, events: Iterable[Event], now: int) -> tuple[dict[int, Tally], Receipt]:
        """Remember the events, and give their new reports by minute, for `tallies`."""
        receipt = Receipt()
        by_minute: dict[int, Counter[int]] = defaultdict(Counter)
        by_reader: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        timely = self._timely(events, now, receipt)
        for event, cells in self._new_cells(timely, receipt):
            minute = self._report_minute(event)
            for cell in cells:
                by_minute[minute][cell] += 1
                if event.user_id:
                    day = event.microseconds // MICROSECONDS_PER_MINUTE // MINUTES_PER_DAY
                    by_reader[event.user_id, day].append((cell, minute))
        for (user_id, day), reports in by_reader.items():
            self.readers.add(_visit_key(user_id, day), reports)
        return {minute: _tally(counts) for minute, counts in by_minute.items()}, receipt

    def _report_minute(self, event: Event) -> int:
        return (event.microseconds + self.delay * 10**6) // MICROSECONDS_PER_MINUTE

    def _timely(self, events: Iterable[Event], now: int, receipt: Receipt) -> Iterator[Event]:
        latest = now + _MINUTES_THAT_A_CLOCK_MAY_ERR * MICROSECONDS_PER_MINUTE
        closed = self.tallies.last_closed_day
        for event in events:
            if event.microseconds > latest:
                receipt.left_out["in_the_future"] += 1
            elif closed is not None and self._report_minute(event) // MINUTES_PER_DAY <= closed:
                receipt.left_out["too_old"] += 1
            else:
                yield event

    def _new_cells(
        self, events: Iterable[Event], receipt: Receipt
    ) -> Iterator[tuple[Event, list[int]]]:
        """A view that comes again as a click adds only the click."""
        by_impression: dict[tuple[str | None, str | None], list[Event]] = defaultdict(list)
        for event in events:
            by_impression[event.user_id, event.impression_id].append(event)
        for (user_id, impression_id), its_events in by_impression.items():
            impression = key_of(f"{user_id or ''}\0{impression_id}")
            known = dict(self.impressions.of(impression).tolist()) if impression_id else {}
            fresh = []
            for event in its_events:
                minute = event.microseconds // MICROSECONDS_PER_MINUTE
                cells = [cell for cell in _cells(event) if _is_new(known.get(cell), minute)]
                if not cells:
                    receipt.left_out["repeated"] += 1
                    continue
                if impression_id:
                    known.update(dict.fromkeys(cells, minute))
                    fresh += [(cell, minute) for cell in cells]
                receipt.taken += 1
                yield event, cells
            if fresh:
                self.impressions.add(impression, fresh)

    def own_counts(self, user_id: str, minute: int) -> OwnCounts:
        """What was reported before the minute, of the reader's events of its day."""
        cells, minutes = self.readers.of(_visit_key(user_id, minute // MINUTES_PER_DAY)).T
        return OwnCounts.of_reports(cells[minutes < minute])

    def to_arrays(self) -> dict[str, Array]:
        return {
            "delay": np.array([self.delay]),
            **self.tallies.to_arrays(),
            **self.impressions.to_arrays("impressions"),
            **self.readers.to_arrays("readers"),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Observations":
        return cls(
            Tallies.from_arrays(arrays),
            RecentReports.from_arrays(arrays, "impressions"),
            RecentReports.from_arrays(arrays, "readers"),
            int(arrays["delay"][0]),
        )


def _cells(event: Event) -> list[int]:
    key = _key_of_article(event.news_id)
    return [cell_of(key, VIEW), cell_of(key, CLICK)] if event.clicked else [cell_of(key, VIEW)]


def _is_new(known_minute: int | None, minute: int) -> bool:
    return known_minute is None or minute - known_minute > _MINUTES_THAT_AN_IMPRESSION_LASTS


def _visit_key(user_id: str, day: int) -> int:
    return key_of(f"{day}\0{user_id}")


def _tally(counts: Mapping[int, int]) -> Tally:
    cells = sorted(counts)
    return Tally(np.array(cells, np.int64), np.array([counts[cell] for cell in cells], np.int32))
