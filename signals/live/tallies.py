"""Reports by the minute for the latest days, and as totals for the days before."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bigfair.core.hashing import KEY_BITS
from bigfair.core.metrics import LAST_POSITION, PositionEffect
from bigfair.core.ragged import Array
from bigfair.signals.reports import read_totals, reports_on
from bigfair.signals.totals import (
    EVERYONE,
    KINDS,
    MINUTES_PER_DAY,
    REMEMBERED_DAYS,
    UNLABELLED_VIEW,
    VIEW,
    Totals,
    audience_of,
    parts_of_key,
)
from bigfair.store import Dataset

OPEN_DAYS = 3  # Yesterday and today, and tomorrow for what the delay carries past midnight.
_STORED_TOTALS = ("articles", "first_minute", "sums")
_SCATTERING = 0x9E3779B97F4A7C15
_PLACED = UNLABELLED_VIEW  # a kind that no observed event has
_POSITIONS = 1 << LAST_POSITION.bit_length()


def mask_of(audience: int) -> int:
    """An article's key XOR this is its key within the audience. For everyone it is 0."""
    return audience * _SCATTERING % (1 << KEY_BITS)


def masks_of(context: Iterable[tuple[str, str]]) -> dict[str, int]:
    return {segment: mask_of(audience_of(segment, value)) for segment, value in context}


def look_up(wanted: Array, keys: Array, *columns: Array, missing: float | Array = 0) -> list[Array]:
    """Each column's rows for the wanted ones of its sorted `keys`."""
    if not len(keys):
        return [np.full((len(wanted), *each.shape[1:]), missing, float) for each in columns]
    rows = keys[:-1].searchsorted(wanted)  # Without the last key, no row lies beyond the end.
    absent = keys[rows] != wanted
    found = [column[rows] for column in columns]
    for each in found:
        each[absent] = missing
    return found


def cell_of(key: int, kind: int) -> int:
    return key * len(KINDS) + kind


class MinuteTally(NamedTuple):
    """One minute's reports. A cell is an article and a kind of report."""

    cells: Array  # distinct and sorted
    counts: Array

    @classmethod
    def of(cls, cells: list[int]) -> "MinuteTally":
        distinct, counts = np.unique(np.array(cells, np.int64), return_counts=True)
        return cls(distinct, counts.astype(np.int32))

    def joined(self, other: "MinuteTally", how: np.ufunc = np.add) -> "MinuteTally":
        if not len(self.cells) or not len(other.cells):
            return self if len(self.cells) else other
        places = self.cells.searchsorted(other.cells)
        is_new = self.cells.take(places, mode="clip") != other.cells
        counts, shared = self.counts.copy(), places[~is_new]
        counts[shared] = how(counts[shared], other.counts[~is_new])
        if not is_new.any():
            return MinuteTally(self.cells, counts)
        cells = np.insert(self.cells, places[is_new], other.cells[is_new])
        return MinuteTally(cells, np.insert(counts, places[is_new], other.counts[is_new]))


NOTHING = MinuteTally(np.zeros(0, np.int64), np.zeros(0, np.int32))


def totals_of(by_minute: Mapping[int, MinuteTally]) -> Totals:
    """The minutes must be of one day."""
    minutes, cells, counts = _end_to_end(by_minute)
    keys, kinds = np.divmod(cells, len(KINDS))
    return Totals.of(minutes % MINUTES_PER_DAY, keys, kinds, counts)


def _end_to_end(by_minute: Mapping[int, MinuteTally]) -> tuple[Array, Array, Array]:
    cells, counts = map(np.concatenate, zip(NOTHING, *by_minute.values(), strict=True))
    sizes = [len(each.cells) for each in by_minute.values()]
    return np.repeat(np.array(list(by_minute), np.int64), sizes), cells, counts


