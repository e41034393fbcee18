"""One table of scores, once added up: its metrics, its readers, its segments and what it shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array
from bigfair.evaluate.bootstrap import (
    FEWEST_USERS,
    SMALLEST_CHANGE,
    SMALLEST_GAP,
    Estimate,
    MetricTotals,
    errors_for_all,
    minus,
    outcome_of,
)
from bigfair.evaluate.kernel import (
    AGE_BINS,
    BINS_PER_E,
    GROUPS,
    SUMS,
    TOP,
    VALUE_BITS,
    Kind,
    value_bits,
)
from bigfair.evaluate.plan import CountingPlan, Scope
from bigfair.evaluate.results import (
    FrequentNews,
    JudgedDifference,
    RankedNews,
    SegmentValue,
    Spread,
    Variety,
)

MOST_FREQUENT = 10


class _Headcount(NamedTuple):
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
class CountedScores:
    """Once added up, a row about users counts the users with those bits."""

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

    def audience(self, cells: slice) -> dict[str, int]:
        """Of some cells of history length. Readers are counted only for the first table of scores."""
        bits, users, logged_out = self._readers
        wanted = np.sum(1 << np.arange(len(logged_out))[cells])
        return {
            "users": int(users[bits & wanted != 0].sum()),
            "logged_out_impressions": int(logged_out[cells].sum()),
        }

    def headcounts(self, segment: int) -> list[tuple[_Headcount, _Headcount]]:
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
        return [(_Headcount(*a), _Headcount(*b)) for a, b in sides.transpose(2, 0, 1).tolist()]

    def variety(self, scope: Scope) -> Variety | None:
        """How many articles reach the first places, how few fill them, and how old they are."""
        articles = len(self.plan.first_seen)
        sizes = {Kind.SHOWN: articles, Kind.ON_TOP: articles, Kind.AGES: AGE_BINS}
        grids = [self._grid(kind, 0, size) for kind, size in sizes.items()]
        if not (overall := _spread(*(grid.sum(1) for grid in grids))):
            return None  # It has no news ids.
        places = grids[1].sum(1)
        # Of articles that are as frequent, a hash chooses, since their numbers follow the input's order.
        frequent = np.lexsort((self.plan.news_hashes, -places))[:MOST_FREQUENT]
        heavy, cold = (_spread(*(grid[:, n] for grid in grids)) for n in range(len(HEAVY_AND_COLD)))
        most_frequent = [
            FrequentNews(
                news_id=scope.news_ids[news].as_py(),
                title=scope.titles[news].as_py(),
                share=places[news] / places.sum(),
            )
            for news in frequent[places[frequent] > 0]
        ]
        return Variety(
            **dict(overall), top=TOP, heavy=heavy, cold=cold, most_frequent=most_frequent
        )

    def example(self, number: int, titles: pa.Array | pa.ChunkedArray) -> list[RankedNews]:
        """Its first candidates and its clicks, best first."""
        news, sums = self._rows(Kind.EXAMPLE, number)
        rows = zip(sums[:, 1].tolist(), news.tolist(), sums[:, 2].tolist(), strict=True)
        return [
            RankedNews(title=titles[article].as_py(), rank=rank, clicked=bool(clicked))
            for rank, article, clicked in sorted(rows)
        ]

    @cached_property
    def _readers(self) -> tuple[Array, Array, Array]:
        """Sets of cells as bits, the users seen in each set, and each cell's logged-out impressions."""
        bits, sums = self._rows(Kind.USER, 0)
        return bits, sums[:, 0], self._grid(Kind.LOGGED_OUT, 0, self._cells(0))[:, 0]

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


def _spread(shown: Array, on_top: Array, ages: Array) -> Spread | None:
    if not shown.any():
        return None
    median_bin = np.searchsorted(np.cumsum(ages), ages.sum() / 2)
    return Spread(
        articles=int(np.count_nonzero(shown)),
        coverage=np.count_nonzero(on_top) / np.count_nonzero(shown),
        concentration=np.sort(on_top)[-MOST_FREQUENT:].sum() / on_top.sum(),
        median_age_hours=np.expm1(median_bin / BINS_PER_E) / 60 if ages.any() else None,
    )


def segment_results(
    numbers: Sequence[int],
    first: CountedScores,
    own: CountedScores,
    baseline: CountedScores | None = None,
    metric: str = "auc",
) -> dict[str, list[SegmentValue]]:
    """Each value of the plan's segments, from 1, against the rest and against the baseline.

    Among many values, some would stand out by chance. So the intervals of these differences are
    widened until all hold at once, 95 times in 100. `first` has the readers.
    """
    results: dict[str, list[SegmentValue]] = {}
    rest, like, earlier = [], [], []  # each value, its difference, and the smaller side's readers
    for number in numbers:
        segment, totals = own.plan.segments[number - 1], own.totals(number)
        theirs = baseline.totals(number) if baseline else None
        for place, (readers, others) in enumerate(first.headcounts(number)):
            cells, other_cells = segment.cells_of(place)
            auc, is_last = totals.estimate(cells.ravel()), place == len(segment.values) - 1
            value = SegmentValue(
                value=segment.values[place],
                auc=auc.value if auc else None,
                auc_interval=auc.interval if auc else None,
                impressions=totals.impressions(cells.ravel()),
                users=readers.users,
                logged_out_impressions=readers.logged_out_impressions,
                cold_share=readers.cold_share,
                rest_cold_share=others.cold_share,
                pooled_values=segment.pooled_values * is_last,
                crowded_out=segment.crowded_out * is_last,
            )
            results.setdefault(segment.name, []).append(value)
            fewest = min(readers.readers, others.readers)
            rest.append((value, minus(auc, totals.estimate(other_cells.ravel())), fewest))
            like.append((value, minus(auc, _as_cold_as(totals, cells, other_cells)), fewest))
            if theirs:
                change = minus(*(each.estimate(cells.ravel(), metric) for each in (totals, theirs)))
                earlier.append((value, change, readers.readers))

    for field, contrasts, family, margin in (
        ("against_rest", rest, rest, SMALLEST_GAP),
        ("like_for_like", like, rest, SMALLEST_GAP),
        ("against_baseline", earlier, earlier, SMALLEST_CHANGE),
    ):
        errors = errors_for_all([each for _, each, n in family if each and n >= FEWEST_USERS])
        for value, change, fewest in contrasts:
            judged = JudgedDifference()
            if change:
                judged = JudgedDifference(difference=change.value, interval=change.within(errors))
                judged.outcome = outcome_of(judged, fewest, margin)
            setattr(value, field, judged)
    return results


def _as_cold_as(totals: MetricTotals, own: Array, rest: Array) -> Estimate | None:
    """The rest's AUC, if cold impressions were as large a share of theirs as of the value's."""
    counts = [max(totals.weight(cells), 0) for cells in own.T]
    weighed = []
    for count, cells in zip(counts, rest.T, strict=True):
        if count:
            if (auc := totals.estimate(cells)) is None:
                return None
            weighed.append((count / sum(counts), auc))
    if not weighed:
        return None
    draws = np.sum([share * auc.draws for share, auc in weighed], axis=0)
    return Estimate(sum(share * auc.value for share, auc in weighed), draws)
