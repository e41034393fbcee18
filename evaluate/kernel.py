"""The kernel of every evaluation: from scored impressions to rows of whole numbers that add up."""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import mix
from bigfair.core.metrics import (
    HEAVY_AND_COLD,
    METRICS,
    UNIT,
    impression_metrics,
    is_cold,
    weighted_metrics,
)
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.plan import MOST_VALUES, CountingPlan, ScoredBatch
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

GROUPS = 1024  # of users, by a hash. Intervals resample these.
TOP = 3  # the places of an impression that count as shown
# Ages are counted in bins that are 1% wide, so that tasks' counts add up to a median.
BINS_PER_E, AGE_BINS = 100, 2_000  # up to some 900 years


class Kind(IntEnum):
    """What a row of `TALLIES` counts. Where a segment is meant, `number` 0 is history length."""

    IMPRESSIONS = 0  # all of them, also those that cannot be measured
    METRICS = 1  # for a segment's group of users and cell: the impressions, `METRICS`, and weight
    LOGGED_OUT = 2  # for a segment's cell: its logged-out impressions
    SHOWN = 3  # for an article: how often it was a candidate, for heavy and for cold users
    ON_TOP = 4  # and how often it came among the first
    AGES = 5  # for a bin: the first places that went to articles of that age, likewise
    EXAMPLE = 6  # for an example's article: 1, its rank, and whether it was clicked
    # From here on, rows with one key combine their bits, and are then counted by those bits.
    USER = 7  # for a user: the cells of history length that they were seen in
    USER_OF_VALUE = 8  # for a user and a value: its number, above a heavy bit and a cold bit
    VALUES_OF_USER = 9  # for a user: `value_bits` of all their impressions, and of the cold ones


KEYS = ("source", "kind", "number", "key")
SUMS = tuple(f"sum_{place}" for place in range(2 + len(METRICS)))
TALLIES = pa.schema(
    dict.fromkeys(KEYS[:-1], pa.int32()) | dict.fromkeys([KEYS[-1], *SUMS], pa.int64())
)


_DIGITS = MOST_VALUES.bit_length()
VALUE_BITS = 2 * _DIGITS


def value_bits(numbers: Array) -> Array:
    """A number's bits, then their inverse. The OR of two different ones then equals no number's."""
    bits: Array = numbers << _DIGITS | ~numbers & (2**_DIGITS - 1)
    return bits


def tally(batches: Iterable[ScoredBatch], plan: CountingPlan) -> Iterator[pa.Table]:
    """One task's `TALLIES`. Rows with equal `KEYS` add up, but those of a user combine their bits."""
    tallies = _Tallies(plan)
    for batch in batches:
        yield from tallies.add(batch)
    yield from tallies.rest()


