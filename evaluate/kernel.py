"""The kernel of every evaluation: from scored impressions to rows of whole numbers that add up.

A *source* is one table of scores, such as a checkpoint's. Readers are counted only in source 0.
"""

import itertools
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.hashing import mix
from bigfair.core.metrics import METRICS, UNIT, impression_metrics, is_cold, weighted_metrics
from bigfair.core.ragged import Array, Ragged, starts_of_runs
from bigfair.evaluate.plan import BUCKETS, CountingPlan, can_be_measured, identities
from bigfair.evaluate.workers import Step, Workers
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

GROUPS = 1024  # of users, by a hash. Intervals resample these.
TOP = 3  # the places of an impression that count as shown
ALL_VALUES = -1  # of a segment. Their readers come last in a grid of headcounts.
# Ages are counted in bins that are 1% wide, so that tasks' counts add up to a median.
BINS_PER_E, AGE_BINS = 100, 2_000  # up to some 900 years


class Kind(IntEnum):
    """What a row of `TALLIES` counts for its `key`. Its `number` is a segment's or an example's."""

    IMPRESSIONS = 0  # all of them, also those that cannot be measured
    METRICS = 1  # for a group of users and a cell: the impressions, `METRICS`, and their weight
    SEEN = 2  # for a user: a cell that they were seen in. Adding up turns these into the next kind.
    USERS = 3  # as `_headcounts` gives them
    LOGGED_OUT = 4  # likewise, of logged-out impressions
    SHOWN = 5  # for an article: how often it was a candidate, for heavy and for cold users
    ON_TOP = 6  # and how often it came among the first
    AGES = 7  # for a bin: the first places that went to articles of that age, likewise
    EXAMPLE = 8  # for a rank and the article that has it: whether that was clicked
    FAULT = 9  # for a way in which predictions do not match: the impressions, of which `id` is one


_NAME = ["source", "kind", "number"]
_SUMS = [f"sum_{place}" for place in range(2 + len(METRICS))]
TALLIES = pa.schema(
    dict.fromkeys(_NAME, pa.int32())
    | dict.fromkeys(["key", *_SUMS], pa.int64())
    | {"id": pa.string()}
)


class ScoredBatch(NamedTuple):
    source: int
    shown: pa.Table
    scores: Array  # of all candidates, end to end


class Audience(NamedTuple):
    users: int
    logged_out_impressions: int

    @property
    def readers(self) -> int:
        return self.users + self.logged_out_impressions


class Tallies:
    """The rows of all sources, once added up."""

    def __init__(self, plan: CountingPlan) -> None:
        self.plan = plan
        self.sources = itertools.count()  # which numbers them
        self._rows: dict[tuple[int, ...], pa.Table] = {}
        self._headcounts: dict[tuple[Kind, int], Array] = {}

    def count(self, workers: Workers, items: Any, *steps: Step) -> None:
        """Of a job whose last step yields all `TALLIES` of some sources."""
        add_up = Step(partial(_added_up, self.plan), TALLIES, by="key")
        rows = _summed(workers.run(items, *steps, add_up))
        rows = rows.sort_by([(name, "ascending") for name in [*_NAME, "key"]])
        starts = np.flatnonzero(starts_of_runs(*rows.select(_NAME).columns)).tolist()
        for start, end in itertools.pairwise([*starts, len(rows)]):
            self._rows[tuple(rows[name][start].as_py() for name in _NAME)] = rows[start:end]

    def rows(self, source: int, kind: Kind, number: int = 0) -> pa.Table:
        return self._rows.get((source, kind, number), TALLIES.empty_table())

    def grid(self, source: int, kind: Kind, number: int, keys: int) -> Array:
        """The sums of every key from 0, also of those that have no row."""
        rows = self.rows(source, kind, number)
        grid = np.zeros((keys, len(_SUMS)), np.int64)
        grid[rows["key"].to_numpy()] = np.column_stack([rows[name].to_numpy() for name in _SUMS])
        return grid

    def audience(
        self,
        bucket: str = "overall",
        value: int = ALL_VALUES,
        segment: int = 0,
        of_rest: bool = False,
    ) -> Audience:
        """Of a bucket's impressions: all of them, those with one value, or the rest."""
        keys, counts = len(BUCKETS) * (self.plan.values_in(segment) + 1), []
        for kind in (Kind.USERS, Kind.LOGGED_OUT):
            if (kind, segment) not in self._headcounts:
                self._headcounts[kind, segment] = self.grid(0, kind, segment, keys)
            key = len(BUCKETS) * value + list(BUCKETS).index(bucket)
            counts.append(int(self._headcounts[kind, segment][key, int(of_rest)]))
        return Audience(*counts)


