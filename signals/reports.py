"""Each day's reports of views and clicks: counted once from its impressions, and then stored."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.facts import OWN_LIST_MARK
from bigfair.signals.replay import NO_AUDIENCE, EventArrays, PartEvents, Visits
from bigfair.signals.totals import (
    ARTICLE_BITS,
    AUDIENCE_BITS,
    CLICK,
    EVERYONE,
    HALF_LIVES,
    IN_OUR_LISTS,
    KINDS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_OF_A_READER,
    REMEMBERED_DAYS,
    SECONDS_PER_DAY,
    SHORT_HALF_LIVES,
    UNLABELLED_VIEW,
    VIEW,
    Reports,
    Totals,
    key_within,
    logged_out_clicks_allowed,
    parts_of_key,
)
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part, PopularityDay
from bigfair.store.tables import DataFile

_KEY_BITS, _KIND_BITS = AUDIENCE_BITS + ARTICLE_BITS, 2
# The columns of a day's totals besides their key and first_minute, by kind and then by half-life.
_SUMS = [
    f"{kind}{half_life}"
    for kind in ("clicks", "views", "unlabelled_views")
    for half_life in ("", *(f"_{name}" for name in SHORT_HALF_LIVES))
]

_Run = tuple[Array, Array]  # reports as sorted stamps of minute, key and kind, and their counts


def days_reached(part: Part, delay: int) -> range:
    """The days on which the part's events may be reported."""
    later_days = -(-(delay + part.longest_wait_seconds) // SECONDS_PER_DAY)
    return range(part.day_number, part.day_number + later_days + 1)


def count_reports(
    location: Location,
    parts: Sequence[Part],
    day: int,
    delay: int,
    weights: PositionEffect | None,
    is_sampled: bool,
) -> Reports:
    """The day's reports, from all parts that reach it. Memory does not grow with their number."""
    runs = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
    for part in parts:
        if part.shown and _reaches(location, part, day, delay):
            later = delay * 10**6 + (part.day_number - day) * MICROSECONDS_PER_DAY
            runs += _runs_of(Visits(PartEvents(location, part), parts), later, weights, is_sampled)
            if sum(len(stamps) for stamps, _ in runs[1:]) > len(runs[0][0]):
                runs = [_merged(runs)]
    stamps, counts = _merged(runs)
    return Reports(
        minutes=(stamps >> (_KEY_BITS + _KIND_BITS)).astype(np.int16),
        keys=stamps >> _KIND_BITS & (1 << _KEY_BITS) - 1,
        kinds=(stamps & (1 << _KIND_BITS) - 1).astype(np.int8),
        counts=counts if counts.dtype == float else counts.astype(np.int32),
    )


def _reaches(location: Location, part: Part, day: int, delay: int) -> bool:
    """A thin day seldom has an impression so near its end that the delay carries it over."""
    if day not in days_reached(part, delay):
        return False
    began = tables.read_table(location, part.impressions, ["time"])["time"].cast(pa.int64())
    later = (delay + part.longest_wait_seconds) * 10**6
    return bool(began.to_numpy().max() + later >= day * MICROSECONDS_PER_DAY)


def _merged(runs: Sequence[_Run]) -> _Run:
    stamps, counts = map(np.concatenate, zip(*runs, strict=True))
    order = np.argsort(stamps, kind="stable")  # which merges sorted runs
    firsts = np.flatnonzero(np.diff(stamps[order], prepend=-1))
    return stamps[order[firsts]], np.add.reduceat(counts[order], firsts)


def _runs_of(
    visits: Visits, later: int, weights: PositionEffect | None, is_sampled: bool
) -> Iterator[_Run]:
    """A part's, for each context. An event's time plus `later` is its report's time of the day."""
    events = visits.events
    audiences = [np.full(len(events.began), EVERYONE), *events.audiences().values()]
    ids = tables.read_table(events.location, events.part.impressions, ["impression_id"])[0]
    if (is_ours := pc.starts_with(ids, OWN_LIST_MARK).fill_null(False).to_numpy()).any():
        audiences.append(np.where(is_ours, IN_OUR_LISTS, NO_AUDIENCE))
    view_kinds = np.where(events.labelled, VIEW, UNLABELLED_VIEW)
    surplus_views = visits.views.beyond(MOST_OF_A_READER[VIEW])
    surplus_clicks = visits.clicks.beyond(MOST_OF_A_READER[CLICK])
    if not is_sampled:  # or else the skips are made up
        is_logged_out = events.user_ids.is_null().to_numpy()
        surplus = logged_out_surplus(events.views, events.clicks, events.clicked, is_logged_out)
        surplus_clicks = np.append(surplus_clicks, surplus)
        surplus_views = np.append(surplus_views, events.clicked[surplus])
    for some, kinds, surplus, weighs in (
        (events.views, view_kinds, surplus_views, events.view_weights(weights)),
        (events.clicks, np.full(len(events.began), CLICK), surplus_clicks, None),
    ):
        minutes = (some.times + later) // MICROSECONDS_PER_MINUTE
        counts = (minutes >= 0) & (minutes < MINUTES_PER_DAY)
        counts[surplus] = False
        rows, news, minutes = some.rows[counts], some.news[counts], minutes[counts]
        for by_impression in audiences:
            theirs = by_impression[rows]
            stamps = (minutes << _KEY_BITS | key_within(theirs, news)) << _KIND_BITS | kinds[rows]
            wanted = theirs != NO_AUDIENCE
            if weighs is None:
                yield np.unique(stamps[wanted], return_counts=True)
            else:
                distinct, which = np.unique(stamps[wanted], return_inverse=True)
                yield distinct, np.bincount(which, weighs[counts][wanted])


def logged_out_surplus(
    views: EventArrays, clicks: EventArrays, clicked: Array, is_logged_out: Array
) -> Array:
    """The places of logged-out readers' clicks that go beyond what their skips allow."""
    skipped = is_logged_out[views.rows]
    skipped[clicked] = False
    of_views, of_clicks = (
        key_within(each.times // MICROSECONDS_PER_HOUR, each.news) for each in (views, clicks)
    )
    skips = np.sort(of_views[skipped])
    theirs = np.flatnonzero(is_logged_out[clicks.rows])
    theirs = theirs[np.lexsort((clicks.times[theirs], of_clicks[theirs]))]
    keys = of_clicks[theirs]
    earlier = np.arange(len(keys)) - keys.searchsorted(keys)
    earned = skips.searchsorted(keys, "right") - skips.searchsorted(keys)
    surplus: Array = theirs[earlier >= logged_out_clicks_allowed(earned)]
    return surplus


def reports_table(reports: Reports) -> pa.Table:
    columns = {"minute": reports.minutes, **_key_columns(reports.keys)}
    return pa.table(columns | {"kind": reports.kinds, "count": reports.counts})


def read_reports(location: Location, file: DataFile) -> Reports:
    table = tables.read_table(location, file)
    minutes, kinds, counts = (table[name].to_numpy() for name in ("minute", "kind", "count"))
    return Reports(minutes, _keys_in(table), kinds, counts)


def reports_on(dataset: Dataset, day: int) -> Reports:
    """A dataset of format 1 or 2 did not keep them, so there they are counted again."""
    popularity = dataset.require_popularity()
    if file := popularity.reports.get(day):
        return read_reports(dataset.location, file)
    delay, weights = popularity.delay_seconds, popularity.view_weights
    parts, is_sampled = dataset.manifest.parts, dataset.manifest.is_sampled
    return count_reports(dataset.location, parts, day, delay, weights, is_sampled)


def last_day_reached(dataset: Dataset) -> int:
    delay = dataset.require_popularity().delay_seconds
    return max(days_reached(part, delay)[-1] for part in dataset.manifest.parts)


def totals_table(totals: Totals) -> pa.Table:
    columns = _key_columns(totals.keys) | {"first_minute": totals.first_minute.astype(np.int16)}
    sums = dict(zip(_SUMS, totals.sums.reshape(-1, len(_SUMS)).T, strict=True))
    return pa.table(columns | sums)


def read_totals(location: Location, day: PopularityDay) -> Totals:
    """Those that were stored without the short half-lives have zeros there."""
    table = tables.read_table(location, day.totals)
    zeros = np.zeros(len(table))
    columns = [table[name].to_numpy() if name in table.column_names else zeros for name in _SUMS]
    sums = np.column_stack(columns).reshape(-1, len(KINDS), len(HALF_LIVES))
    return Totals(_keys_in(table), table["first_minute"].to_numpy().astype(np.int64), sums)


def at_midnight(location: Location, days: Mapping[int, PopularityDay], day: int) -> Totals:
    """The sums as the day begins. They include, as zeros, all that is first reported on it."""
    earlier = [each for each in range(day - REMEMBERED_DAYS, day) if each in days]
    totals = [read_totals(location, days[each]).days_later(day - each) for each in earlier]
    if day in days:
        own = read_totals(location, days[day])
        totals.append(own._replace(sums=np.zeros_like(own.sums)))
    return Totals.joined(totals)


def first_views(dataset: Dataset, articles: int) -> pa.Array:
    """When each article was first shown, to the minute. Null if never, or if nobody counted."""
    minutes = np.full(articles, -1)
    popularity = dataset.manifest.popularity
    for day, entry in sorted(popularity.days.items(), reverse=True) if popularity else ():
        keys, first_minute, _ = read_totals(dataset.location, entry)
        is_news_index = parts_of_key(keys)[0] == EVERYONE
        minutes[keys[is_news_index]] = day * MINUTES_PER_DAY + first_minute[is_news_index]
    seconds = 60 * minutes - (popularity.delay_seconds if popularity else 0)
    return pa.array(seconds, pa.timestamp("s", "UTC"), mask=minutes < 0)


def _key_columns(keys: Array) -> dict[str, Array]:
    audiences, news = parts_of_key(keys)
    return {"audience": audiences.astype(np.int32), "news_index": news.astype(np.int32)}


def _keys_in(table: pa.Table) -> Array:
    has_audiences = "audience" in table.column_names
    audiences = table["audience"].to_numpy() if has_audiences else EVERYONE
    return key_within(audiences, table["news_index"].to_numpy())


def stamps_of(
    parts: Sequence[Part], delay: int, weights: PositionEffect | None = None
) -> dict[int, str]:
    """For each day that the parts reach. A stamp changes with anything that its signals depend on."""
    sources: dict[int, set[str]] = defaultdict(set)
    for part in parts:
        files = (part.impressions, part.waits, part.segments, part.pages)
        for day in days_reached(part, delay):
            # Impressions that nobody saw need their day's signals, but add no views to them.
            sources[day].update(file.path for file in files if file and part.shown)
            if weights and part.positions:
                sources[day].update([part.positions.path, str(weights.looks)])

    def stamp(day: int) -> str:
        paths = {path for ago in range(REMEMBERED_DAYS + 1) for path in sources.get(day - ago, ())}
        return hashlib.sha256(f"{delay} {sorted(paths)}".encode()).hexdigest()[:16]

    return {day: stamp(day) for day in sources}
