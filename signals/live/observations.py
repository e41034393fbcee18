"""All that is kept of observed events. It belongs to no model, so it survives a change of model."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bigfair.core.hashing import key_of, reader_key
from bigfair.core.process import fork_safe_lock
from bigfair.core.ragged import HISTORY_LIMIT, Array
from bigfair.signals.facts import NOT_KNOWN, NOT_MET, VISIT_MICROSECONDS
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
)
from bigfair.signals.live.rates import ClickRates, View
from bigfair.signals.live.tallies import MinuteTally, Tallies, cell_of, look_up, placed_cell
from bigfair.signals.totals import (
    CLICK,
    KINDS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MOST_OF_A_READER,
    UNLABELLED_VIEW,
    USUAL_DELAY_SECONDS,
    VIEW,
)
from bigfair.store.migrations import snapshot_with_visits

Report = tuple[int, int]  # a cell, and its event's time in microseconds

_MINUTES_THAT_A_CLOCK_MAY_ERR = 60
MINUTES_THAT_AN_IMPRESSION_LASTS = 360  # As in the ETL, the same id then begins a new one.
_SHARE_FOR_UNKNOWN_IDS = 0.25
_FIRST_SOUND_TIME = 10**14  # in 1973. An unset clock counts up from 1970.
# Among a reader's reports, this kind records a view's audience, for a click that is sent later.
_AUDIENCE = UNLABELLED_VIEW
_DAY_BITS = 15  # the last of a visit's key. The reader's come before.
_ANY_UNKNOWN_ID = cell_of(0, VIEW)  # which shows that events still come

key_of_article = lru_cache(2**15)(key_of)


class ReaderVisit(NamedTuple):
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
        return self._replace(keys=self.keys[kept], figures=self.figures[kept])

    def figures_of(self, keys: Array) -> Array:
        """[keys, the fields of `OwnCounts`]"""
        missing = NOT_MET if self.is_known else NOT_KNOWN
        return look_up(keys, self.keys, self.figures, missing=missing)[0]


NO_VISIT = ReaderVisit(np.zeros(0, np.int64), np.zeros((0, 5)), np.zeros(0, np.int64), False)


class _Arrival:
    """An event on its way into the counts. Each step of `Observations.record` may take from it."""

    def __init__(self, event: Event, now: int) -> None:
        self.event, self.key, self.time = event, key_of_article(event.news_id), event.microseconds
        self.kinds = [VIEW, CLICK] if event.clicked else [VIEW]  # of the reports that it adds
        self.masks: list[int] = []  # of the audiences that they count for
        self.is_lone_click = bool(event.clicked and event.user_id and not event.impression_id)
        self.is_late = False
        self.outcome = TOO_OLD if self.time < _FIRST_SOUND_TIME else TAKEN
        if self.time > now + _MINUTES_THAT_A_CLOCK_MAY_ERR * MICROSECONDS_PER_MINUTE:
            self.outcome = IN_THE_FUTURE

    def sighting(self) -> Sighting:
        event, had_its_view = self.event, len(self.kinds) == 1
        return Sighting(self.key, self.time, not event.user_id, event.clicked, had_its_view)

    def view(self, category: int) -> View:
        event, is_view, is_click = self.event, VIEW in self.kinds, CLICK in self.kinds
        age = math.nan if event.published is None else self.time - event.published
        hours, position = age / MICROSECONDS_PER_HOUR, event.position or 0
        return View(self.key, category, hours, position, event.is_ours, is_view, is_click)

    def reports(self) -> list[Report]:
        keys, position = [self.key ^ mask for mask in self.masks], self.event.position
        reports = [(cell_of(key, kind), self.time) for kind in self.kinds for key in keys]
        if position and VIEW in self.kinds:
            reports += [(placed_cell(key, position), self.time) for key in keys]
        return reports


class Observations:
    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.delay = USUAL_DELAY_SECONDS  # from an event to its report
        self.tallies = Tallies()
        self.rates = ClickRates()
        self.hourly = HourlyCounts()
        self._impressions = RecentReports("impressions")  # by the minute, to know a repeat
        self._visits = RecentReports("reader_days")  # for each reader and day
        # Those that release 0.3.0 stored, under keys that cannot be told from a reader's key.
        self._earlier_visits = RecentReports("visits")
        # For each id that has no article yet. Requests never pay for these.
        self.waiting = RecentReports("waiting", _SHARE_FOR_UNKNOWN_IDS)
        self._audiences = Audiences()
        self._first_views = FirstViews()
        self._logged_out = LoggedOutClicks()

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
        arrivals = [_Arrival(event, now) for event in events]
        sound = [each for each in arrivals if each.outcome == TAKEN]
        # Late events are still joined and told from repeats, since a service logs them.
        self._mark_late(sound)
        fresh = self._without_repeats(each for each in sound if not each.is_lone_click)
        self._apply_limits(fresh)
        # A lone click must find the views that came with it.
        for click in sorted((e for e in sound if e.is_lone_click), key=lambda each: each.time):
            if self._join_to_its_view(click):
                self._apply_limits([click])
                fresh.append(click)
        counted = [each for each in fresh if each.kinds and not each.is_late]
        self.rates.hear(
            (_reader_of(each.event.user_id), each.view(category))
            for each in counted
            if (category := each.event.category) is not None
        )
        by_minute: dict[int, list[int]] = defaultdict(list)
        for cell, time in self._due(counted, unknown, arrived):
            by_minute[self._report_minute(time)].append(cell)
        first = self.tallies.first_open_minute
        tallies = {m: MinuteTally.of(cells) for m, cells in by_minute.items() if m >= first}
        outcomes = (LATE.get(e.outcome, e.outcome) if e.is_late else e.outcome for e in arrivals)
        return tallies, Receipt.of(bytes(outcomes))

    def _report_minute(self, microseconds: int) -> int:
        return (microseconds + self.delay * 10**6) // MICROSECONDS_PER_MINUTE

    def _mark_late(self, arrivals: list[_Arrival]) -> None:
        """Those of a day that is closed, and those whose date cannot be right."""
        first = self.tallies.first_open_minute
        for each in arrivals:
            each.is_late = self._report_minute(each.time) < first
        others = [each for each in arrivals if not each.is_late]
        dates = [(each.key, each.time // MICROSECONDS_PER_MINUTE) for each in others]
        for each in itertools.compress(others, self._first_views.are_misdated(dates)):
            each.is_late = True

    def _without_repeats(self, arrivals: Iterable[_Arrival]) -> list[_Arrival]:
        by_impression, fresh = defaultdict(list), []
        for each in arrivals:
            by_impression[each.event.user_id, each.event.impression_id].append(each)
        for (user_id, impression_id), own in by_impression.items():
            if impression_id:
                self._drop_known_reports(key_of(f"{user_id or ''}\0{impression_id}"), own)
            fresh += [each for each in own if each.kinds]
        for each in fresh:
            each.masks = self._audiences.masks_for(each.event)
        return fresh

    def _drop_known_reports(self, impression: int, arrivals: list[_Arrival]) -> None:
        known, new = defaultdict[int, list[int]](list), []  # each cell's minutes
        for cell, minute in self._impressions.of(impression).tolist():
            known[cell].append(minute)
        for each in arrivals:
            minute = each.time // MICROSECONDS_PER_MINUTE
            each.kinds = _new_kinds(each, minute, known)
            each.outcome = TAKEN if each.kinds else REPEATED
            for cell in (cell_of(each.key, kind) for kind in each.kinds):
                known[cell].append(minute)
                new.append((cell, minute))
        if new:
            self._impressions.add(impression, new)

    def _join_to_its_view(self, click: _Arrival) -> bool:
        """As in the ETL, to its reader's latest of the article, if any. Returns whether it counts."""
        time, user_id = click.time, str(click.event.user_id)
        since = time - MINUTES_THAT_AN_IMPRESSION_LASTS * MICROSECONDS_PER_MINUTE
        days = {each // MICROSECONDS_PER_DAY for each in (since, time)}
        cells, times = np.concatenate([self._reports_of(user_id, day) for day in days]).T
        views = times[(cells == cell_of(click.key, VIEW)) & (times >= since) & (times <= time)]
        clicks = times[cells == cell_of(click.key, CLICK)]
        # A view with a click at its own instant came as one event, and so does this one.
        if not len(views) or (viewed := views.max()) in clicks:
            click.masks = self._audiences.masks_for(click.event)
        elif (clicks > viewed).any():
            click.outcome = REPEATED if time in clicks else JOINED
            return False
        else:
            masks = cells[(times == viewed) & (cells % len(KINDS) == _AUDIENCE)] // len(KINDS)
            click.outcome, click.kinds, click.masks = JOINED, [CLICK], sorted({0, *masks.tolist()})
        return True

    def _apply_limits(self, arrivals: list[_Arrival]) -> None:
        """Note each reader's reports, and leave each event those that are within the limits."""
        admitted = self._logged_out.admitted([each.sighting() for each in arrivals])
        by_visit = defaultdict(list)
        for each, is_admitted in zip(arrivals, admitted, strict=True):
            self.hourly.add(each.event, VIEW in each.kinds, CLICK in each.kinds)
            if each.event.user_id:
                by_visit[each.event.user_id, each.time // MICROSECONDS_PER_DAY].append(each)
            elif not is_admitted:
                each.kinds = []
        for visit, own in by_visit.items():
            so_far = Counter(self._reports_of(*visit)[:, 0].tolist())
            reports = []
            noted = set()
            for each in own:
                cells = [cell_of(each.key, kind) for kind in each.kinds]
                reports += [(cell, each.time) for cell in cells]
                if each.time not in noted:
                    noted.add(each.time)
                    reports += [(cell_of(mask, _AUDIENCE), each.time) for mask in each.masks[1:]]
                for cell in cells:
                    so_far[cell] += 1
                    if so_far[cell] > MOST_OF_A_READER[kind := cell % len(KINDS)]:
                        each.kinds.remove(kind)
            self._visits.add(_visit_key(*visit), reports)

    def _due(
        self, arrivals: list[_Arrival], unknown: Container[str], arrived: Iterable[int]
    ) -> list[Report]:
        """The reports that count now. An unknown id's wait, until there are too many to be junk."""
        due = [report for key in arrived for report in self.waiting.pop(key).tolist()]
        by_article: dict[tuple[str, int], list[Report]] = defaultdict(list)
        for each in arrivals:
            by_article[each.event.news_id, each.key] += each.reports()
        for (news_id, key), own in by_article.items():
            if news_id in unknown and len(self.waiting.of(key)) + len(own) <= MOST_REPORTS_OF_ONE:
                self.waiting.add(key, own)
                due += [(_ANY_UNKNOWN_ID, time) for _, time in own]
            else:
                self._first_views.note(key, min(time for _, time in own))
                due += [*self.waiting.pop(key).tolist(), *own]
        return due

    def visit(self, user_id: str | None, now: int) -> ReaderVisit:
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
        reports = self._visits.of(_visit_key(user_id, day))
        earlier = self._earlier_visits.of(key_of(f"{day}\0{user_id}"))
        return np.concatenate([earlier, reports]) if len(earlier) else reports

    def merge(self, visitor_id: str, user_id: str) -> None:
        """The visitor's latest views, and what they have done in this visit, become the account's."""
        with self.lock:
            self.rates.readers.move(_short(reader_key(visitor_id)), _short(reader_key(user_id)))
            # The days of the events, and not of the clock, so that a replay is merged too.
            for day in {each + back for each in self.tallies.open_days for back in (-1, 0)}:
                self._visits.move(_visit_key(visitor_id, day), _visit_key(user_id, day))

    def forget(self, readers: Collection[str]) -> None:
        """All that is kept of the readers with these `reader_key`s. Articles' counts stay."""
        with self.lock:
            keys = self._visits.keys()
            self._earlier_visits = RecentReports("visits")
            for key in keys[np.isin(keys >> _DAY_BITS, list(map(_short, readers)))].tolist():
                self._visits.pop(key)
            for reader in readers:
                self.rates.readers.pop(_short(reader))

    def to_arrays(self) -> dict[str, Array]:
        arrays = self.tallies.to_arrays() | self.rates.to_arrays()
        for part in self._parts():
            arrays |= part.to_arrays()
        return arrays | {"delay": np.array([self.delay])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Observations":
        observed = cls()
        whole = {**observed.to_arrays(), **snapshot_with_visits(arrays)}  # Older ones lack parts.
        observed.delay = int(arrays["delay"][0])
        observed.tallies = Tallies.from_arrays(arrays)
        observed.rates.start_from(arrays)
        for part in observed._parts():
            part.load(whole)
        return observed

    def _parts(self) -> list[Any]:
        """Those that are stored with `to_arrays`, and restored with `load`."""
        of_readers = self._impressions, self._visits, self._earlier_visits, self.rates.readers
        limits = self.waiting, self._audiences, self._first_views, self._logged_out
        return [*of_readers, *limits, self.hourly]


def _new_kinds(arrival: _Arrival, minute: int, known: Mapping[int, list[int]]) -> list[int]:
    """A view that comes again as a click adds only the click, however late it comes."""

    def is_near(cell: int) -> bool:
        return any(abs(minute - m) <= MINUTES_THAT_AN_IMPRESSION_LASTS for m in known[cell])

    view, kinds = cell_of(arrival.key, VIEW), arrival.kinds
    if CLICK in kinds and min(known.get(view, [minute])) < minute:
        views = (cell for cell in known if cell % len(KINDS) == VIEW)
        if not any(map(is_near, views)):  # If one is, the id has begun another impression.
            kinds = [CLICK]
    return [k for k in kinds if (cell := cell_of(arrival.key, k)) not in known or not is_near(cell)]


def _reader_of(user_id: str | None) -> int | None:
    return _short(reader_key(user_id)) if user_id else None


def _visit_key(user_id: str, day: int) -> int:
    return _short(reader_key(user_id)) << _DAY_BITS | day % (1 << _DAY_BITS)


def _short(reader: str) -> int:
    return int(reader[:12], 16)
