"""A dataset's events, replayed to give each impression the counts of its time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import HISTORY_LIMIT, Array, Ragged, ranges
from bigfair.signals.definitions import (
    MIX_DETAILS,
    MIX_SIGNALS,
    Signal,
    count,
    counted_signals,
    counted_within,
)
from bigfair.signals.facts import (
    NOT_KNOWN,
    NOT_MET,
    PAGE,
    VISIT_MICROSECONDS,
    CountFeatures,
    Counts,
    OwnCounts,
    on_this_kind_of_page,
)
from bigfair.signals.totals import (
    ARTICLE_BITS,
    CLICK,
    EVERYONE,
    GROWTH_IN_A_DAY,
    HALF_LIVES,
    KINDS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_VALUES,
    ON_ARTICLE_PAGES,
    VIEW,
    Reports,
    Totals,
    audience_of,
    key_within,
    parts_of_key,
)
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part

NO_AUDIENCE = -1

_TIME_BITS = 37  # which hold a day's microseconds
_CANDIDATES_AT_ONCE = 8_192  # so that all the steps of their signals fit the processor's cache


class EventArrays(NamedTuple):
    """Views, or clicks. Times are microseconds from the midnight that began the part's day."""

    rows: Array  # each one's impression
    news: Array
    times: Array


class PartEvents:
    """One part's views and clicks. `user_ids`, `began` and `labelled` are by impression."""

    def __init__(self, location: Location, part: Part) -> None:
        self.location, self.part = location, part
        columns = ["user_id", "time", "candidates", "labels"]
        table = tables.read_table(location, part.impressions, columns)
        shown, labels = (Ragged.from_arrow(table[name]) for name in ("candidates", "labels"))
        self.user_ids, self.shown, self.labelled = table["user_id"], shown, labels.lengths > 0
        midnight = part.day_number * MICROSECONDS_PER_DAY
        self.began: Array = table["time"].cast(pa.int64()).to_numpy() - midnight
        # Each click's place among the views.
        self.clicked = clicked = ranges(shown.starts, labels.lengths)[labels.values > 0]
        viewed_at = self.began[shown.rows]
        clicked_at = viewed_at[clicked]
        if part.waits:
            waits = Ragged.from_bytes(tables.read_table(location, part.waits)["waits"], np.int64)
            viewed_at += waits.values[::2]
            clicked_at += waits.values[1::2][clicked]
        self.views = EventArrays(shown.rows, shown.values, viewed_at)
        self.clicks = EventArrays(shown.rows[clicked], shown.values[clicked], clicked_at)

    def view_weights(self, weights: PositionEffect | None) -> Array | None:
        """What each view counts for, or None if all count alike."""
        if not (weights and self.part.positions):
            return None
        positions = tables.read_table(self.location, self.part.positions, ["positions"])[0]
        return weights.at(Ragged.from_arrow(positions).values)

    def audiences(self) -> dict[str, Array]:
        """For each context that the part has, each impression's audience or `NO_AUDIENCE`."""
        audiences, part = {}, self.part
        if part.pages:
            pages = tables.read_table(self.location, part.pages)["page"].fill_null("").to_numpy()
            audiences[PAGE] = np.where(pages != "", ON_ARTICLE_PAGES, NO_AUDIENCE)
        table = tables.read_table(self.location, part.segments) if part.segments else pa.table({})
        for name in table.column_names:
            encoded = table[name].combine_chunks().dictionary_encode()
            if len(values := encoded.dictionary.to_pylist()) <= MOST_VALUES:
                numbers = np.array([*(audience_of(name, each) for each in values), NO_AUDIENCE])
                audiences[name] = numbers[encoded.indices.fill_null(-1).to_numpy()]
        return audiences