@dataclass
class Tallies:
    """Minutes and days count from 1970.

    It keeps the newest days that have reports, and asks no clock. So an old log can be replayed,
    and one event with a wrong date forgets no more than one day.
    """

    open_days: dict[int, dict[int, MinuteTally]] = field(default_factory=dict)  # and then by minute
    closed_days: dict[int, Totals] = field(default_factory=dict)

    @classmethod
    def of(cls, minutes: Array, cells: Array, counts: Array) -> "Tallies":
        order = np.lexsort((cells, minutes))
        distinct, starts = np.unique(minutes[order], return_index=True)
        tallies = cls()
        for minute, rows in zip(distinct.tolist(), np.split(order, starts)[1:], strict=True):
            tallies.add(minute, MinuteTally(cells[rows], counts[rows]))
        return tallies

    def at(self, minute: int) -> MinuteTally:
        return self.open_days.get(minute // MINUTES_PER_DAY, {}).get(minute, NOTHING)

    def add(self, minute: int, tally: MinuteTally) -> None:
        day = self.open_days.setdefault(minute // MINUTES_PER_DAY, {})
        day[minute] = day.get(minute, NOTHING).joined(tally)

    def later_by(self, minutes: int) -> "Tallies":
        """Closed days stay as they are."""
        moved = Tallies(closed_days=self.closed_days)
        for day in self.open_days.values():
            for minute, tally in day.items():
                moved.add(minute + minutes, tally)
        return moved

    @property
    def first_open_minute(self) -> int:
        return (max(self.closed_days, default=-1) + 1) * MINUTES_PER_DAY

    def close_old_days(self, weights: PositionEffect | None) -> bool:
        """Sum old days into totals, with these weights for good. Returns whether there were any."""
        closing = sorted(self.open_days)[:-OPEN_DAYS]
        for day in closing:
            earlier = [self.closed_days[day]] if day in self.closed_days else []
            by_minute = {m: weighted(each, weights) for m, each in self.open_days.pop(day).items()}
            self.closed_days[day] = Totals.joined([*earlier, totals_of(by_minute)])
        for day in sorted(self.closed_days)[:-REMEMBERED_DAYS]:
            del self.closed_days[day]
        return bool(closing)

    def to_arrays(self) -> dict[str, Array]:
        by_minute = {m: each for day in self.open_days.values() for m, each in day.items()}
        minutes, cells, counts = _end_to_end(by_minute)
        arrays = {"open/minutes": minutes, "open/cells": cells, "open/counts": counts}
        for day, totals in self.closed_days.items():
            fields = zip(_STORED_TOTALS, totals, strict=True)
            arrays |= {f"closed/{day}/{name}": each for name, each in fields}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Tallies":
        tallies = cls.of(arrays["open/minutes"], arrays["open/cells"], arrays["open/counts"])
        for day in {name.split("/")[1] for name in arrays if name.startswith("closed/")}:
            fields = (arrays[f"closed/{day}/{name}"] for name in _STORED_TOTALS)
            tallies.closed_days[int(day)] = Totals(*fields)
        return tallies


def placed_cell(key: int, position: int) -> int:
    """A view with a position is counted again here, unweighted, so each model can weigh it itself.

    The position replaces the key's lowest bits. The other bits are enough to find the view's cell.
    """
    return cell_of(key - key % _POSITIONS + min(position, LAST_POSITION), _PLACED)


def weighted(observed: MinuteTally, weights: PositionEffect | None) -> MinuteTally:
    """As the ETL counts the same events with these weights of views."""
    keys, kinds = np.divmod(observed.cells, len(KINDS))
    is_placed = kinds == _PLACED
    counts = observed.counts
    if weights:
        articles, positions = np.divmod(keys[is_placed], _POSITIONS)
        views = np.flatnonzero(kinds == VIEW)
        own_views = views[(keys[views] // _POSITIONS).searchsorted(articles)]
        extra = counts[is_placed] * (weights.at(positions) - 1)
        counts = counts + np.bincount(own_views, extra, len(counts)).astype(float)
    return MinuteTally(observed.cells[~is_placed], counts[~is_placed])


def tallies_of(
    dataset: Dataset, news_keys: Array, audiences: Collection[int], by_day: range, by_minute: range
) -> Tallies:
    """A dataset's counts, of everyone and of these audiences. `news_keys` is by news index."""
    wanted = np.unique([EVERYONE, *audiences])
    masks = np.array([mask_of(each) for each in wanted.tolist()])

    def live_keys(stored_keys: Array) -> tuple[Array, Array]:
        """Which rows are wanted, and their keys."""
        whose, news = parts_of_key(stored_keys)
        rows = np.flatnonzero(np.isin(whose, wanted))
        return rows, news_keys[news[rows]] ^ masks[wanted.searchsorted(whose[rows])]

    found = []
    for day in by_minute:
        reports = reports_on(dataset, day)
        rows, keys = live_keys(reports.keys)
        minutes = reports.minutes[rows].astype(np.int64) + day * MINUTES_PER_DAY
        found.append((minutes, keys * len(KINDS) + reports.kinds[rows], reports.counts[rows]))
    tallies = Tallies.of(*map(np.concatenate, zip(*found, strict=True)))
    days = dataset.require_popularity().days
    for day in days.keys() & by_day:
        totals = read_totals(dataset.location, days[day])
        rows, keys = live_keys(totals.keys)
        rows = rows[np.argsort(keys)]
        tallies.closed_days[day] = Totals(
            np.sort(keys), totals.first_minute[rows], totals.sums[rows]
        )
    return tallies
