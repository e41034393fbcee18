"""A dataset's events, replayed to give each impression the counts of its time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_VALUES,
    ON_ARTICLE_PAGES,
    VIEW,
    Reports,
    Totals,
    audience_of,
    key_within,
    logged_out_clicks_allowed,
    parts_of_key,
)
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part

_TIME_BITS = 37  # which hold a day's microseconds


@dataclass(frozen=True)
class EventArrays:
    """Views, or clicks. Times are microseconds from the midnight that began the part's day."""

    rows: Array  # each one's impression
    news: Array
    times: Array


@dataclass(frozen=True)
class PartEvents:
    part: Part
    user_ids: pa.ChunkedArray
    began: Array  # by impression
    labelled: Array  # by impression
    shown: Ragged
    views: EventArrays
    clicks: EventArrays
    clicked: Array  # each click's place among the views

    @classmethod
    def read(cls, location: Location, part: Part) -> "PartEvents":
        columns = ["user_id", "time", "candidates", "labels"]
        table = tables.read_table(location, part.impressions, columns)
        shown, labels = (Ragged.from_arrow(table[name]) for name in ("candidates", "labels"))
        clicked = ranges(shown.starts, labels.lengths)[labels.values > 0]
        began = table["time"].cast(pa.int64()).to_numpy() - part.day_number * MICROSECONDS_PER_DAY
        viewed_at = began[shown.rows]
        clicked_at = viewed_at[clicked]
        if part.waits:
            waits = Ragged.from_bytes(tables.read_table(location, part.waits)["waits"], np.int64)
            viewed_at = viewed_at + waits.values[::2]
            clicked_at = clicked_at + waits.values[1::2][clicked]
        views = EventArrays(shown.rows, shown.values, viewed_at)
        clicks = EventArrays(shown.rows[clicked], shown.values[clicked], clicked_at)
        return cls(part, table["user_id"], began, labels.lengths > 0, shown, views, clicks, clicked)

    def surplus_of_the_logged_out(self) -> Array:
        """The places of their clicks that go beyond what their skips allow."""
        is_logged_out = self.user_ids.is_null().to_numpy()
        skipped = is_logged_out[self.views.rows]
        skipped[self.clicked] = False
        views, clicks = (
            (each.times // MICROSECONDS_PER_HOUR) << ARTICLE_BITS | each.news
            for each in (self.views, self.clicks)
        )
        skips, theirs = np.sort(views[skipped]), np.flatnonzero(is_logged_out[self.clicks.rows])
        theirs = theirs[np.lexsort((self.clicks.times[theirs], clicks[theirs]))]
        clicks = clicks[theirs]
        earlier = np.arange(len(clicks)) - clicks.searchsorted(clicks)
        earned = skips.searchsorted(clicks, "right") - skips.searchsorted(clicks)
        surplus: Array = theirs[earlier >= logged_out_clicks_allowed(earned)]
        return surplus


def weights_of_views(
    location: Location, part: Part, weights: PositionEffect | None
) -> Array | None:
    """What each counts for, or None if all count alike."""
    if not (weights and part.positions):
        return None
    positions = tables.read_table(location, part.positions, ["positions"])["positions"]
    return weights.at(Ragged.from_arrow(positions).values)


@dataclass(frozen=True)
class ReaderEvents:
    """The views, or the clicks, of a part's readers in all parts of its day."""

    pairs: Array  # a reader and an article
    times: Array
    places: Array  # among the part's own, or -1 for another part's

    def beyond(self, most: int) -> Array:
        """The places of the events after their pair's first `most`, which add nothing to counts."""
        in_order = np.sort(self.pairs)
        many = np.flatnonzero(np.isin(self.pairs, in_order[most:][_repeats(in_order, most)]))
        order = many[np.lexsort((self.times[many], self.pairs[many]))]
        surplus: Array = self.places[order[most:][_repeats(self.pairs[order], most)]]
        return surplus[surplus >= 0]


def _repeats(in_order: Array, steps: int) -> Array:
    """For all but the first `steps` values, whether each equals the one that many before it."""
    repeats: Array = in_order[steps:] == in_order[:-steps]
    return repeats


class Visits:
    """What a part's readers did on its day. Logged-out readers cannot be told apart, and have none."""

    def __init__(self, location: Location, events: PartEvents, parts: Sequence[Part]) -> None:
        """`parts` include all of the day's."""
        self.events = events
        self._known = pc.unique(events.user_ids).drop_null()
        self.readers = self._readers_of(events)
        views, clicks = [], []
        for part in parts:
            if part.shown and part.may_share_readers(events.part):
                is_own = part.impressions == events.part.impressions
                theirs = events if is_own else PartEvents.read(location, part)
                readers = self._readers_of(theirs)
                views.append(_by_pair(theirs.views, readers, is_own))
                clicks.append(_by_pair(theirs.clicks, readers, is_own))
        self.views, self.clicks = _joined(views), _joined(clicks)

    def own(self, delay: int) -> OwnCounts:
        """What each candidate's reader did with it earlier that day."""
        shown = self.events.shown
        is_known = (self.readers >= 0)[shown.rows]
        # Most candidates are new to their reader, and need no search: all those of the reader's
        # first list of the day, and those that no earlier list had.
        arrived = np.full(len(self._known) + 1, MICROSECONDS_PER_DAY)
        np.minimum.at(arrived, self.views.pairs >> ARTICLE_BITS, self.views.times)
        later = np.flatnonzero((arrived[self.readers] < self.events.began)[shown.rows])
        rows = shown.rows[later]
        pairs = self.readers[rows] << ARTICLE_BITS | shown.values[later]
        encoded = pa.array(pairs).dictionary_encode()
        numbers, began = encoded.indices.to_numpy().astype(np.int64), self.events.began[rows]
        seen = _numbered(self.views, encoded.dictionary)
        first_view = np.full(len(encoded.dictionary), MICROSECONDS_PER_DAY)
        np.minimum.at(first_view, *seen)
        met = np.flatnonzero(first_view[numbers] < began)
        is_met = np.zeros(len(first_view), bool)
        is_met[numbers[met]] = True

        pairs, now, met = numbers[met] << _TIME_BITS, began[met], later[met]
        reported_by = (now - now % MICROSECONDS_PER_MINUTE - delay * 10**6).clip(0)
        found = np.zeros((5, len(shown.values)), np.float32)
        views, clicks, since, reported_views, reported_clicks = found
        since[:] = np.inf
        for (whose, times), at_once, reported in (
            (seen, views, reported_views),
            (_numbered(self.clicks, encoded.dictionary), clicks, reported_clicks),
        ):
            stamps = np.sort((whose << _TIME_BITS | times)[is_met[whose]])
            starts, ends = stamps.searchsorted(pairs), stamps.searchsorted(pairs | now)
            at_once[met] = ends - starts
            reported[met] = stamps.searchsorted(pairs | reported_by) - starts
            if at_once is views:
                since[met] = ((pairs | now) - stamps[ends - 1]) / 10**6
        found[:3, ~is_known] = np.nan
        clicks[~self.events.labelled[shown.rows]] = np.nan
        return OwnCounts(*found)

    def recent_clicks(self) -> Ragged:
        """For each impression, its reader's clicks of the last half hour, oldest first."""
        clicks, began = self.clicks, self.events.began
        stamps = clicks.pairs >> ARTICLE_BITS << _TIME_BITS | clicks.times.clip(
            0, MICROSECONDS_PER_DAY
        )
        order, readers = np.argsort(stamps, kind="stable"), self.readers << _TIME_BITS
        ends = stamps[order].searchsorted(readers + began)
        starts = stamps[order].searchsorted(readers + (began - VISIT_MICROSECONDS).clip(0))
        lengths = np.minimum(ends - starts, HISTORY_LIMIT)
        news = clicks.pairs[order[ranges(ends - lengths, lengths)]] % (1 << ARTICLE_BITS)
        return Ragged(news.astype(np.int32), lengths)

    def before(self, impression: int) -> tuple[Array, Array, Array]:
        """Its reader's earlier views and clicks: their news indexes, kinds and times."""
        found = []
        for kind, (events, order, readers) in zip((VIEW, CLICK), self._by_reader, strict=True):
            own = order[slice(*readers.searchsorted(self.readers[impression] + np.arange(2)))]
            news = events.pairs[own] % (1 << ARTICLE_BITS)
            found.append((news, np.full(len(own), kind), events.times[own]))
        news, kinds, times = map(np.concatenate, zip(*found, strict=True))
        earlier = times < self.events.began[impression]
        return news[earlier], kinds[earlier], times[earlier]

    @cached_property
    def _by_reader(self) -> list[tuple[ReaderEvents, Array, Array]]:
        orders = [(each, np.argsort(each.pairs)) for each in (self.views, self.clicks)]
        return [(each, order, each.pairs[order] >> ARTICLE_BITS) for each, order in orders]

    def _readers_of(self, events: PartEvents) -> Array:
        """By impression, or -1 for anyone who is not among this part's."""
        numbers: Array = pc.index_in(events.user_ids, self._known).fill_null(-1).to_numpy()
        return numbers.astype(np.int64)


def _by_pair(some: EventArrays, readers: Array, is_own: bool) -> ReaderEvents:
    kept = np.flatnonzero((readers >= 0)[some.rows])
    pairs = readers[some.rows[kept]] << ARTICLE_BITS | some.news[kept]
    return ReaderEvents(pairs, some.times[kept], kept if is_own else np.full(len(kept), -1))


def _joined(several: Sequence[ReaderEvents]) -> ReaderEvents:
    nothing = ReaderEvents(*np.zeros((3, 0), np.int64))
    columns = zip(*(vars(each).values() for each in (nothing, *several)), strict=True)
    return several[0] if len(several) == 1 else ReaderEvents(*map(np.concatenate, columns))


def _numbered(events: ReaderEvents, pairs: pa.Array) -> tuple[Array, Array]:
    """For the day's events of these pairs: each one's place in `pairs`, and its time."""
    numbers = pc.index_in(events.pairs, pairs).fill_null(-1).to_numpy().astype(np.int64)
    kept = (numbers >= 0) & (events.times < MICROSECONDS_PER_DAY)
    return numbers[kept], events.times[kept]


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


NO_AUDIENCE = -1


def audiences_in(location: Location, part: Part) -> dict[str, Array]:
    """For each context that the part has, each impression's audience or `NO_AUDIENCE`."""
    audiences = {}
    if part.pages:
        is_on_article = (
            tables.read_table(location, part.pages)["page"].fill_null("").to_numpy() != ""
        )
        audiences[PAGE] = np.where(is_on_article, ON_ARTICLE_PAGES, NO_AUDIENCE)
    segments = tables.read_table(location, part.segments) if part.segments else pa.table({})
    for name in segments.column_names:
        encoded = segments[name].combine_chunks().dictionary_encode()
        if len(values := encoded.dictionary.to_pylist()) <= MOST_VALUES:
            numbers = np.array([*(audience_of(name, each) for each in values), NO_AUDIENCE])
            audiences[name] = numbers[encoded.indices.fill_null(-1).to_numpy()]
    return audiences