class ReaderEvents(NamedTuple):
    """The views, or the clicks, of a part's readers in all parts of its day."""

    pairs: Array  # a reader and an article
    times: Array
    places: Array  # among the part's own, or -1 for another part's

    def beyond(self, most: int) -> Array:
        """The places of the events after their pair's first `most`, which add nothing to counts."""
        pairs = np.sort(self.pairs)
        many = np.flatnonzero(np.isin(self.pairs, pairs[most:][pairs[most:] == pairs[:-most]]))
        order = many[np.lexsort((self.times[many], self.pairs[many]))]
        pairs = self.pairs[order]
        surplus: Array = self.places[order[most:][pairs[most:] == pairs[:-most]]]
        return surplus[surplus >= 0]

    def among(self, pairs: pa.Array) -> tuple[Array, Array]:
        """For the day's events of these pairs: each one's place in `pairs`, and its time."""
        numbers = _places_in(pairs, self.pairs)
        kept = (numbers >= 0) & (self.times < MICROSECONDS_PER_DAY)
        return numbers[kept], self.times[kept]


class Visits:
    """What a part's readers did on its day. Logged-out readers cannot be told apart, and have none."""

    def __init__(self, events: PartEvents, parts: Sequence[Part]) -> None:
        """`parts` include all of the day's."""
        self.events, known = events, pc.unique(events.user_ids).drop_null()
        self._readers = _places_in(known, events.user_ids)  # by impression
        views: list[Iterable[Array]] = [np.zeros((3, 0), np.int64)]
        clicks = views.copy()
        for part in parts:
            if part.shown and part.may_share_readers(events.part):
                is_own = part.impressions == events.part.impressions
                theirs = events if is_own else PartEvents(events.location, part)
                readers = _places_in(known, theirs.user_ids)
                for some, found in ((theirs.views, views), (theirs.clicks, clicks)):
                    kept = np.flatnonzero((readers >= 0)[some.rows])
                    pairs = readers[some.rows[kept]] << ARTICLE_BITS | some.news[kept]
                    found.append((pairs, some.times[kept], kept if is_own else -np.ones_like(kept)))
        self.views = _end_to_end(views)
        self.clicks = _end_to_end(clicks)

    def own(self, delay: int) -> OwnCounts:
        """What each candidate's reader did with it earlier that day."""
        shown, readers = self.events.shown, self._readers
        # Most candidates are new to their reader, and need no search: all those of the reader's
        # first list of the day, and those that no earlier list had.
        arrived = np.full(len(readers) + 1, MICROSECONDS_PER_DAY)
        np.minimum.at(arrived, self.views.pairs >> ARTICLE_BITS, self.views.times)
        later = np.flatnonzero((arrived[readers] < self.events.began)[shown.rows])
        rows = shown.rows[later]
        encoded = pa.array(readers[rows] << ARTICLE_BITS | shown.values[later]).dictionary_encode()
        numbers, began = encoded.indices.to_numpy().astype(np.int64), self.events.began[rows]
        views, clicks = (each.among(encoded.dictionary) for each in (self.views, self.clicks))
        first_view = np.full(len(encoded.dictionary), MICROSECONDS_PER_DAY)
        np.minimum.at(first_view, *views)
        met = np.flatnonzero(first_view[numbers] < began)
        is_met = np.zeros(len(first_view), bool)
        is_met[numbers[met]] = True

        pairs, now, met = numbers[met] << _TIME_BITS, began[met], later[met]
        reported_by = (now - now % MICROSECONDS_PER_MINUTE - delay * 10**6).clip(0)
        figures = NOT_MET[:, None].repeat(len(shown.values), 1)
        own = OwnCounts(*figures)
        for (whose, times), at_once, reported in (
            (views, own.views, own.reported_views),
            (clicks, own.clicks, own.reported_clicks),
        ):
            stamps = np.sort((whose << _TIME_BITS | times)[is_met[whose]])
            starts, ends = stamps.searchsorted(pairs), stamps.searchsorted(pairs | now)
            at_once[met] = ends - starts
            reported[met] = stamps.searchsorted(pairs | reported_by) - starts
            if at_once is own.views:
                own.seconds_since_view[met] = ((pairs | now) - stamps[ends - 1]) / 10**6
        figures[:, (readers < 0)[shown.rows]] = NOT_KNOWN[:, None]
        own.clicks[~self.events.labelled[shown.rows]] = np.nan
        return own

    def recent_clicks(self) -> Ragged:
        """For each impression, its reader's clicks of the last half hour, oldest first."""
        (whose, news), began = parts_of_key(self.clicks.pairs), self.events.began
        stamps = whose << _TIME_BITS | self.clicks.times.clip(0, MICROSECONDS_PER_DAY)
        order, readers = np.argsort(stamps, kind="stable"), self._readers << _TIME_BITS
        ends = stamps[order].searchsorted(readers + began)
        starts = stamps[order].searchsorted(readers + (began - VISIT_MICROSECONDS).clip(0))
        lengths = np.minimum(ends - starts, HISTORY_LIMIT)
        return Ragged(news[order[ranges(ends - lengths, lengths)]].astype(np.int32), lengths)

    def of_impressions(self, rows: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each one, its reader's views and clicks of the day: news indexes, kinds and times."""
        pairs, times, _ = _end_to_end([self.views, self.clicks])
        order = np.argsort(pairs)
        bounds = (self._readers[rows, None] + [0, 1]) << ARTICLE_BITS
        for first, end in pairs.searchsorted(bounds, sorter=order):
            own = order[first:end]
            kinds = np.where(own < len(self.views.pairs), VIEW, CLICK)
            yield parts_of_key(pairs[own])[1], kinds, times[own]


def _end_to_end(several: Sequence[Iterable[Array]]) -> ReaderEvents:
    return ReaderEvents(*map(np.concatenate, zip(*several, strict=True)))


def _places_in(distinct: pa.Array, values: Array | pa.ChunkedArray, missing: int = -1) -> Array:
    return np.array(pc.index_in(values, distinct).fill_null(missing), np.int64)


class DayReplay:
    """Goes through a day's reports minute by minute."""

    def __init__(self, reports: Reports, midnight: Totals) -> None:
        self._keys = pa.array(midnight.keys)
        cells = self._rows_of(reports.keys) * len(KINDS) + reports.kinds
        self._reports = reports.minutes, cells, reports.counts
        self._report_audiences = parts_of_key(reports.keys)[0].astype(np.int32)
        # One more row stands for all that nobody has seen.
        self._sums = np.append(midnight.sums, np.zeros((1, *midnight.sums.shape[1:])), axis=0)
        self._first_minute = np.append(midnight.first_minute, MINUTES_PER_DAY)

    def signals_of(
        self, location: Location, part: Part, parts: Sequence[Part], delay: int, is_sampled: bool
    ) -> tuple[dict[str, Array], Ragged]:
        """Each counted signal by candidate, and each impression's recent clicks."""
        events = PartEvents(location, part)
        visits, shown = Visits(events, parts), events.shown
        minutes = events.began // MICROSECONDS_PER_MINUTE
        age_minutes = minutes[shown.rows] - self._first_minute[self._rows_of(shown.values)]
        # A sampled non-click is never one of its reader's clicks, which would give it away.
        unknown = OwnCounts(*np.broadcast_to(NOT_KNOWN, (len(shown.values), len(NOT_KNOWN))).T)
        sums = self._replay(shown, minutes, np.full(len(shown), EVERYONE))
        own = unknown if is_sampled else visits.own(delay)
        past = CountFeatures(sums, age_minutes.clip(0) / 60, own)
        usual = [*MIX_SIGNALS, *MIX_DETAILS, *counted_signals((), is_sampled)]
        found = _count_in_blocks(list(dict.fromkeys(usual)), past)
        for context, audiences in ({} if is_sampled else events.audiences()).items():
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
        return _places_in(self._keys, keys.astype(np.int64), missing=len(self._keys))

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
            OwnCounts(*(each[some] for each in past.own)),
            {name: Counts(each.sums[some]) for name, each in past.within.items()},
        )
        found[:, some] = list(count(signals, block).values())
    return dict(zip((signal.name for signal in signals), found, strict=True))
