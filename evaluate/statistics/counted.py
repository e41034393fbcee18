"""The tallies of all tasks, added up, as the objects that results are made from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array
from bigfair.evaluate.counting.kernel import GROUPS, SUMS, VALUE_BITS, Kind, value_bits
from bigfair.evaluate.counting.top import AGE_BINS
from bigfair.evaluate.results import RankedNews
from bigfair.evaluate.sources.shown import CountingPlan
from bigfair.evaluate.statistics.totals import MetricTotals


@dataclass(frozen=True)
class Audience:
    """How many users and logged-out impressions each cell of history length has."""

    seen_in: Array  # sets of cells, written as bits
    users_of_each: Array
    logged_out_by_cell: Array  # impressions

    def users(self, cells: slice) -> int:
        wanted = np.sum(1 << np.arange(len(self.logged_out_by_cell))[cells])
        return int(self.users_of_each[self.seen_in & wanted != 0].sum())

    def logged_out(self, cells: slice) -> int:
        return int(self.logged_out_by_cell[cells].sum())


@dataclass(frozen=True)
class Headcount:
    """Of some impressions, such as those with one value of a segment."""

    users: int
    cold_users: int  # who have a cold impression among them
    logged_out_impressions: int

    @property
    def readers(self) -> int:
        return self.users + self.logged_out_impressions

    @property
    def cold_share(self) -> float | None:
        return self.cold_users / self.users if self.users else None


@dataclass(frozen=True)
class Exposure:
    """Each array has a column for each of `HEAVY_AND_COLD`."""

    shown: Array  # by article
    on_top: Array
    ages: Array  # by bin


@dataclass(frozen=True)
class CountedScores:
    """One table of scores. Once added up, a row about users counts the users with those bits."""

    plan: CountingPlan
    tallies: pa.Table

    @classmethod
    def of(cls, plan: CountingPlan, added_up: pa.Table, source: int) -> "CountedScores":
        return cls(plan, added_up.filter(pc.field("source") == source))

    def totals(self, segment: int = 0) -> MetricTotals:
        """By history length, or for the plan's segments from 1."""
        cells = self._cells(segment)
        sums = self._grid(Kind.METRICS, segment, GROUPS * cells).reshape(GROUPS, cells, -1)
        return MetricTotals(sums, rows=int(self._grid(Kind.IMPRESSIONS, 0, 1)[0, 0]))

    def audience(self) -> Audience:
        """Users are counted only for the first table of scores."""
        bits, sums = self._rows(Kind.USER, 0)
        return Audience(bits, sums[:, 0], self._grid(Kind.LOGGED_OUT, 0, self._cells(0))[:, 0])

    def headcounts(self, segment: int) -> list[tuple[Headcount, Headcount]]:
        """For each value: of its own impressions, and of all others. Only the first source has them."""
        numbers = np.arange(len(self.plan.segments[segment - 1].values))
        anonymous = self._grid(Kind.LOGGED_OUT, segment, self._cells(segment))[:, 0]
        anonymous = anonymous.reshape(-1, len(HEAVY_AND_COLD)).sum(1)

        bits, sums = self._rows(Kind.USER_OF_VALUE, segment)
        values, is_cold = bits >> len(HEAVY_AND_COLD), bits >> HEAVY_AND_COLD.index("cold") & 1
        own = [np.bincount(values, sums[:, 0] * wanted, len(numbers)) for wanted in (1, is_cold)]

        bits, sums = self._rows(Kind.VALUES_OF_USER, segment)
        rest = [
            [sums[(seen != 0) & (seen != only), 0].sum() for only in value_bits(numbers)]
            for seen in np.divmod(bits, 2**VALUE_BITS)
        ]
        sides = np.array([[*own, anonymous], [*rest, anonymous.sum() - anonymous]], np.int64)
        return [(Headcount(*a), Headcount(*b)) for a, b in sides.transpose(2, 0, 1).tolist()]

    def exposure(self) -> Exposure | None:
        """None without news ids."""
        articles = len(self.plan.first_seen)
        sizes = {Kind.SHOWN: articles, Kind.ON_TOP: articles, Kind.AGES: AGE_BINS}
        grids = [
            self._grid(kind, 0, size)[:, : len(HEAVY_AND_COLD)] for kind, size in sizes.items()
        ]
        return Exposure(*grids) if grids[0].any() else None

    def example(self, number: int, titles: pa.Array | pa.ChunkedArray) -> list[RankedNews]:
        """Its first candidates and its clicks, best first."""
        news, sums = self._rows(Kind.EXAMPLE, number)
        rows = zip(sums[:, 1].tolist(), news.tolist(), sums[:, 2].tolist(), strict=True)
        return [
            RankedNews(title=titles[article].as_py(), rank=rank, clicked=bool(clicked))
            for rank, article, clicked in sorted(rows)
        ]

    def _cells(self, segment: int) -> int:
        return self.plan.segments[segment - 1].cells if segment else self.plan.buckets.cells

    def _rows(self, kind: Kind, number: int) -> tuple[Array, Array]:
        rows = self.tallies.filter((pc.field("kind") == int(kind)) & (pc.field("number") == number))
        return rows["key"].to_numpy(), np.column_stack([rows[name].to_numpy() for name in SUMS])

    def _grid(self, kind: Kind, number: int, size: int) -> Array:
        keys, sums = self._rows(kind, number)
        grid = np.zeros((size, len(SUMS)), np.int64)
        grid[keys] = sums
        return grid
