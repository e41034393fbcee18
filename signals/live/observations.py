"""All that is kept of observed events. It belongs to no model, so it survives a change of model."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bigfair.core.hashing import key_of, reader_key
from bigfair.core.process import fork_safe_lock
from bigfair.core.ragged import HISTORY_LIMIT, Array
from bigfair.signals.facts import VISIT_MICROSECONDS
from bigfair.signals.live.events import (
    IN_THE_FUTURE,
    JOINED,
    LATE,
    REPEATED,
    TAKEN,
    TOO_OLD,
    Event,
    HourlyCounts,
    Receipt,
)
from bigfair.signals.live.limits import (
    MOST_REPORTS_OF_ONE,
    Audiences,
    FirstViews,
    LoggedOutClicks,
    RecentReports,
    Sighting,
    key_of_article,
)
from bigfair.signals.live.rates import ClickRates, View
from bigfair.signals.live.tallies import MinuteTally, Tallies, cell_of, look_up, placed_cell
from bigfair.signals.totals import (
    CLICK,
    KINDS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MOST_CLICKS_OF_A_READER,
    MOST_VIEWS_OF_A_READER,
    UNLABELLED_VIEW,
    USUAL_DELAY_SECONDS,
    VIEW,
)
from bigfair.store.migrations import snapshot_with_visits

Numbered = tuple[int, Event]
_CountedEvent = tuple[int, Event, list[int], list[int]]  # with its cells and its audiences' masks
Report = tuple[int, int]  # a cell, and its event's time in microseconds

_MINUTES_THAT_A_CLOCK_MAY_ERR = 60
MINUTES_THAT_AN_IMPRESSION_LASTS = 360  # As in the ETL, the same id then begins a new one.
_MOST_OF_A_READER = {CLICK: MOST_CLICKS_OF_A_READER, VIEW: MOST_VIEWS_OF_A_READER}
_SHARE_FOR_UNKNOWN_IDS = 0.25
_FIRST_SOUND_TIME = 10**14  # in 1973. An unset clock counts up from 1970.
# Among a reader's reports, this kind records a view's audience, for a click that is sent later.
_AUDIENCE = UNLABELLED_VIEW
_DAY_BITS = 15  # the last of a visit's key. The reader's come before.
_ANY_UNKNOWN_ID = cell_of(0, VIEW)  # which shows that events still come


@dataclass
class Observations:
    tallies: Tallies = field(default_factory=Tallies)
    # By the minute, to know a repeat.
    impressions: RecentReports = field(default_factory=RecentReports)
    # By the microsecond, for each reader and day.
    readers: RecentReports = field(default_factory=RecentReports)
    # Those that release 0.3.0 stored, under keys that cannot be told from a reader's key.
    earlier_readers: RecentReports = field(default_factory=RecentReports)
    # By the microsecond, for each id that has no article yet. Requests never pay for these.
    waiting: RecentReports = field(default_factory=partial(RecentReports, _SHARE_FOR_UNKNOWN_IDS))
    audiences: Audiences = field(default_factory=Audiences)
    first_views: FirstViews = field(default_factory=FirstViews)
    logged_out: LoggedOutClicks = field(default_factory=LoggedOutClicks)
    rates: ClickRates = field(default_factory=ClickRates)
    hourly: HourlyCounts = field(default_factory=HourlyCounts)
    delay: int = USUAL_DELAY_SECONDS  # from an event to its report

    def __post_init__(self) -> None:
        self.lock = fork_safe_lock()

    def change_delay(self, delay: int) -> None:
        """Move the reports to the minutes where a model with this delay has its own of them."""
        with self.lock:
            if minutes := round((delay - self.delay) / 60):
                self.tallies = self.tallies.later_by(minutes)
            self.delay = delay

    def record(
        self, events: Iterable[Event], now: int, unknown: Container[str], arrived: Iterable[int]
    ) -> tuple[dict[int, MinuteTally], Receipt]:
        """Remember the events, and give their new reports by minute, for `tallies`.

        The reports of `unknown` ids wait. `arrived` has the keys of ids that have become known.
        """
        numbered = list(enumerate(events))
        outcomes = bytearray(_soundness(event, now) for _, event in numbered)
        sound = [(number, event) for number, event in numbered if outcomes[number] == TAKEN]
        late = self._late_among(sound)
        by_id: dict[str, list[Report]] = defaultdict(list)
        views = []
        # Late events are still joined and told from repeats, since a service logs them.
        for number, event, cells, masks in self._counted(sound, outcomes):
            if number in late:
                continue
            if cells and event.category is not None:
                views.append((_reader_of(event.user_id), _view_of(event, event.category, cells)))
            for key, kind in (divmod(cell, len(KINDS)) for cell in cells):
                time, position = event.microseconds, event.position
                by_id[event.news_id] += [(cell_of(key ^ m, kind), time) for m in masks]
                if position and kind == VIEW:
                    by_id[event.news_id] += [(placed_cell(key ^ m, position), time) for m in masks]
        self.rates.hear(views)
        for number in late:
            outcomes[number] = LATE.get(outcomes[number], outcomes[number])
        reports = [report for key in arrived for report in self.waiting.pop(key).tolist()]
        for news_id, own in by_id.items():
            reports += self._due(key_of_article(news_id), own, is_known=news_id not in unknown)
        return self._by_minute(reports), Receipt.of(bytes(outcomes))

    def _late_among(self, events: list[Numbered]) -> set[int]:
        first = self.tallies.first_open_minute
        closed = {n for n, event in events if self._report_minute(event.microseconds) < first}
        return closed.union(
            self.first_views.misdated_among([e for e in events if e[0] not in closed])
        )

    def _counted(self, events: list[Numbered], outcomes: bytearray) -> Iterator[_CountedEvent]:
        # A lone click must find the views that came with it.
        lone = [each for each in events if _is_lone_click(each[1])]
        others = self._new_cells((each for each in events if not _is_lone_click(each[1])), outcomes)
        yield from self._within_bounds((n, e, cells, self._masks_for(e)) for n, e, cells in others)
        for number, click in sorted(lone, key=lambda each: each[1].microseconds):
            outcomes[number], counted = self._joined(number, click)
            yield from self._within_bounds(counted)

    def _masks_for(self, event: Event) -> list[int]:
        return self.audiences.masks_for(event, event.microseconds // MICROSECONDS_PER_DAY)

    def _within_bounds(self, events: Iterable[_CountedEvent]) -> Iterator[_CountedEvent]:
        """Note each reader's reports, and keep those that are within the limits."""
        by_visit: dict[tuple[str, int], list[Report]] = defaultdict(list)
        so_far: dict[tuple[str, int], Counter[int]] = {}
        noted: set[tuple[str, int]] = set()
        events = list(events)
        admitted = self.logged_out.admitted([_sighting(e, cells) for _, e, cells, _ in events])
        for (number, event, cells, masks), counts in zip(events, admitted, strict=True):
            kinds = {cell % len(KINDS) for cell in cells}
            self.hourly.add(event, VIEW in kinds, CLICK in kinds)
            if event.user_id:
                visit, time = (
                    (event.user_id, event.microseconds // MICROSECONDS_PER_DAY),
                    event.microseconds,
                )
                if visit not in so_far:
                    so_far[visit] = Counter(self._reports_of(*visit)[:, 0].tolist())
                by_visit[visit] += [(cell, time) for cell in cells]
                if (event.user_id, time) not in noted:
                    noted.add((event.user_id, time))
                    by_visit[visit] += [(cell_of(mask, _AUDIENCE), time) for mask in masks[1:]]
                cells = _within_bound(cells, so_far[visit])
            yield number, event, cells if counts else [], masks
        for visit, reports in by_visit.items():
            self.readers.add(_visit_key(*visit), reports)

    def _joined(self, number: int, click: Event) -> tuple[int, list[_CountedEvent]]:
        """As in the ETL, join a click to its reader's latest view of the article, if there is one."""
        (view, clicked), time = _cells(click), click.microseconds
        since = time - MINUTES_THAT_AN_IMPRESSION_LASTS * MICROSECONDS_PER_MINUTE
        days = {each // MICROSECONDS_PER_DAY for each in (since, time)}
        cells, times = np.concatenate([self._reports_of(str(click.user_id), d) for d in days]).T
        views = times[(cells == view) & (times >= since) & (times <= time)]
        clicks = times[cells == clicked]
        # A view with a click at its own instant came as one event, and so does this one.
        if not len(views) or (viewed := views.max()) in clicks:
            return TAKEN, [(number, click, [view, clicked], self._masks_for(click))]
        if (clicks > viewed).any():
            return REPEATED if time in clicks else JOINED, []
        audiences = cells[(times == viewed) & (cells % len(KINDS) == _AUDIENCE)] // len(KINDS)
        return JOINED, [(number, click, [clicked], sorted({0, *audiences.tolist()}))]

    def _due(self, key: int, reports: list[Report], is_known: bool) -> list[Report]:
        """The reports that count now. An unknown id's wait, until there are too many to be junk."""
        if is_known or len(self.waiting.of(key)) + len(reports) > MOST_REPORTS_OF_ONE:
            self.first_views.note(key, min(time for _, time in reports))
            return [*self.waiting.pop(key).tolist(), *reports]
        self.waiting.add(key, reports)
        return [(_ANY_UNKNOWN_ID, time) for _, time in reports]

    def _by_minute(self, reports: list[Report]) -> dict[int, MinuteTally]:
        by_minute: dict[int, list[int]] = defaultdict(list)
        for cell, time in reports:
            by_minute[self._report_minute(time)].append(cell)
        first = self.tallies.first_open_minute
        return {
            minute: MinuteTally.of(cells) for minute, cells in by_minute.items() if minute >= first
        }

    def _report_minute(self, microseconds: int) -> int:
        return (microseconds + self.delay * 10**6) // MICROSECONDS_PER_MINUTE

    def _new_cells(
        self, events: Iterable[Numbered], outcomes: bytearray
    ) -> Iterator[tuple[int, Event, list[int]]]:
        by_impression: dict[tuple[str | None, str | None], list[Numbered]] = defaultdict(list)
        for number, event in events:
            by_impression[event.user_id, event.impression_id].append((number, event))
        for (user_id, impression_id), its_events in by_impression.items():
            impression = key_of(f"{user_id or ''}\0{impression_id}")
            known: dict[int, list[int]] = defaultdict(list)  # each cell's minutes
            for cell, minute in self.impressions.of(impression).tolist() if impression_id else ():
                known[cell].append(minute)
            fresh = []
            for number, event in its_events:
                minute = event.microseconds // MICROSECONDS_PER_MINUTE
                if not (cells := _cells_that_are_new(event, minute, known)):
                    outcomes[number] = REPEATED
                    continue
                for cell in cells if impression_id else ():
                    known[cell].append(minute)
                    fresh.append((cell, minute))
                yield number, event, cells
            if fresh:
                self.impressions.add(impression, fresh)

    def visit(self, user_id: str | None, now: int) -> "ReaderVisit":
        """What the reader has done earlier on this UTC day."""
        if not user_id:
            return NO_VISIT
        reports = self._reports_of(user_id, now // MICROSECONDS_PER_DAY)
        cells, times = reports[reports[:, 0] % len(KINDS) != _AUDIENCE].T
        return ReaderVisit.of(cells, times, now, self.delay)

    def seen_by(self, user_id: str | None) -> Array:
        """The reader's latest views, of any day."""
        return self.rates.seen_by(_reader_of(user_id))

    def _reports_of(self, user_id: str, day: int) -> Array:
        reports = self.readers.of(_visit_key(user_id, day))
        earlier = self.earlier_readers.of(key_of(f"{day}\0{user_id}"))
        return np.concatenate([earlier, reports]) if len(earlier) else reports

    def merge(self, visitor_id: str, user_id: str) -> None:
        """The visitor's latest views, and what they have done in this visit, become the account's."""
        with self.lock:
            visitor, account = (_short(reader_key(each)) for each in (visitor_id, user_id))
            self.rates.readers.move(visitor, account)
            # The days of the events, and not of the clock, so that a replay is merged too.
            for day in {each + back for each in self.tallies.open_days for back in (-1, 0)}:
                self.readers.move(_visit_key(visitor_id, day), _visit_key(user_id, day))

    def forget(self, readers: Collection[str]) -> None:
        """All that is kept of the readers with these `reader_key`s. Articles' counts stay."""
        with self.lock:
            keys, self.earlier_readers = self.readers.keys(), RecentReports()
            for key in keys[np.isin(keys >> _DAY_BITS, list(map(_short, readers)))].tolist():
                self.readers.pop(key)
            for reader in readers:
                self.rates.readers.pop(_short(reader))

    def to_arrays(self) -> dict[str, Array]:
        return {
            "delay": np.array([self.delay]),
            **self.tallies.to_arrays(),
            **self.impressions.to_arrays("impressions"),
            **self.readers.to_arrays("reader_days"),
            **self.earlier_readers.to_arrays("visits"),
            **self.waiting.to_arrays("waiting"),
            **self.rates.to_arrays(),
            **self.rates.readers.to_arrays("seen"),
            **self.hourly.to_arrays(),
            **self.logged_out.to_arrays(),
            **self.audiences.to_arrays(),
            **self.first_views.to_arrays(),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Observations":
        rates = ClickRates()
        rates.start_from(arrays)
        rates.readers.load(arrays, "seen")
        return cls(
            rates=rates,
            tallies=Tallies.from_arrays(arrays),
            impressions=RecentReports().load(arrays, "impressions"),
            readers=RecentReports().load(arrays, "reader_days"),
            earlier_readers=RecentReports().load(snapshot_with_visits(arrays), "visits"),
            waiting=RecentReports(_SHARE_FOR_UNKNOWN_IDS).load(arrays, "waiting"),
            hourly=HourlyCounts.from_arrays(arrays),
            logged_out=LoggedOutClicks.from_arrays(arrays),
            audiences=Audiences.from_arrays(arrays),
            first_views=FirstViews.from_arrays(arrays),
            delay=int(arrays["delay"][0]),
        )


def _soundness(event: Event, now: int) -> int:
    if event.microseconds > now + _MINUTES_THAT_A_CLOCK_MAY_ERR * MICROSECONDS_PER_MINUTE:
        return IN_THE_FUTURE
    return TOO_OLD if event.microseconds < _FIRST_SOUND_TIME else TAKEN


def _cells_that_are_new(event: Event, minute: int, known: Mapping[int, list[int]]) -> list[int]:
    """A view that comes again as a click adds only the click, however late it comes."""

    def is_near(cell: int) -> bool:
        return any(abs(minute - m) <= MINUTES_THAT_AN_IMPRESSION_LASTS for m in known[cell])

    view, *click = cells = _cells(event)
    if click and min(known.get(view, [minute])) < minute and not is_near(view):
        views = (cell for cell in known if cell % len(KINDS) == VIEW)
        if not any(map(is_near, views)):  # If one is, the id has begun another impression.
            cells = click
    return [cell for cell in cells if cell not in known or not is_near(cell)]


def _is_lone_click(event: Event) -> bool:
    return bool(event.clicked and event.user_id and not event.impression_id)


def _within_bound(cells: list[int], so_far: Counter[int]) -> list[int]:
    """The cells that are within the reader's daily limit."""
    for cell in cells:
        so_far[cell] += 1
    return [cell for cell in cells if so_far[cell] <= _MOST_OF_A_READER[cell % len(KINDS)]]


def _cells(event: Event) -> list[int]:
    key = key_of_article(event.news_id)
    return [cell_of(key, VIEW), cell_of(key, CLICK)] if event.clicked else [cell_of(key, VIEW)]


def _sighting(event: Event, cells: list[int]) -> Sighting:
    key, had_its_view = key_of_article(event.news_id), len(cells) == 1
    return Sighting(key, event.microseconds, not event.user_id, event.clicked, had_its_view)


def _view_of(event: Event, category: int, cells: list[int]) -> View:
    kinds = {cell % len(KINDS) for cell in cells}
    age = math.nan if event.published is None else event.microseconds - event.published
    key, hours, position = cells[0] // len(KINDS), age / MICROSECONDS_PER_HOUR, event.position or 0
    return View(key, category, hours, position, event.is_ours, VIEW in kinds, CLICK in kinds)


def _reader_of(user_id: str | None) -> int | None:
    return _short(reader_key(user_id)) if user_id else None


def _visit_key(user_id: str, day: int) -> int:
    return _short(reader_key(user_id)) << _DAY_BITS | day % (1 << _DAY_BITS)


def _short(reader: str) -> int:
    return int(reader[:12], 16)


@dataclass(frozen=True)
class ReaderVisit:
    """What one reader has done today, with a row for each article that they have met."""

    keys: Array  # sorted
    figures: Array  # [articles, the fields of `OwnCounts`]
    recent_clicks: Array  # their keys, oldest first
    is_known: bool = True

    @classmethod
    def of(cls, cells: Array, times: Array, now: int, delay: int) -> "ReaderVisit":
        earlier = np.flatnonzero(times < now)
        cells, times = cells[earlier], times[earlier]
        in_order = np.lexsort((times, cells))
        clicks = np.flatnonzero((cells % len(KINDS) == CLICK) & (times >= now - VISIT_MICROSECONDS))
        recent = cells[clicks[times[clicks].argsort(kind="stable")]][-HISTORY_LIMIT:] // len(KINDS)
        cells, times = cells[in_order], times[in_order]
        is_reported = times < now - now % MICROSECONDS_PER_MINUTE - delay * 10**6
        keys = cells[np.diff(cells // len(KINDS), prepend=-1) > 0] // len(KINDS)
        bounds = keys[:, None] * len(KINDS) + [VIEW, CLICK, VIEW + 1, CLICK + 1]
        at_once, reported = cells.searchsorted(bounds), cells[is_reported].searchsorted(bounds)
        figures = np.empty((len(keys), 5))
        figures[:, :2], figures[:, 3:] = (each[:, 2:] - each[:, :2] for each in (at_once, reported))
        figures[:, 2] = np.where(figures[:, 0], (now - times[at_once[:, 2] - 1]) / 10**6, np.inf)
        return cls(keys, figures, recent)

    def without(self, keys: Array) -> "ReaderVisit":
        """As if the reader had not met these articles."""
        if not len(keys):
            return self
        kept = np.isin(self.keys, keys, invert=True)
        return replace(self, keys=self.keys[kept], figures=self.figures[kept])

    def figures_of(self, keys: Array) -> Array:
        """[keys, the fields of `OwnCounts`]"""
        unmet = [0, 0, np.inf, 0, 0] if self.is_known else [np.nan, np.nan, np.nan, 0, 0]
        [figures] = look_up(keys, self.keys, self.figures, missing=unmet)
        return figures


NO_VISIT = ReaderVisit(
    np.zeros(0, np.int64), np.zeros((0, 5)), np.zeros(0, np.int64), is_known=False
)
