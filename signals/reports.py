"""One day's reports of views and clicks, counted from a dataset's impressions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.facts import OWN_LIST_MARK, PAGE
from bigfair.signals.totals import (
    AUDIENCE_BITS,
    CLICK,
    EVERYONE,
    IN_OUR_LISTS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    MOST_CLICKS_OF_A_READER,
    MOST_VALUES,
    MOST_VIEWS_OF_A_READER,
    ON_ARTICLE_PAGES,
    SECONDS_PER_DAY,
    UNLABELLED_VIEW,
    VIEW,
    audience_of,
)
from bigfair.signals.visits import ARTICLE_BITS, PartEvents, Visits, weights_of_views
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part

NO_AUDIENCE = -1

_KEY_BITS, _KIND_BITS = AUDIENCE_BITS + ARTICLE_BITS, 2


class Reports(NamedTuple):
    """In the order of their minutes. A key is an audience and a news index."""

    minutes: Array
    keys: Array
    kinds: Array
    counts: Array  # whole numbers, unless views have weights


def key_within(audiences: Array | int, news: Array) -> Array:
    keys: Array = np.int64(1 << ARTICLE_BITS) * audiences + news
    return keys


def parts_of_key(keys: Array) -> tuple[Array, Array]:
    """The audiences and the news indexes."""
    return keys >> ARTICLE_BITS, keys & (1 << ARTICLE_BITS) - 1


def days_reached(part: Part, delay: int) -> range:
    """The days on which the part's events may be reported."""
    later_days = -(-(delay + part.longest_wait_seconds) // SECONDS_PER_DAY)
    return range(part.day_number, part.day_number + later_days + 1)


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
        if (
            part.shown
            and day in days_reached(part, delay)
            and _lasts_until(location, part, day, delay)
        ):
            stamped = _stamps(location, part, parts, day, delay, weights, is_sampled)
            runs += [_summed(*each) for each in stamped]
            if sum(len(stamps) for stamps, _ in runs[1:]) > len(runs[0][0]):
                runs = [_merged(runs)]
    stamps, counts = _merged(runs)
    return Reports(
        minutes=(stamps >> (_KEY_BITS + _KIND_BITS)).astype(np.int16),
        keys=stamps >> _KIND_BITS & (1 << _KEY_BITS) - 1,
        kinds=(stamps & (1 << _KIND_BITS) - 1).astype(np.int8),
        counts=counts if counts.dtype == float else counts.astype(np.int32),
    )


def _lasts_until(location: Location, part: Part, day: int, delay: int) -> bool:
    """A thin day seldom has an impression so near its end that the delay carries it over."""
    began = tables.read_table(location, part.impressions, ["time"])["time"].cast(pa.int64())
    later = (delay + part.longest_wait_seconds) * 10**6
    return bool(began.to_numpy().max() + later >= day * MICROSECONDS_PER_DAY)


def _merged(runs: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Sorted stamps with their counts, as one such run."""
    stamps, counts = map(np.concatenate, zip(*runs, strict=True))
    order = np.argsort(stamps, kind="stable")  # which merges sorted runs
    firsts = np.flatnonzero(np.diff(stamps[order], prepend=-1))
    return stamps[order[firsts]], np.add.reduceat(counts[order], firsts)


def _summed(stamps: Array, weights: Array | None) -> tuple[Array, Array]:
    if weights is None:
        return np.unique(stamps, return_counts=True)
    distinct, which = np.unique(stamps, return_inverse=True)
    return distinct, np.bincount(which, weights)


def _stamps(
    location: Location,
    part: Part,
    parts: Sequence[Part],
    day: int,
    delay: int,
    weights: PositionEffect | None,
    is_sampled: bool,
) -> Iterator[tuple[Array, Array | None]]:
    """For each context, the day's reports as sortable numbers, with their weights if they have any."""
    events = PartEvents.read(location, part)
    visits = Visits(location, events, parts)
    audiences = [np.full(len(events.began), EVERYONE), *audiences_in(location, part).values()]
    ids = tables.read_table(location, part.impressions, ["impression_id"])["impression_id"]
    if (is_ours := pc.starts_with(ids, OWN_LIST_MARK).fill_null(False).to_numpy()).any():
        audiences.append(np.where(is_ours, IN_OUR_LISTS, NO_AUDIENCE))
    later = delay * 10**6 + (part.day_number - day) * MICROSECONDS_PER_DAY
    view_kinds = np.where(events.labelled, VIEW, UNLABELLED_VIEW)
    view_weights = weights_of_views(location, part, weights)
    surplus_views = visits.views.beyond(MOST_VIEWS_OF_A_READER)
    surplus_clicks = visits.clicks.beyond(MOST_CLICKS_OF_A_READER)
    if not is_sampled:  # or else the skips are made up
        surplus = events.surplus_of_the_logged_out()
        surplus_clicks = np.append(surplus_clicks, surplus)
        surplus_views = np.append(surplus_views, events.clicked[surplus])
    for some, kinds, surplus, weighs in (
        (events.views, view_kinds, surplus_views, view_weights),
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
            yield stamps[wanted], None if weighs is None else weighs[counts][wanted]
