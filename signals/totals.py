"""How views and clicks add up and fade. The ETL and a live recommender both count so.

An event is *reported* a delay after it happened, and an impression sees the reports of all whole
minutes before its own. Days and minutes here are those of reports.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bigfair.core.hashing import key_of
from bigfair.core.metrics import PositionEffect
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array

USUAL_DELAY_SECONDS = 600
MICROSECONDS_PER_MINUTE = 60 * 10**6
MICROSECONDS_PER_HOUR = 60 * MICROSECONDS_PER_MINUTE
MICROSECONDS_PER_DAY = 24 * MICROSECONDS_PER_HOUR
MINUTES_PER_DAY = 1_440
SECONDS_PER_DAY = 86_400

HALF_LIFE_HOURS = 12
SHORT_HALF_LIVES = {"3h": 3.0, "30m": 0.5}
HALF_LIVES = (HALF_LIFE_HOURS, *SHORT_HALF_LIVES.values())
REMEMBERED_DAYS = 7

# The kinds of report. An unlabelled view adds to an article's exposure, but not to its click rate.
CLICK, VIEW, UNLABELLED_VIEW = KINDS = range(3)

# What one reader can add to an article's counts in a UTC day. Among EB-NeRD's readers the most
# was 8 clicks and 27 views.
MOST_OF_A_READER = {CLICK: 10, VIEW: 100}
_FREE_CLICKS_OF_THE_LOGGED_OUT = 3

# An event counts for everyone, and again for each *audience* that it belongs to: the readers with
# one value of a segment, or those who are on an article's page.
EVERYONE, ON_ARTICLE_PAGES = 0, 1
AUDIENCE_BITS, ARTICLE_BITS = 24, 26  # of a dataset's keys
MOST_SEGMENTS = 10
MOST_VALUES = 250  # of a segment that is counted apart. With more, each has too few events to tell.

_WEIGHT_CHANGE_THAT_MATTERS = 0.05  # for the average view
_WEIGHT_STEPS = 1_024  # Multiples of its inverse add up exactly, in whatever order events come.


def logged_out_clicks_allowed(skips: Array | int) -> Array | int:
    """On one article in a UTC hour, in which logged-out readers passed it over so many times.

    They cannot be told apart, so no bound on one reader's clicks holds them.
    """
    return skips + _FREE_CLICKS_OF_THE_LOGGED_OUT


@lru_cache(2**12)
def audience_of(segment: str, value: str) -> int:
    """The same number in every process and release."""
    return 2 + key_of(f"{plain_name(segment)}\0{value}") % ((1 << AUDIENCE_BITS) - 2)


# The views of bigfair's own lists. No segment has an empty name.
IN_OUR_LISTS = audience_of("", "")


def key_within(audiences: Array | int, news: Array) -> Array:
    keys: Array = np.int64(1 << ARTICLE_BITS) * audiences + news
    return keys


def parts_of_key(keys: Array) -> tuple[Array, Array]:
    """The audiences and the news indexes."""
    return keys >> ARTICLE_BITS, keys & (1 << ARTICLE_BITS) - 1


def growth(minutes: Array | int) -> Array:
    """[..., half-lives]: what a later report weighs against an earlier one."""
    weights: Array = np.exp2(np.divide.outer(minutes, 60 * np.array(HALF_LIVES)))
    return weights


GROWTH_IN_A_DAY = growth(np.arange(MINUTES_PER_DAY))


class Reports(NamedTuple):
    """One day's, in the order of their minutes."""

    minutes: Array
    keys: Array
    kinds: Array
    counts: Array  # whole numbers, unless views have weights


class Totals(NamedTuple):
    """As seen from the start of one day. A key stands for an article within an audience.

    A sum is what its reports weigh at that midnight, so later ones count for more than 1.
    """

    keys: Array  # distinct and sorted
    first_minute: Array  # negative if on an earlier day
    sums: Array  # [keys, kinds, half-lives]

    @classmethod
    def of(cls, minutes: Array, keys: Array, kinds: Array, counts: Array) -> "Totals":
        """From reports of one day."""
        distinct, rows = np.unique(keys, return_inverse=True)
        first_minute = np.full(len(distinct), MINUTES_PER_DAY)
        np.minimum.at(first_minute, rows, minutes.astype(np.int64))
        cells = rows * len(KINDS) + kinds
        by_half_life = [
            np.bincount(cells, counts * weights[minutes], len(distinct) * len(KINDS))
            for weights in GROWTH_IN_A_DAY.T
        ]
        sums = np.column_stack(by_half_life).reshape(-1, len(KINDS), len(HALF_LIVES))
        return cls(distinct, first_minute, sums)

    @classmethod
    def joined(cls, several: Sequence["Totals"], how: np.ufunc = np.add) -> "Totals":
        """They must all be seen from the same midnight."""
        keys = np.concatenate([np.zeros(0, np.int64), *(each.keys for each in several)])
        keys.sort(kind="stable")  # which merges sorted runs
        keys = keys[np.diff(keys, prepend=-1) > 0]
        first_minute = np.full(len(keys), MINUTES_PER_DAY)
        sums = np.zeros((len(keys), len(KINDS), len(HALF_LIVES)))
        for each in several:
            rows = keys.searchsorted(each.keys)
            first_minute[rows] = np.minimum(first_minute[rows], each.first_minute)
            sums[rows] = how(sums.take(rows, 0), each.sums)
        return cls(keys, first_minute, sums)

    def days_later(self, days: int) -> "Totals":
        minutes = days * MINUTES_PER_DAY
        return Totals(self.keys, self.first_minute - minutes, self.sums * growth(-minutes))


def view_weights(
    effect: PositionEffect | None, views: Array, so_far: PositionEffect | None
) -> PositionEffect | None:
    """What a view counts for: its chance of a look. `views` has those of each position from 1.

    A click rate then becomes clicks for each look. The average view counts for 1, so one at an
    unknown position can too, and an unseen article's prior record keeps its meaning.

    An estimate moves a little every night, and new weights mean counting all days again. So those
    of `so_far` stay for as long as they are close.
    """
    if not effect or not views.any():
        return None
    positions = np.arange(1, len(views) + 1)
    weights = effect.at(positions) / np.average(effect.at(positions), weights=views)
    change = np.abs(so_far.at(positions) - weights) if so_far else None
    if change is not None and np.average(change, weights=views) < _WEIGHT_CHANGE_THAT_MATTERS:
        return so_far
    rounded = np.round(weights[: len(effect.looks)] * _WEIGHT_STEPS) / _WEIGHT_STEPS
    return effect.model_copy(update={"looks": tuple(rounded.tolist())})
