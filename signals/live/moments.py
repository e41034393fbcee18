"""What a replay of the front page needs: clicks with what was known at each, and the most read list."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from bigfair.core.hashing import keys_of, uniform
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array
from bigfair.signals.live.counter import NO_COUNTS, CountTable, PopularityCounter
from bigfair.signals.live.observations import NO_VISIT, Observations, ReaderVisit
from bigfair.signals.live.tallies import tallies_of
from bigfair.signals.replay import PartEvents, Visits
from bigfair.signals.reports import reports_on
from bigfair.signals.totals import (
    CLICK,
    EVERYONE,
    KINDS,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    REMEMBERED_DAYS,
    parts_of_key,
)
from bigfair.store import Dataset, tables
from bigfair.store.manifest import Part
from bigfair.store.scores import evenly_spread

_MOST_IMPRESSIONS_READ = 3_000_000

_FIRST_MINUTES = 60
_LONGEST_MINUTES = REMEMBERED_DAYS * MINUTES_PER_DAY


@dataclass(frozen=True)
class Moment:
    """Articles are news indexes, but for the page."""

    clicked: int
    look: float  # what a view at its position counts for
    now: int  # when its impression began, in microseconds
    impression_id: str
    user_id: str | None
    history: list[int]
    history_length: int
    page: str | None
    context: dict[str, str]  # by the plain names of segments
    visit: ReaderVisit
    counts: CountTable = NO_COUNTS


def moments_of(
    dataset: Dataset, split: str, about: int, audiences: Collection[int]
) -> Iterator[Moment]:
    """In order of time. Counts are those of everyone, and of these audiences."""
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    parts = sorted((p for p in dataset.parts(split) if p.clicks), key=lambda part: part.day)
    rows = sum(part.impressions.rows for part in parts)
    parts = evenly_spread(parts, math.ceil(len(parts) * _MOST_IMPRESSIONS_READ / max(rows, 1)))
    share = about / max(sum(part.clicks for part in parts), 1)
    popularity = dataset.manifest.popularity
    for day, own in itertools.groupby(parts, lambda part: part.day_number):
        moments = [each for part in own for each in _sampled(dataset, part, share, keys)]
        moments.sort(key=lambda moment: moment.now)
        if not (popularity and moments):
            yield from moments
            continue
        week, today = range(day - REMEMBERED_DAYS, day), range(day, day + 1)
        tallies = tallies_of(dataset, keys, audiences, week, today)
        counter = PopularityCounter(tallies, popularity.delay_seconds, Observations())
        for moment in moments:
            yield replace(moment, counts=counter.counts_at(moment.now // MICROSECONDS_PER_MINUTE))


def _sampled(dataset: Dataset, part: Part, share: float, keys: Array) -> Iterator[Moment]:
    events, popularity = PartEvents(dataset.location, part), dataset.manifest.popularity
    midnight, clicks = part.day_number * MICROSECONDS_PER_DAY, events.clicks
    times = midnight + events.began[clicks.rows]
    # Each minute's counts take time to add up, so a large log gives more clicks from fewer minutes.
    draws = uniform(times // MICROSECONDS_PER_MINUTE), uniform(times, np.arange(len(times)))
    chosen = np.flatnonzero(np.maximum(*draws) < math.sqrt(share))
    rows = clicks.rows[chosen]

    def read(file: tables.DataFile | None, columns: list[str] | None = None) -> Any:
        if not file:
            return [{}] * len(rows)
        return tables.read_table(dataset.location, file, columns).take(rows).to_pylist()

    impressions = read(part.impressions, ["impression_id", "user_id", "history", "history_length"])
    visits = Visits(events, dataset.manifest.parts).of_impressions(rows)
    delay = popularity.delay_seconds if popularity else 0
    looks = events.view_weights(dataset.view_weights)
    columns = chosen, impressions, read(part.pages), read(part.segments), visits
    for click, impression, page, segments, (news, kinds, earlier) in zip(*columns, strict=True):
        now, visit = int(times[click]), NO_VISIT
        if impression["user_id"] is not None:
            visit = ReaderVisit.of(keys[news] * len(KINDS) + kinds, midnight + earlier, now, delay)
        yield Moment(
            clicked=int(clicks.news[click]),
            look=1.0 if looks is None else float(looks[events.clicked[click]]),
            now=now,
            **impression,
            page=page.get("page"),
            context={plain_name(name): value for name, value in segments.items() if value},
            visit=visit,
        )


class MostRead:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._clicks_on = lru_cache(REMEMBERED_DAYS + 2)(self._read_clicks)

    def at(self, minute: int, is_allowed: Array, top: int) -> Array:
        """By the clicks of the hour that ended one delay ago, doubled until it has enough stories.

        Of two with as many, the one that was clicked last comes first.
        """
        span = _FIRST_MINUTES
        while len(best := self._within(minute - span, minute, is_allowed)) < top:
            if span == _LONGEST_MINUTES:
                break
            span = min(2 * span, _LONGEST_MINUTES)
        return best[:top]

    def _within(self, first: int, until: int, is_allowed: Array) -> Array:
        days = map(self._clicks_on, range(first // MINUTES_PER_DAY, until // MINUTES_PER_DAY + 1))
        spans = [day[:, slice(*day[0].searchsorted([first, until]))] for day in days]
        _, news, counts = np.concatenate(spans, axis=1)[:, ::-1]
        distinct, latest, rows = np.unique(news, return_index=True, return_inverse=True)
        best = distinct[np.lexsort((latest, -np.bincount(rows, counts, len(distinct))))]
        allowed: Array = best[is_allowed[best]]
        return allowed

    def _read_clicks(self, day: int) -> Array:
        """[3, reports]: their minutes since 1970, news indexes and counts."""
        reports = reports_on(self._dataset, day)
        audiences, news = parts_of_key(reports.keys)
        minutes = reports.minutes.astype(np.int64) + day * MINUTES_PER_DAY
        wanted = (audiences == EVERYONE) & (reports.kinds == CLICK)
        return np.stack([minutes[wanted], news[wanted], reports.counts[wanted].astype(int)])
