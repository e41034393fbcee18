"""The tallies of all tasks, added up, as the objects that results are made from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.buckets import HEAVY_AND_COLD
from bigfair.core.ragged import Array
from bigfair.evaluate.counting.kernel import GROUPS, SUMS, VALUE_BITS, Kind, value_bits
from bigfair.evaluate.counting.top import AGE_BINS
from bigfair.evaluate.sources.shown import Plan
from bigfair.evaluate.statistics.audience import Audience, Headcount
from bigfair.evaluate.statistics.totals import Totals


@dataclass(frozen=True)
class Placed:
    news: int
    rank: int
    clicked: bool


@dataclass(frozen=True)
class Exposure:
    """Each array has a column for each of `HEAVY_AND_COLD`."""

    shown: Array  # by article
    on_top: Array
    ages: Array  # by bin


@dataclass(frozen=True)
class Counted:
    """One table of scores. Once added up, a row about users counts the users with those bits."""

    plan: Plan
    tallies: pa.Table

    @classmethod
    def of(cls, plan: Plan, added_up: pa.Table, source: int) -> "Counted":
        return cls(plan, added_up.filter(pc.field("source") == source))

    def totals(self, segment: int = 0) -> Totals:
        """By history length, or for the plan's segments from 1."""
        cells = self._cells(segment)
        sums = self._grid(Kind.METRICS, segment, GROUPS * cells).reshape(GROUPS, cells, -1)
        return Totals(sums, rows=int(self._grid(Kind.IMPRESSIONS, 0, 1)[0, 0]))

    def audience(self) -> Audience:
        """Only the first source has one."""
        bits, sums = self._rows(Kind.USER, 0)
        return Audience(bits, sums[:, 0], self._grid(Kind.LOGGED_OUT, 0, self._cells(0))[:, 0])

    def headcounts(self, segment: int) -> list[tuple[Headcount, Headcount]]:
        """For each value: of its own impressions, and of all others. Only the first source has them."""
        numbers = np.arange(len(self.plan.segments[segment - 1].values))
        strangers = self._grid(Kind.LOGGED_OUT, segment, self._cells(segment))[:, 0]
        strangers = strangers.reshape(-1, len(HEAVY_AND_COLD)).sum(1)

        bits, sums = self._rows(Kind.USER_OF_VALUE, segment)
        values, is_cold = bits >> len(HEAVY_AND_COLD), bits >> HEAVY_AND_COLD.index("cold") & 1
        own = [np.bincount(values, sums[:, 0] * wanted, len(numbers)) for wanted in (1, is_cold)]

        bits, sums = self._rows(Kind.VALUES_OF_USER, segment)
        rest = [
            [sums[(seen != 0) & (seen != only), 0].sum() for only in value_bits(numbers)]
            for seen in np.divmod(bits, 2**VALUE_BITS)
        ]
        sides = np.array([[*own, strangers], [*rest, strangers.sum() - strangers]], np.int64)
        return [(Headcount(*a), Headcount(*b)) for a, b in sides.transpose(2, 0, 1).tolist()]

    def exposure(self) -> Exposure | None:
        """None without news ids."""
        articles = len(self.plan.born)
        sizes = {Kind.SHOWN: articles, Kind.ON_TOP: articles, Kind.AGES: AGE_BINS}
        grids = [
            self._grid(kind, 0, size)[:, : len(HEAVY_AND_COLD)] for kind, size in sizes.items()
        ]
        return Exposure(*grids) if grids[0].any() else None

    def example(self, number: int) -> list[Placed]:
        """Its first candidates and its clicks, best first."""
        news, sums = self._rows(Kind.EXAMPLE, number)
        return [
            Placed(int(news[row]), int(sums[row, 1]), bool(sums[row, 2]))
            for row in np.argsort(sums[:, 1])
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
