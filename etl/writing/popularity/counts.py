"""The first step: count one day's reports by minute and article."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import CLICK, KINDS, MINUTES_PER_DAY, UNLABELLED_VIEW, VIEW, growth
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part
from bigfair.store.popularity import SUMS

MICROSECONDS_PER_MINUTE = 60 * 10**6
_ARTICLE_BITS, _KIND_BITS = 31, 2


def count_reports(location: Location, parts: Iterable[Part], day: int, delay: int) -> pa.Table:
    """minute, news_index, kind and count, in that order. Memory does not grow with the parts."""
    keys, counts = np.zeros((2, 0), np.int64)
    for part in parts:
        fresh = _keys(Reports.read(location, part, day, delay))
        fresh, repeats = np.unique(fresh, return_counts=True)
        keys, counts = np.append(keys, fresh), np.append(counts, repeats)
        order = np.argsort(keys, kind="stable")  # which merges sorted runs
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        keys, counts = keys[order[firsts]], np.add.reduceat(counts[order], firsts)
    return pa.table(
        {
            "minute": (keys >> (_ARTICLE_BITS + _KIND_BITS)).astype(np.int16),
            "news_index": (keys >> _KIND_BITS & (1 << _ARTICLE_BITS) - 1).astype(np.int32),
            "kind": (keys & (1 << _KIND_BITS) - 1).astype(np.int8),
            "count": counts.astype(np.int32),
        }
    )


@dataclass(frozen=True)
class Reports:
    """Of a part's candidates, end to end. Minutes count from the start of a given day."""

    shown: Ragged
    view_minutes: Array
    labelled: Array
    clicked: Array  # places among the candidates
    click_minutes: Array

    @classmethod
    def read(cls, location: Location, part: Part, day: int, delay: int) -> "Reports":
        table = tables.read_table(location, part.impressions, ["time", "candidates", "labels"])
        shown, labels = (Ragged.from_arrow(table[name]) for name in ("candidates", "labels"))
        labelled = np.repeat(labels.lengths > 0, shown.lengths)
        clicked = np.flatnonzero(labelled)[labels.values > 0]
        midnight = day * MINUTES_PER_DAY * MICROSECONDS_PER_MINUTE
        began = table["time"].cast(pa.int64()).to_numpy() + delay * 10**6 - midnight
        viewed_at = np.repeat(began, shown.lengths)
        clicked_at = viewed_at[clicked]
        if part.waits:
            waits = Ragged.from_bytes(tables.read_table(location, part.waits)["waits"], np.int64)
            viewed_at = viewed_at + waits.values[::2]
            clicked_at = clicked_at + waits.values[1::2][clicked]
        return cls(
            shown=shown,
            view_minutes=viewed_at // MICROSECONDS_PER_MINUTE,
            labelled=labelled,
            clicked=clicked,
            click_minutes=clicked_at // MICROSECONDS_PER_MINUTE,
        )


def _keys(reports: Reports) -> Array:
    """A sortable key for each view and click that is reported on the day."""

    def keys(minutes: Array, news: Array, kinds: Array | int) -> Array:
        joined: Array = (minutes << _ARTICLE_BITS | news) << _KIND_BITS | kinds
        return joined[(minutes >= 0) & (minutes < MINUTES_PER_DAY)]

    news = reports.shown.values
    views = keys(reports.view_minutes, news, np.where(reports.labelled, VIEW, UNLABELLED_VIEW))
    return np.append(views, keys(reports.click_minutes, news[reports.clicked], CLICK))


def totals_of(reports: pa.Table) -> pa.Table:
    """What later days need of one: each article's first minute, and its sums."""
    minutes, news, kinds, counts = (column.to_numpy() for column in reports.columns)
    first = np.full(news.max(initial=0) + 1, MINUTES_PER_DAY, np.int16)
    np.minimum.at(first, news, minutes)
    cells = news.astype(np.int64) * len(KINDS) + kinds
    by_half_life = [
        np.bincount(cells, counts * weights[minutes], len(first) * len(KINDS))
        for weights in growth(np.arange(MINUTES_PER_DAY)).T
    ]
    sums = np.column_stack(by_half_life).reshape(len(first), -1)
    seen = np.flatnonzero(first < MINUTES_PER_DAY)
    return pa.table([seen, first[seen], *sums[seen].T], ["news_index", "first_minute", *SUMS.names])
