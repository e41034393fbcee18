"""The few hundred articles that a front page is chosen from. Times are in microseconds."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from bigfair.core.hashing import keys_of
from bigfair.core.process import lazy
from bigfair.core.ragged import Array
from bigfair.signals.definitions import IN_POOL, count
from bigfair.signals.facts import Counts, PoolFeatures
from bigfair.signals.live.counter import CountTable
from bigfair.signals.reports import first_views
from bigfair.signals.totals import CLICK, MICROSECONDS_PER_HOUR, UNLABELLED_VIEW, VIEW
from bigfair.store import Dataset

MOST_READ, NEWEST, NEAREST = 200, 30, 30
LIVE = 2_000  # The nearest articles are searched among this many, whatever the catalogue's size.
_NEARLY_ALL = 0.99

Filter = Callable[[Array], Array]  # from rows to those that pass, in their order


class ArticleIndex:
    """What a pool needs to know of each article."""

    def __init__(self, keys: Array, published: Array, available_from: Array) -> None:
        """`published` may be NaN. `available_from` is infinite for what is never offered unasked."""
        self.keys, self.published, self.available_from = keys, published, available_from

    @classmethod
    def as_it_was(cls, dataset: Dataset) -> "ArticleIndex":
        """For a replay: an article exists from its publisher's date, or else once a view is reported."""
        news = dataset.read_news(["news_id", "title", "published"])
        dated, seen = map(_microseconds, (news["published"], first_views(dataset, len(news))))
        reported = np.full(len(news), -np.inf)
        if popularity := dataset.manifest.popularity:
            reported = seen + (popularity.delay_seconds + 60) * 10**6  # Counts come by the minute.
        available_from = np.where(np.isnan(dated), reported, dated)
        is_offered = has_title(news["title"].to_pylist()) & ~np.isnan(available_from)
        return cls(
            keys=keys_of(news["news_id"].to_pylist()),
            published=np.where(np.isnan(dated), seen, dated),
            available_from=np.where(is_offered, available_from, np.inf),
        )

    def find(self, keys: Array) -> Array:
        """Each one's row, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        order, in_order = self._by_key
        places = in_order[:-1].searchsorted(keys)  # Without the last key, none lies beyond the end.
        return np.where(in_order[places] == keys, order[places], -1)

    def available(self, rows: Array, now: int) -> Array:
        return rows.compress(self.available_from[rows] <= now)

    def age_hours(self, rows: Array, now: int, counts: CountTable) -> Array:
        """Without a date, age counts from the first view, and is infinite if there was none."""
        hours: Array = (now - self.published[rows]) / MICROSECONDS_PER_HOUR
        undated = np.isnan(hours)
        hours[undated] = counts.hours_since_first_view(self.keys[rows[undated]])
        return hours

    @lazy
    def _by_key(self) -> tuple[Array, Array]:
        order = np.argsort(self.keys)
        return order, self.keys[order]

    @lazy
    def newest_first(self) -> Array:
        """Those without a date come last."""
        rows = np.flatnonzero(self.available_from < np.inf)
        return rows[np.argsort(-self.published[rows], kind="stable")]

    def published_by(self, now: int) -> Array:
        """Newest first, and then those without a date."""
        return self.newest_first[self._ages.searchsorted(-now) :]

    @lazy
    def _ages(self) -> Array:
        return -self.published.take(self.newest_first)


def has_title(titles: Iterable[str | None]) -> Array:
    return np.array([bool(title and title.strip()) for title in titles], bool)


def _microseconds(times: pa.Array | pa.ChunkedArray) -> Array:
    return np.array(times.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).to_pylist(), float)


class Pool:
    """The pool at one moment. It uses only ranks and shares, so it suits sites of any size."""

    def __init__(self, index: ArticleIndex, counts: CountTable, is_sampled: bool) -> None:
        self.index, self.counts = index, counts
        rows = index.find(counts.keys)
        rows, sums = rows[rows >= 0], counts.sums[rows >= 0]
        sums[:, VIEW] += sums[:, UNLABELLED_VIEW]
        shares = sums / sums.sum(0).clip(1e-9)
        heat = shares[:, [CLICK] if is_sampled else [CLICK, VIEW]].mean((1, 2))
        order = np.argsort(-heat, kind="stable")[: np.count_nonzero(heat)]
        self.most_read = rows[order]
        # One more row stands for all that nobody is reading.
        self._shares = np.append(shares[order], np.zeros((1, *shares.shape[1:])), axis=0)
        self._heat = np.append(heat[order], 0)
        self._places = np.full(len(index.keys), len(order), np.int32)
        self._places[self.most_read] = np.arange(len(order))

    def draw(self, now: int, passing: Filter, nearest: Array) -> Array:
        """What is being read, what is new, and the rows that are nearest to the reader."""
        most_read = first_of(MOST_READ, self.most_read, passing)
        newest = first_of(NEWEST, self.index.published_by(now), passing)
        return self.filled(distinct(most_read, newest, nearest), now, passing, MOST_READ)

    def filled(self, rows: Array, now: int, passing: Filter, wanted: int) -> Array:
        """With as many more rows as are wanted, by heat and then by date."""
        for rest in (self.most_read, self.index.published_by(now), self.index.newest_first):
            if len(rows) < wanted:
                rows = distinct(rows, first_of(wanted, rest, passing))[:wanted]
        return rows

    def live(self, now: int) -> Array:
        """The most read and the newest."""
        return distinct(self.most_read[: LIVE - NEWEST], self.index.published_by(now)[:LIVE])[:LIVE]

    def current(self, now: int) -> Array:
        """The articles that together have nearly all of the heat, and the newest."""
        being_read = 1 + self._heat.cumsum().searchsorted(_NEARLY_ALL * self._heat.sum())
        newest = self.index.published_by(now)[:NEWEST]
        return distinct(self.most_read[: min(being_read, LIVE)], newest)

    def signals(self, rows: Array, now: int) -> dict[str, Array]:
        places = self._places[rows]
        shares = self._shares[places]
        hours = self.index.age_hours(rows, now, self.counts).clip(0)
        hours[np.isinf(hours)] = np.nan
        place = np.where(places < len(self.most_read), places, LIVE).clip(max=LIVE)
        return count(IN_POOL, PoolFeatures(Counts(shares), self._heat[places], place, hours))


def distinct(*rows: Array) -> Array:
    """In the order in which they first come."""
    return np.asarray(pd.unique(np.concatenate(rows)))


def first_of(number: int, rows: Array, passing: Filter) -> Array:
    """The first `number` rows that pass. It filters a growing prefix, since most rows do."""
    looked_at = 2 * number
    while len(found := passing(rows[:looked_at])) < number and looked_at < len(rows):
        looked_at *= 8
    return found[:number]
