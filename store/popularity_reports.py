"""One day's reports of views and clicks, counted from a dataset's impressions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import (
    CLICK,
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    UNLABELLED_VIEW,
    VIEW,
)
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part

ARTICLE_BITS = 31
_KIND_BITS = 2
_SECONDS_PER_DAY = 86_400


def days_reached(part: Part, delay: int) -> range:
    """Those on which its events may be reported."""
    later_days = -(-(delay + part.longest_wait_seconds) // _SECONDS_PER_DAY)
    return range(part.day_number, part.day_number + later_days + 1)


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
            "minute": (keys >> (ARTICLE_BITS + _KIND_BITS)).astype(np.int16),
            "news_index": (keys >> _KIND_BITS & (1 << ARTICLE_BITS) - 1).astype(np.int32),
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
        joined: Array = (minutes << ARTICLE_BITS | news) << _KIND_BITS | kinds
        return joined[(minutes >= 0) & (minutes < MINUTES_PER_DAY)]

    news = reports.shown.values
    views = keys(reports.view_minutes, news, np.where(reports.labelled, VIEW, UNLABELLED_VIEW))
    return np.append(views, keys(reports.click_minutes, news[reports.clicked], CLICK))