def tally(plan: CountingPlan, batches: Iterable[ScoredBatch]) -> Iterator[pa.Table]:
    """One task's `TALLIES`. Rows that would recur with every batch are summed here first."""
    grids: dict[tuple[int, Kind, int], Array] = {}
    for batch in batches:
        source, shown = batch.source, batch.shown
        labels = Ragged.from_bytes(shown["labels"], np.int8)
        measured = can_be_measured(labels)
        sums = _metric_sums(plan, batch, labels, measured)
        users, logged_out = shown["user"].to_numpy(), shown["logged_out"].to_numpy()
        groups = (users.view(np.uint64) % GROUPS).astype(np.int64)
        counts = {(Kind.IMPRESSIONS, 0): np.array([[len(shown)]])}
        for segment, cells in enumerate(plan.cells(shown)):
            values = plan.values_in(segment)
            if (name := (source, Kind.METRICS, segment)) not in grids:
                grids[name] = np.zeros((GROUPS * 2 * values, len(_SUMS)), np.int64)
            np.add.at(grids[name], groups * 2 * values + cells, sums)
            if source == 0:
                alone, known = (
                    np.flatnonzero(measured & each) for each in (logged_out, ~logged_out)
                )
                counts[Kind.LOGGED_OUT, segment] = _headcounts(alone, cells[alone], values)
                once = known[np.unique(mix(users[known], cells[known]), return_index=True)[1]]
                yield rows_of(source, Kind.SEEN, segment, users[once], cells[once, None])
        if "news" in shown.column_names:
            rankings = _Rankings(plan, batch, labels)
            counts |= {(kind, 0): grid for kind, grid in rankings.counts()}
            yield from rankings.examples()
        for (kind, number), grid in counts.items():
            grids[source, kind, number] = grids.get((source, kind, number), 0) + grid
    yield from (_rows_of_grid(*name, grid) for name, grid in grids.items())


def rows_of(
    source: int, kind: Kind, number: int, keys: Array, sums: Array, id_: str | None = None
) -> pa.Table:
    name = [np.full(len(keys), each, np.int32) for each in (source, kind, number)]
    unused = [np.zeros(len(keys), np.int64)] * (len(_SUMS) - sums.shape[1])
    ids = pa.repeat(pa.scalar(id_, pa.string()), len(keys))
    return pa.table([*name, keys, *sums.T, *unused, ids], TALLIES.names).cast(TALLIES)


def _rows_of_grid(source: int, kind: Kind, number: int, grid: Array) -> pa.Table:
    keys = np.flatnonzero(grid.any(1))
    return rows_of(source, kind, number, keys, grid[keys])


def _metric_sums(plan: CountingPlan, batch: ScoredBatch, labels: Ragged, measured: Array) -> Array:
    """For each impression: 1 if it can be measured, then its metrics and weight in `UNIT`."""
    effect = plan.position_effect
    if effect and "positions" in batch.shown.column_names:
        looks = effect.at(Ragged.from_bytes(batch.shown["positions"], np.int16).values)
        metrics, weights = weighted_metrics(labels, batch.scores, looks, plan.scrolling)
    else:
        metrics, weights = np.nan_to_num(impression_metrics(labels, batch.scores)), measured
    units = np.rint(np.column_stack([metrics, weights]) * UNIT).astype(np.int64)
    return np.column_stack([measured, units])


