"""The counts that the ETL would give an impression at any minute, kept up as events arrive.

An export and the observed events may tell of the same minutes: a new model's logs hold what the
service saw yesterday. So of each count the larger holds, and nothing counts twice.
"""

import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.definitions import MIX_DETAILS, MIX_SIGNALS, count
from bigfair.signals.facts import PAGE, CountFeatures, Counts, OwnCounts, on_this_kind_of_page
from bigfair.signals.live.events import Event, Receipt
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.tallies import MinuteTally, Tallies, look_up, mask_of, totals_of, weighted
from bigfair.signals.totals import (
    IN_OUR_LISTS,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    ON_ARTICLE_PAGES,
    REMEMBERED_DAYS,
    UNLABELLED_VIEW,
    VIEW,
    Totals,
    growth,
)

_DIGITS_THAT_SUMS_SHARE = 6  # when they add the same events in another order


@dataclass(frozen=True, eq=False)
class CountTable:
    keys: Array  # sorted
    sums: Array  # [keys, kinds, half-lives]
    age_hours: Array
    shares: Array | None = None  # of all events that `sums` hold, if that is not all

    def elsewhere(self) -> "CountTable":
        """Without the views and clicks of our own lists."""
        [ours] = look_up(self.keys ^ mask_of(IN_OUR_LISTS), self.keys, self.sums)
        if not ours.any():
            return self
        shares = (1 - ours / self.sums.clip(1e-300)).round(_DIGITS_THAT_SUMS_SHARE).clip(0)
        kept = (self.sums * shares).any((1, 2))
        sums, ages = (self.sums * shares)[kept], self.age_hours[kept]
        return CountTable(self.keys[kept], sums, ages, shares[kept])

    def past(self, keys: Array, own: Array) -> CountFeatures:
        """`own` has each candidate's `ReaderVisit.figures_of`."""
        sums, age_hours = look_up(keys, self.keys, self.sums, self.age_hours)
        return CountFeatures(sums, age_hours, OwnCounts(*own.T))

    def with_audiences(
        self, past: CountFeatures, keys: Array, masks: Mapping[str, Array], is_on_article: Array
    ) -> CountFeatures:
        """`masks` has each candidate's for each segment, and is 0 where the value is not known."""
        within = {}
        for context, mask in {PAGE: np.int64(mask_of(ON_ARTICLE_PAGES)), **masks}.items():
            [sums] = look_up(keys ^ mask, self.keys, self.sums)
            if self.shares is not None:  # Our lists are not counted apart within an audience.
                sums *= look_up(keys, self.keys, self.shares)[0]
            if context == PAGE:
                sums = on_this_kind_of_page(past.sums, sums, is_on_article)
            sums[mask == 0] = np.nan
            within[context] = Counts(sums)
        return replace(past, within=within)

    def mix_inputs(self, past: CountFeatures) -> Array:
        has_details = np.ones(len(past.sums), np.float16)
        return np.column_stack([*count([*MIX_SIGNALS, *MIX_DETAILS], past).values(), has_details])

    def views(self, keys: Array) -> Array:
        """Faded by the usual half-life."""
        [sums] = look_up(keys, self.keys, self.sums[:, :, 0])
        views: Array = sums[:, VIEW] + sums[:, UNLABELLED_VIEW]
        return views

    def hours_since_first_view(self, keys: Array) -> Array:
        """Infinite for an article that nobody has seen."""
        [hours] = look_up(keys, self.keys, self.age_hours, missing=np.inf)
        return hours


NO_COUNTS = CountTable(np.zeros(0, np.int64), Totals.joined([]).sums, np.zeros(0))


