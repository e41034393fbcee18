"""Replay a day's reports minute by minute, and let each of a part's impressions look."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array, Ragged
from bigfair.signals.definitions import (
    MIX_DETAILS,
    MIX_SIGNALS,
    count,
    counted_signals,
    counted_within,
)
from bigfair.signals.facts import PAGE, Counts, Own, Past, on_this_kind_of_page
from bigfair.signals.reports import NO_AUDIENCE, Reports, audiences_in, key_within, parts_of_key
from bigfair.signals.totals import (
    EVERYONE,
    GROWTH_IN_A_DAY,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    ON_ARTICLE_PAGES,
    Totals,
)
from bigfair.signals.visits import PartEvents, Visits
from bigfair.store.location import Location
from bigfair.store.manifest import Part


class DayReplay:
    def __init__(self, reports: Reports, midnight: Totals) -> None:
        self._reports, self._keys = reports, pa.array(midnight.keys)
        self._report_rows = self._rows_of(reports.keys)
        self._report_audiences = parts_of_key(reports.keys)[0]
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
        past = Past(
            sums=self._replay(shown, minutes, np.full(len(shown), EVERYONE)),
            age_hours=age_minutes.clip(0) / 60,
            # A sampled non-click is never one of its reader's clicks, which would give it away.
            own=Own.unknown(len(shown.values)) if is_sampled else visits.own(delay),
        )
        found = count([*MIX_SIGNALS, *MIX_DETAILS], past)
        found |= count(counted_signals((), is_sampled), past)
        for context, audiences in ({} if is_sampled else audiences_in(location, part)).items():
            if context == PAGE:
                sums = self._replay(shown, minutes, np.full(len(shown), ON_ARTICLE_PAGES))
                is_on_article = (audiences == ON_ARTICLE_PAGES)[shown.rows]
                sums = on_this_kind_of_page(past.sums, sums, is_on_article)
            else:
                sums = self._replay(shown, minutes, audiences)
                sums[(audiences == NO_AUDIENCE)[shown.rows]] = np.nan
            within = replace(past, within={context: Counts(sums)})
            found |= count(counted_within(context), within)
        return found, visits.recent_clicks()

    def _rows_of(self, keys: Array) -> Array:
        rows = pc.index_in(keys.astype(np.int64), self._keys).fill_null(len(self._keys))
        return rows.to_numpy()  # type: ignore[no-any-return]

    def _replay(self, shown: Ragged, minutes: Array, audiences: Array) -> Array:
        """[candidates, kinds, half-lives]: what each found as its impression's minute began."""
        rows = self._rows_of(key_within(audiences[shown.rows], shown.values))
        matter = np.isin(self._report_audiences, np.unique(audiences))
        reported, _, kinds, counts = (column[matter] for column in self._reports)
        report_rows, sums = self._report_rows[matter], self._sums.copy()
        ends = np.searchsorted(reported, np.arange(MINUTES_PER_DAY + 1, dtype=reported.dtype))
        order = np.argsort(minutes)
        places = Ragged(np.arange(len(rows)), shown.lengths).take(order)
        bounds = np.append(places.starts, len(places.values))
        looks = bounds[np.searchsorted(minutes[order], np.arange(MINUTES_PER_DAY + 1))]
        found = np.zeros((len(rows), *sums.shape[1:]), np.float32)
        for minute, (first, last) in enumerate(itertools.pairwise(looks)):
            if first < last:
                looking = places.values[first:last]
                found[looking] = sums[rows[looking]] / GROWTH_IN_A_DAY[minute]
            if (told := slice(ends[minute], ends[minute + 1])).start < told.stop:
                sums[report_rows[told], kinds[told]] += counts[told, None] * GROWTH_IN_A_DAY[minute]
        return found