class _Rankings:
    """Of a batch with details. A *place* is a candidate's among all of the batch's."""

    def __init__(self, plan: CountingPlan, batch: ScoredBatch, labels: Ragged) -> None:
        self._plan, self._labels = plan, labels
        self._source, self._shown, self._scores = batch
        self._news = Ragged.from_bytes(batch.shown["news"], np.int32).values

    def counts(self) -> Iterator[tuple[Kind, Array]]:
        plan, shown, news, rows = self._plan, self._shown, self._news, self._labels.rows
        top = self._top()
        cold = is_cold(shown["history_length"].to_numpy(), plan.cold_threshold)

        def count(keys: Array, places: Array | slice, size: int) -> Array:
            return np.bincount(2 * keys + cold[rows[places]], minlength=2 * size).reshape(size, 2)

        yield Kind.SHOWN, count(news, slice(None), len(plan.first_seen))
        yield Kind.ON_TOP, count(news[top], top, len(plan.first_seen))
        if "time" in shown.column_names:
            ages = shown["time"].to_numpy()[rows[top]] - plan.first_seen[news[top]]
            bins = np.rint(BINS_PER_E * np.log1p(ages.clip(0) / MICROSECONDS_PER_MINUTE))
            yield Kind.AGES, count(bins.astype(np.int64).clip(max=AGE_BINS - 1), top, AGE_BINS)

    def examples(self) -> Iterator[pa.Table]:
        """The first candidates and the clicks of each."""
        labels, wanted = self._labels, np.array(self._plan.examples, np.uint64)
        for number, row in np.argwhere(wanted[:, None] == identities(self._shown)):
            places = labels.starts[row] + np.arange(labels.lengths[row])
            places = places[np.lexsort((self._lots(places), -self._scores[places]))]
            news, clicked = self._news[places], labels.values[places]
            ranks = np.unique(news, return_index=True)[1]  # of first showings, from 0
            ranks = ranks[(ranks < TOP) | (clicked[ranks] > 0)]
            keys = (ranks + 1) * len(self._plan.first_seen) + news[ranks]
            yield rows_of(self._source, Kind.EXAMPLE, number, keys, clicked[ranks, None])

    def _top(self) -> Array:
        """The places of each impression's `TOP` best."""
        rows = self._labels.rows
        left = self._scores.astype(np.float64)
        is_left = np.ones(len(rows), bool)
        # A few passes for the maximum take a tenth of the time of a sort.
        for _ in range(TOP):
            best = np.maximum.reduceat(left, self._labels.starts)
            tied = np.flatnonzero((left == best[rows]) & is_left)
            tied = tied[np.lexsort((self._lots(tied), rows[tied]))]
            winners = tied[np.diff(rows[tied], prepend=-1) > 0]
            left[winners], is_left[winners] = -np.inf, False
        return np.flatnonzero(~is_left)

    def _lots(self, places: Array) -> Array:
        """Ties fall by a hash of the impression and the article, so no order of rows matters."""
        impressions = self._shown["impression"].to_numpy()[self._labels.rows[places]]
        return mix(impressions, self._plan.news_hashes[self._news[places]])


def _added_up(plan: CountingPlan, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Each table has all rows of its users, so none of them is counted twice."""
    is_seen = pc.field("kind") == int(Kind.SEEN)
    segments = range(1 + len(plan.segments))
    counts: dict[int, Array] = {}
    for rows in tables:
        yield _summed(rows.filter(~is_seen))
        for segment in segments:
            seen = rows.filter(is_seen & (pc.field("number") == segment))
            users, cells = (seen[name].to_numpy() for name in ("key", "sum_0"))
            more = _headcounts(users, cells, plan.values_in(segment))
            counts[segment] = counts.get(segment, 0) + more
    yield from (_rows_of_grid(0, Kind.USERS, segment, grid) for segment, grid in counts.items())


def _summed(rows: pa.Table) -> pa.Table:
    figures = [*((name, "sum") for name in _SUMS), ("id", "min")]
    summed = rows.group_by([*_NAME, "key"], use_threads=False).aggregate(figures)
    return pa.table(summed.select([*_NAME, "key", *map("_".join, figures)]).columns, TALLIES)


def _headcounts(readers: Array, cells: Array, values: int) -> Array:
    """Distinct readers for each value and bucket: of its impressions, and of all other values'.

    After the last value come the readers of all impressions.
    """
    readers = np.unique(readers, return_inverse=True)[1]
    counts = np.zeros((values + 1, len(BUCKETS), 2), np.int64)
    for place, bucket in enumerate(BUCKETS.values()):
        wanted = np.isin(cells, np.arange(2 * values)[bucket])
        reader, value = np.divmod(np.unique(readers[wanted] * values + cells[wanted] // 2), values)
        values_of = np.bincount(reader)
        with_no_other = np.bincount(value[values_of[reader] == 1], minlength=values)
        counts[-1, place, 0] = everyone = np.count_nonzero(values_of)
        counts[:-1, place, 0] = np.bincount(value, minlength=values)
        counts[:-1, place, 1] = everyone - with_no_other
    return counts.reshape(-1, 2)
