"""Metric sums for each group of users, and the bootstrap over those groups.

A user's impressions resemble each other, so intervals must resample users. Hashing users into
groups makes that cheap: whatever the data's size, the bootstrap sees a thousand rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from bigfair.core.hashing import uniform
from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Array
from bigfair.evaluate.counting.kernel import GROUPS
from bigfair.evaluate.results import Interval

DRAWS = 2000

Cells = slice | Array  # some of a segment's

_ERRORS_FOR_ONE = 1.96


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: Array  # the same resamples for every estimate, so that differences are paired

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    @property
    def interval(self) -> Interval:
        """The central 95% of the resamples. One that missed the bucket altogether is left out."""
        low, high = np.nanquantile(self.draws, [0.025, 0.975])
        return float(low), float(high)

    @property
    def standard_error(self) -> float:
        return float(np.nanstd(self.draws))

    def within(self, errors: float) -> Interval:
        return self.value - errors * self.standard_error, self.value + errors * self.standard_error


def errors_for_all(estimates: Sequence[Estimate]) -> float:
    """How many standard errors each interval must reach for all to hold at once, 95 times in 100.

    It is the 95th percentile of the largest deviation in a resample (max-t). Unlike Bonferroni's
    rule, it charges nothing for estimates that say the same, as two values of one segment do.
    """
    deviations = [
        np.nan_to_num(np.abs(each.draws - each.value)) / each.standard_error
        for each in estimates
        if each.standard_error > 0
    ]
    largest = np.max([np.zeros(DRAWS), *deviations], axis=0)
    return max(_ERRORS_FOR_ONE, float(np.quantile(largest, 0.95)))


@dataclass(frozen=True)
class MetricTotals:
    """One checkpoint on one split, by one segment."""

    sums: Array  # [groups, cells, 6]: the impressions, each of `METRICS`, and their weight
    rows: int  # all impressions, also those that could not be measured

    def impressions(self, cells: Cells) -> int:
        return int(self._by_cell[cells, 0].sum())

    def weight(self, cells: Cells) -> int:
        return int(self._by_cell[cells, -1].sum())

    def estimate(self, cells: Cells, metric: str = "auc") -> Estimate | None:
        """Any metric is its sum over that of the weights. None for an empty bucket."""
        column = 1 + METRICS.index(metric)
        if not self.impressions(cells) or self.weight(cells) <= 0:
            return None
        sums, weights = (self._resampled(each)[cells].sum(0) for each in (column, -1))
        draws = sums / np.where(weights > 0, weights, np.nan)
        # With weights for position it may pass 1. Cutting it there would hide differences.
        return Estimate(int(self._by_cell[cells, column].sum()) / self.weight(cells), draws)

    @cached_property
    def _by_cell(self) -> Array:
        by_cell: Array = self.sums.sum(0)
        return by_cell

    @cached_property
    def _resampled(self) -> Callable[[int], Array]:
        """A column's sums as [cells, draws], each made when it is first needed."""
        sums = self.sums
        return cache(lambda column: sums[:, :, column].T.astype(float) @ _resamples().T)


def mean_over_users(values: Array, user_hashes: Array) -> Estimate:
    """For a few rows, each with its user's hash."""
    groups = (user_hashes % GROUPS).astype(np.int64)
    sums, counts = (np.bincount(groups, each, GROUPS) for each in (values, np.ones(len(values))))
    with np.errstate(invalid="ignore"):
        return Estimate(float(values.mean()), (_resamples() @ sums) / (_resamples() @ counts))


@cache
def _resamples() -> Array:
    """[draws, groups]: how often each draw picked each group."""
    picks = (uniform(np.arange(DRAWS)[:, None], np.arange(GROUPS)) * GROUPS).astype(np.int64)
    return np.stack([np.bincount(draw, minlength=GROUPS) for draw in picks]).astype(float)
