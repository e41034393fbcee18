"""All that events have taught. It belongs to no model, so it outlasts each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bigfair.core.forks import fork_safe_lock
from bigfair.core.hashing import key_of
from bigfair.core.ragged import Array
from bigfair.signals.live.recent import RecentReports
from bigfair.signals.live.table import NO_VISIT, Visit, masks_of
from bigfair.signals.live.tallies import Tallies, Tally, cell_of, mask_of
from bigfair.signals.totals import (
    CLICK,
    EVERYONE,
    KINDS,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_CLICKS_OF_A_READER,
    MOST_VIEWS_OF_A_READER,
    ON_ARTICLE_PAGES,
    USUAL_DELAY_SECONDS,
    VIEW,
)

LEFT_OUT = ("repeated", "too_old", "in_the_future")

_MINUTES_THAT_A_CLOCK_MAY_ERR = 60
_MINUTES_THAT_AN_IMPRESSION_LASTS = 360  # As in the ETL, the same id then begins a new one.
_MOST_OF_A_READER = {CLICK: MOST_CLICKS_OF_A_READER, VIEW: MOST_VIEWS_OF_A_READER}

_key_of_article = lru_cache(2**15)(key_of)


class Event(NamedTuple):
    """One view of one article."""

    news_id: str
    microseconds: int
    clicked: bool
    user_id: str | None = None
    impression_id: str | None = None
    page: str | None = None  # the article that was being read
    context: tuple[tuple[str, str], ...] = ()  # segments and their values


@dataclass
class Receipt:
    """How many events were counted, and how many were left out for each reason."""

    taken: int = 0
    left_out: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LEFT_OUT, 0))


@dataclass
class Observations:
    tallies: Tallies = field(default_factory=Tallies)
    impressions: RecentReports = field(
        default_factory=RecentReports
    )  # by the minute, to know a repeat
    readers: RecentReports = field(
        default_factory=RecentReports
    )  # by the microsecond, for each day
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
        by_visit: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        so_far: dict[tuple[str, int], Counter[int]] = {}
        timely = self._timely(events, now, receipt)
        for event, cells in self._new_cells(timely, receipt):
            if event.user_id:
                visit = event.user_id, _day_of(event.microseconds)
                if visit not in so_far:
                    so_far[visit] = Counter(self.readers.of(_visit_key(*visit))[:, 0].tolist())
                by_visit[visit] += [(cell, event.microseconds) for cell in cells]
                cells = _within_bound(cells, so_far[visit])
            masks = _masks_of(event.page is not None, event.context)
            for key, kind in (divmod(cell, len(KINDS)) for cell in cells):
                counts = by_minute[self._report_minute(event)]
                for mask in masks:
                    counts[cell_of(key ^ mask, kind)] += 1
        for visit, reports in by_visit.items():
            self.readers.add(_visit_key(*visit), reports)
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

    def visit(self, user_id: str | None, now: int) -> Visit:
        """What the reader has done earlier on this UTC day."""
        if not user_id:
            return NO_VISIT
        cells, times = self.readers.of(_visit_key(user_id, _day_of(now))).T
        return Visit.of(cells, times, now, self.delay)

    def to_arrays(self) -> dict[str, Array]:
        return {
            "delay": np.array([self.delay]),
            **self.tallies.to_arrays(),
            **self.impressions.to_arrays("impressions"),
            **self.readers.to_arrays("visits"),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Observations":
        delay = int(arrays["delay"][0])
        if "visits/keys" in arrays:
            readers = RecentReports.from_arrays(arrays, "visits")
        else:  # Format 1 kept only the minute of each report.
            by_minute = RecentReports.from_arrays(arrays, "readers")
            readers = by_minute.retimed(MICROSECONDS_PER_MINUTE, -delay * 10**6)
        impressions = RecentReports.from_arrays(arrays, "impressions")
        return cls(Tallies.from_arrays(arrays), impressions, readers, delay)


def _within_bound(cells: list[int], so_far: Counter[int]) -> list[int]:
    """Those that the reader may still add to everybody's counts."""
    for cell in cells:
        so_far[cell] += 1
    return [cell for cell in cells if so_far[cell] <= _MOST_OF_A_READER[cell % len(KINDS)]]


@lru_cache(2**12)
def _masks_of(is_on_article: bool, context: tuple[tuple[str, str], ...]) -> list[int]:
    audiences = [EVERYONE, ON_ARTICLE_PAGES] if is_on_article else [EVERYONE]
    return [*map(mask_of, audiences), *masks_of(context).values()]


def _day_of(microseconds: int) -> int:
    return microseconds // MICROSECONDS_PER_MINUTE // MINUTES_PER_DAY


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
