"""Replaying a day's reports minute by minute, to give each impression the counts of its time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array, Ragged
from bigfair.signals.definitions import (
    MIX_DETAILS,
    MIX_SIGNALS,
    Signal,
    count,
    counted_signals,
    counted_within,
)
from bigfair.signals.facts import PAGE, CountFeatures, Counts, OwnCounts, on_this_kind_of_page
from bigfair.signals.reports import NO_AUDIENCE, Reports, audiences_in, key_within, parts_of_key
from bigfair.signals.totals import (
    EVERYONE,
    GROWTH_IN_A_DAY,
    HALF_LIVES,
    KINDS,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    ON_ARTICLE_PAGES,
    Totals,
)
from bigfair.signals.visits import PartEvents, Visits
from bigfair.store.location import Location
from bigfair.store.manifest import Part

_CANDIDATES_AT_ONCE = 8_192  # so that all the steps of their signals fit the processor's cache


class DayReplay:
    def __init__(self, reports: Reports, midnight: Totals) -> None:
        self._keys = pa.array(midnight.keys)
        cells = self._rows_of(reports.keys).astype(np.int64) * len(KINDS) + reports.kinds
        self._reports = reports.minutes, cells, reports.counts
        self._report_audiences = parts_of_key(reports.keys)[0].astype(np.int32)
        # One more row stands for all that nobody has seen.
        self._sums = np.append(midnight.sums, np.zeros((1, *midnight.sums.shape[1:])), axis=0)
        self._first_minute = np.append(midnight.first_minute, MINUTES_PER_DAY)

    def signals_of(
        self, location: Location, part: Part, parts: Sequence[Part], delay: int, is_sampled: bool
    ) -> tuple[dict[str, Array], Ragged]:
        """Each counted signal by candidate, and each impression's recent clicks."""
        events = PartEvents.read(location, part)
        visits, shown = Visits(location, events, parts), events.shown
        minutes = events.began // MICROSECONDS_PER_MINUTE
        age_minutes = minutes[shown.rows] - self._first_minute[self._rows_of(shown.values)]
        past = CountFeatures(
            sums=self._replay(shown, minutes, np.full(len(shown), EVERYONE)),
            age_hours=age_minutes.clip(0) / 60,
            # A sampled non-click is never one of its reader's clicks, which would give it away.
            own=OwnCounts.unknown(len(shown.values)) if is_sampled else visits.own(delay),
        )
        usual = [*MIX_SIGNALS, *MIX_DETAILS, *counted_signals((), is_sampled)]
        found = _count_in_blocks(list(dict.fromkeys(usual)), past)
        for context, audiences in ({} if is_sampled else audiences_in(location, part)).items():
            if context == PAGE:
                sums = self._replay(shown, minutes, np.full(len(shown), ON_ARTICLE_PAGES))
                is_on_article = (audiences == ON_ARTICLE_PAGES)[shown.rows]
                sums = on_this_kind_of_page(past.sums, sums, is_on_article)
            else:
                sums = self._replay(shown, minutes, audiences)
                sums[(audiences == NO_AUDIENCE)[shown.rows]] = np.nan
            within = replace(past, within={context: Counts(sums)})
            found |= _count_in_blocks(counted_within(context), within)
        return found, visits.recent_clicks()

    def _rows_of(self, keys: Array) -> Array:
        rows = pc.index_in(keys.astype(np.int64), self._keys).fill_null(len(self._keys))
        return rows.to_numpy()  # type: ignore[no-any-return]

    def _replay(self, shown: Ragged, minutes: Array, audiences: Array) -> Array:
        """[candidates, kinds, half-lives]: what each found as its impression's minute began."""
        rows = self._rows_of(key_within(audiences[shown.rows], shown.values))
        wanted = np.isin(self._report_audiences, np.unique(audiences))
        reported, cells, counts = (column[wanted] for column in self._reports)
        sums = self._sums.copy()
        by_cell = sums.reshape(-1, len(HALF_LIVES))
        ends = np.searchsorted(reported, np.arange(MINUTES_PER_DAY + 1, dtype=reported.dtype))
        order = np.argsort(minutes)
        places = Ragged(np.arange(len(rows)), shown.lengths).take(order)
        bounds = np.append(places.starts, len(places.values))
        bounds_by_minute = bounds[np.searchsorted(minutes[order], np.arange(MINUTES_PER_DAY + 1))]
        found = np.zeros((len(rows), *sums.shape[1:]), np.float32)
        # `take` is several times as fast as an index.
        for minute in np.flatnonzero(np.diff(bounds_by_minute) + np.diff(ends)).tolist():
            first, last = bounds_by_minute[minute : minute + 2]
            if first < last:
                candidates_now = places.values[first:last]
                found[candidates_now] = sums.take(rows[candidates_now], 0) / GROWTH_IN_A_DAY[minute]
            if (reports_now := slice(ends[minute], ends[minute + 1])).start < reports_now.stop:
                added = np.multiply.outer(GROWTH_IN_A_DAY[minute], counts[reports_now]).T
                by_cell[cells[reports_now]] = by_cell.take(cells[reports_now], 0) + added
        return found


def _count_in_blocks(
    signals: Sequence[Signal[CountFeatures]], past: CountFeatures
) -> dict[str, Array]:
    found = np.empty((len(signals), len(past.sums)), np.float16)
    for start in range(0, len(past.sums), _CANDIDATES_AT_ONCE):
        some = slice(start, start + _CANDIDATES_AT_ONCE)
        # In Fortran's order NumPy loops over the candidates, and not over three half-lives.
        block = CountFeatures(
            np.asfortranarray(past.sums[some]),
            past.age_hours[some],
            OwnCounts(*(each[some] for each in vars(past.own).values())),
            {name: Counts(each.sums[some]) for name, each in past.within.items()},
        )
        found[:, some] = list(count(signals, block).values())
    return dict(zip((signal.name for signal in signals), found, strict=True))