class _Tallies:
    """Rows that would recur with every batch are summed here, and leave only at the end."""

    def __init__(self, plan: CountingPlan) -> None:
        self._plan = plan
        self._grids: dict[tuple[int, Kind, int], Array] = {}

    def add(self, batch: ScoredBatch) -> Iterator[pa.Table]:
        source, shown = batch.source, batch.shown
        labels = Ragged.from_bytes(shown["labels"], np.int8)
        sums = self._sums(batch, labels)
        users, logged_out = shown["user"].to_numpy(), shown["logged_out"].to_numpy()
        groups = (users.view(np.uint64) % GROUPS).astype(np.int64)
        measured = sums[:, 0] > 0
        self._add(source, Kind.IMPRESSIONS, 0, np.array([[len(shown)]]))
        for number, (size, cells) in enumerate(self._cells(shown)):
            grid = self._grid(source, Kind.METRICS, number, (GROUPS * size, len(SUMS)))
            np.add.at(grid, groups * size + cells, sums)
            if source == 0:
                anonymous = np.bincount(cells[measured & logged_out], minlength=size)
                self._add(source, Kind.LOGGED_OUT, number, anonymous[:, None])
                people = measured & ~logged_out
                yield from _users_seen(number, users[people], cells[people])
        if "news" in shown.column_names:
            yield from self._add_rankings(batch, labels)

    def rest(self) -> Iterator[pa.Table]:
        for (source, kind, number), grid in self._grids.items():
            keys = np.flatnonzero(grid.any(1))
            yield _rows(source, kind, number, keys, grid[keys])

    def _sums(self, batch: ScoredBatch, labels: Ragged) -> Array:
        """For each impression: 1 if it can be measured, then its metrics and weight in `UNIT`."""
        shown, effect = batch.shown, self._plan.position_effect
        clicks = labels.where(labels.values > 0).lengths
        measured = (clicks > 0) & (clicks < labels.lengths)
        if effect and not shown["positions"].null_count:
            looks = effect.at(Ragged.from_bytes(shown["positions"], np.int16).values)
            metrics, weights = weighted_metrics(labels, batch.scores, looks, self._plan.scrolling)
        else:
            metrics, weights = np.nan_to_num(impression_metrics(labels, batch.scores)), measured
        units = np.rint(np.column_stack([metrics, weights]) * UNIT).astype(np.int64)
        return np.column_stack([measured, units])

    def _cold(self, shown: pa.Table) -> Array:
        return is_cold(shown["history_length"].to_numpy(), self._plan.buckets.cold_threshold)

    def _cells(self, shown: pa.Table) -> Iterator[tuple[int, Array]]:
        """For each segment: how many cells it has, and each impression's."""
        buckets, segments = self._plan.buckets, self._plan.segments
        yield buckets.cells, buckets.cell_of(shown["history_length"].to_numpy())
        if segments and "values" in shown.column_names:
            values = Ragged.from_bytes(shown["values"], np.int16).values.reshape(len(shown), -1)
            for segment, numbers in zip(segments, values.T, strict=True):
                yield segment.cells, segment.cell_of(numbers, self._cold(shown))

    def _add_rankings(self, batch: ScoredBatch, labels: Ragged) -> Iterator[pa.Table]:
        plan, source, shown = self._plan, batch.source, batch.shown
        news = Ragged.from_bytes(shown["news"], np.int32).values
        scores = Ragged(batch.scores, labels.lengths)
        impressions, cold = shown["impression"].to_numpy(), self._cold(shown)[labels.rows]

        def lots(places: Array) -> Array:
            """Ties fall by a hash of the impression and the article, so no order of rows matters."""
            return mix(impressions[labels.rows[places]], plan.news_hashes[news[places]])

        def count(kind: Kind, keys: Array, are_cold: Array, size: int) -> None:
            counts = np.bincount(2 * keys + are_cold, minlength=2 * size)
            self._add(source, kind, 0, counts.reshape(size, 2))

        top = _top_places(scores, lots)
        count(Kind.SHOWN, news, cold, len(plan.first_seen))
        count(Kind.ON_TOP, news[top], cold[top], len(plan.first_seen))
        if "time" in shown.column_names:
            ages = shown["time"].to_numpy()[labels.rows[top]] - plan.first_seen[news[top]]
            bins = np.rint(BINS_PER_E * np.log1p(ages.clip(0) / MICROSECONDS_PER_MINUTE))
            count(Kind.AGES, bins.astype(np.int64).clip(max=AGE_BINS - 1), cold[top], AGE_BINS)

        examples = shown["example"].to_numpy()
        for row in np.flatnonzero(examples >= 0).tolist():
            places = scores.starts[row] + np.arange(scores.lengths[row])
            places = places[np.lexsort((lots(places), -scores.values[places]))]
            ranks, clicked = np.arange(1, len(places) + 1), labels.values[places]
            first_showings = np.unique(news[places], return_index=True)[1]
            listed = first_showings[(ranks <= TOP)[first_showings] | (clicked[first_showings] > 0)]
            sums = np.column_stack([np.ones_like(ranks), ranks, clicked])
            yield _rows(source, Kind.EXAMPLE, examples[row], news[places[listed]], sums[listed])

    def _add(self, source: int, kind: Kind, number: int, sums: Array) -> None:
        self._grid(source, kind, number, sums.shape)[:] += sums

    def _grid(self, source: int, kind: Kind, number: int, shape: tuple[int, ...]) -> Array:
        if (source, kind, number) not in self._grids:
            self._grids[source, kind, number] = np.zeros(shape, np.int64)
        return self._grids[source, kind, number]


def _users_seen(segment: int, users: Array, cells: Array) -> Iterator[pa.Table]:
    def combined(kind: Kind, keys: Array, bits: Array) -> pa.Table:
        distinct, which = np.unique(keys, return_inverse=True)
        seen = np.zeros(len(distinct), np.int64)
        np.bitwise_or.at(seen, which, bits)
        return _rows(0, kind, segment, distinct, seen[:, None])

    if not segment:
        yield combined(Kind.USER, users, 1 << cells)
        return
    values, cold = np.divmod(cells, len(HEAVY_AND_COLD))
    pairs = mix(users, values).view(np.int64)
    yield combined(Kind.USER_OF_VALUE, pairs, values << len(HEAVY_AND_COLD) | 1 << cold)
    bits = value_bits(values)
    yield combined(Kind.VALUES_OF_USER, users, bits << VALUE_BITS | bits * cold)


def _top_places(scores: Ragged, lots: Callable[[Array], Array]) -> Array:
    """The places, among all candidates, of each impression's `TOP` best."""
    rows = scores.rows
    left, is_left = scores.values.astype(np.float64), np.ones(len(rows), bool)
    # A few passes for the maximum take a tenth of the time of a sort.
    for _ in range(TOP):
        best = np.maximum.reduceat(left, scores.starts)
        tied = np.flatnonzero((left == best[rows]) & is_left)
        tied = tied[np.lexsort((lots(tied), rows[tied]))]
        winners = tied[np.diff(rows[tied], prepend=-1) > 0]
        left[winners], is_left[winners] = -np.inf, False
    return np.flatnonzero(~is_left)


def _rows(source: int, kind: Kind, number: int, keys: Array, sums: Array) -> pa.Table:
    fixed = [np.full(len(keys), each, np.int32) for each in (source, kind, number)]
    unused = [np.zeros(len(keys), np.int64)] * (len(SUMS) - sums.shape[1])
    return pa.table([*fixed, keys, *sums.T, *unused], TALLIES.names).cast(TALLIES)
