"""The counts that the ETL would give an impression at any minute, kept up as events arrive.

An export and the observed events may tell of the same minutes: a new model's logs hold what the
service saw yesterday. So of each count the larger holds, and nothing counts twice.
"""

import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.definitions import MIX_DETAILS, MIX_SIGNALS, count, mix_inputs
from bigfair.signals.facts import (
    PAGE,
    CountFeatures,
    Counts,
    OwnCounts,
    on_this_kind_of_page,
)
from bigfair.signals.live.events import Event, Receipt
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.tallies import (
    NOTHING,
    MinuteTally,
    Tallies,
    look_up,
    mask_of,
    totals_of,
    weighted,
)
from bigfair.signals.totals import (
    HALF_LIVES,
    IN_OUR_LISTS,
    KINDS,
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
        signals = np.array(list(count([*MIX_SIGNALS, *MIX_DETAILS], past).values())).T
        basic, details = signals[:, : len(MIX_SIGNALS)], signals[:, len(MIX_SIGNALS) :]
        return mix_inputs(basic, details)

    def views(self, keys: Array) -> Array:
        """Faded by the usual half-life."""
        [sums] = look_up(keys, self.keys, self.sums[:, :, 0])
        views: Array = sums[:, VIEW] + sums[:, UNLABELLED_VIEW]
        return views

    def hours_since_first_view(self, keys: Array) -> Array:
        """Infinite for an article that nobody has seen."""
        [hours] = look_up(keys, self.keys, self.age_hours, missing=np.inf)
        return hours


NO_COUNTS = CountTable(
    np.zeros(0, np.int64), np.zeros((0, len(KINDS), len(HALF_LIVES))), np.zeros(0)
)


class PopularityCounter:
    def __init__(
        self,
        exported: Tallies,
        delay: int,
        observed: Observations,
        view_weights: PositionEffect | None = None,
    ) -> None:
        """`delay` is in seconds."""
        self.exported = exported
        self.delay = delay
        self.observed = observed
        self.view_weights = view_weights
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
            added: dict[int, MinuteTally] = {}
            for minute, tally in by_minute.items():
                is_exported = self.exported.at(minute) is not NOTHING
                before = self._reports_of(minute) if is_exported else NOTHING
                self.observed.tallies.add(minute, tally)
                after = (
                    self._reports_of(minute) if is_exported else weighted(tally, self.view_weights)
                )
                added[minute] = after.joined(-before)
            self._take_in_late(added)
            if by_minute and (was_empty or min(by_minute) < now // MICROSECONDS_PER_MINUTE):
                self.changes += 1
            if self._newest and min(by_minute, default=sys.maxsize) < self._newest[0]:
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
        days = (*self.exported.open_days.values(), *self.observed.tallies.open_days.values())
        newest = max(map(max, filter(None, days)), default=None)
        return None if newest is None else newest - self.delay // 60

    def newest_report_before(self, minute: int) -> int | None:
        if (known := self._newest) and known[0] == minute:
            return known[1]
        with self.observed.lock:
            days = (*self.exported.open_days.values(), *self.observed.tallies.open_days.values())
            newest = max((each for day in days for each in day if each < minute), default=None)
            self._newest = minute, newest
        return newest

    def _reports_of(self, minute: int) -> MinuteTally:
        observed = weighted(self.observed.tallies.at(minute), self.view_weights)
        return observed.joined(self.exported.at(minute), np.maximum)

    def _take_in_late(self, added: dict[int, MinuteTally]) -> None:
        """Add the reports of minutes that have been summed already."""
        for day, (until, totals) in self._summed.items():
            late = {m: each for m, each in added.items() if day * MINUTES_PER_DAY <= m < until}
            if late:
                self._summed[day] = until, Totals.joined([totals, totals_of(late)])
                self._table = None
                if self._midnight and self._midnight[0] > day:
                    self._midnight = None

    def _at_midnight(self, day: int) -> Totals:
        if not self._midnight or self._midnight[0] != day:
            remembered = range(day - REMEMBERED_DAYS, day)
            self._summed = {
                each: summed
                for each, summed in self._summed.items()
                if each in remembered or each == day
            }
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