class PopularityCounter:
    def __init__(
        self,
        exported: Tallies,
        delay: int,
        observed: Observations,
        view_weights: PositionEffect | None = None,
    ) -> None:
        """`delay` is in seconds."""
        self.exported, self.observed = exported, observed
        self.delay, self.view_weights = delay, view_weights
        observed.change_delay(delay)
        self.changes = 0  # how often events have changed the counts of their own moment
        # What is worked out so far, so that a request adds only the minutes since the last one.
        self._summed: dict[int, tuple[int, Totals]] = {}  # for each day, up to which minute
        self._midnight: tuple[int, Totals] | None = None
        self._table: tuple[int, CountTable] | None = None
        self._newest: tuple[int, int | None] | None = None

    def observe(
        self,
        events: Iterable[Event],
        now: int,
        unknown: Container[str] = (),
        arrived: Iterable[int] = (),
    ) -> Receipt:
        """`now` is in microseconds. `Observations.record` explains the rest."""
        with self.observed.lock:
            was_empty = not self.observed.tallies.open_days
            by_minute, receipt = self.observed.record(events, now, unknown, arrived)
            summed = {m: self._reports_of(m) for m in by_minute if self._is_summed(m)}
            for minute, tally in by_minute.items():
                self.observed.tallies.add(minute, tally)
            self._take_in_late(summed)
            if by_minute and (was_empty or min(by_minute) < now // MICROSECONDS_PER_MINUTE):
                self.changes += 1
            if by_minute and self._newest and min(by_minute) < self._newest[0]:
                self._newest = None
            if self.observed.tallies.close_old_days(self.view_weights):
                self._summed.clear()
                self._midnight = self._table = None
        return receipt

    def counts_at(self, minute: int) -> CountTable:
        """The counts from the reports of all earlier minutes that are remembered."""
        if (ready := self._table) and ready[0] == minute:
            return ready[1]
        day, of_the_day = divmod(minute, MINUTES_PER_DAY)
        with self.observed.lock:
            totals = Totals.joined([self._at_midnight(day), self._open_minutes(day, minute)])
            age_hours = (of_the_day - totals.first_minute) / 60
            table = CountTable(totals.keys, totals.sums / growth(of_the_day), age_hours)
            self._table = minute, table
        return table

    def newest_minute(self) -> int | None:
        """The minute of the newest event. It waits for no lock."""
        newest = max(map(max, filter(None, self._open_days())), default=None)
        return None if newest is None else newest - self.delay // 60

    def newest_report_before(self, minute: int) -> int | None:
        if (known := self._newest) and known[0] == minute:
            return known[1]
        with self.observed.lock:
            newest = max((m for day in self._open_days() for m in day if m < minute), default=None)
            self._newest = minute, newest
        return newest

    def _open_days(self) -> list[dict[int, MinuteTally]]:
        return [*self.exported.open_days.values(), *self.observed.tallies.open_days.values()]

    def _reports_of(self, minute: int) -> MinuteTally:
        observed = weighted(self.observed.tallies.at(minute), self.view_weights)
        return observed.joined(self.exported.at(minute), np.maximum)

    def _is_summed(self, minute: int) -> bool:
        return (day := minute // MINUTES_PER_DAY) in self._summed and minute < self._summed[day][0]

    def _take_in_late(self, before: dict[int, MinuteTally]) -> None:
        """Add what some minutes have gained since they were summed."""
        for day, minutes in itertools.groupby(sorted(before), lambda m: m // MINUTES_PER_DAY):
            gained = {m: self._reports_of(m).joined(before[m], np.subtract) for m in minutes}
            until, totals = self._summed[day]
            self._summed[day] = until, Totals.joined([totals, totals_of(gained)])
            self._table = None
            if self._midnight and self._midnight[0] > day:
                self._midnight = None

    def _at_midnight(self, day: int) -> Totals:
        if not self._midnight or self._midnight[0] != day:
            remembered = range(day - REMEMBERED_DAYS, day)
            for forgotten in self._summed.keys() - {*remembered, day}:
                del self._summed[forgotten]
            faded = [self._whole_day(each).days_later(day - each) for each in remembered]
            self._midnight = day, Totals.joined(faded)
        return self._midnight[1]

    def _whole_day(self, day: int) -> Totals:
        sources = (self.exported.closed_days, self.observed.tallies.closed_days)
        closed = [source[day] for source in sources if day in source]
        still_open = self._open_minutes(day, until=(day + 1) * MINUTES_PER_DAY)
        return Totals.joined([still_open, *closed], np.maximum)

    def _open_minutes(self, day: int, until: int) -> Totals:
        first, earlier = day * MINUTES_PER_DAY, []
        if day in self._summed and self._summed[day][0] <= until:
            first, earlier = self._summed[day][0], [self._summed[day][1]]
        sources = (self.exported.open_days, self.observed.tallies.open_days)
        minutes = {m for source in sources for m in source.get(day, ()) if first <= m < until}
        fresh = totals_of({minute: self._reports_of(minute) for minute in sorted(minutes)})
        self._summed[day] = until, Totals.joined([*earlier, fresh])
        return self._summed[day][1]
