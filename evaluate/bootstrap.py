"""Metric sums for each group of users, and the bootstrap over those groups.

A user's impressions resemble each other, so intervals must resample users. Hashing users into
groups makes that cheap: whatever the data's size, the bootstrap sees a thousand rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from bigfair.core.hashing import uniform
from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Array
from bigfair.evaluate.kernel import GROUPS, Kind, Tallies
from bigfair.evaluate.results import Difference, JudgedDifference
from bigfair.report.findings import Outcome
from bigfair.report.tables import Interval

DRAWS = 2000
FEWEST_USERS = 30  # Resampling fewer says little about the spread, however narrow it comes out.
SPREAD_OF_ONE_AUC = 0.29  # that of a click at a uniformly random rank
ERRORS_FOR_ONE = 1.96
# An interval around zero means "no effect" only if both its ends lie within these.
SMALLEST_GAP = 0.01
SMALLEST_CHANGE = 0.0035  # the unfairness that the paper reports

Cells = slice | Array  # some of a segment's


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


def minus(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    return first - second if first and second else None


def difference(first: Estimate | None, second: Estimate | None) -> Difference:
    change = minus(first, second)
    return Difference(difference=change.value, interval=change.interval) if change else Difference()


def outcome_of(effect: Difference, users: int, margin: float) -> Outcome:
    """A positive effect is better."""
    if effect.interval is None or users < FEWEST_USERS:
        return "unknown"
    low, high = effect.interval
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "none" if -margin <= low and high <= margin else "unknown"


def judged(
    change: Estimate | None, users: int, margin: float, errors: float | None = None
) -> JudgedDifference:
    """With `errors`, its interval reaches that many standard errors."""
    if not change:
        return JudgedDifference()
    interval = change.within(errors) if errors else change.interval
    effect = JudgedDifference(difference=change.value, interval=interval)
    effect.outcome = outcome_of(effect, users, margin)
    return effect


def users_needed(effect: Difference, users: int, margin: float) -> int:
    """To tell, if the effect stays as it is. An interval narrows with the square root of the users."""
    if effect.interval is None or effect.difference is None or users < FEWEST_USERS:
        needed = (ERRORS_FOR_ONE * SPREAD_OF_ONE_AUC / margin) ** 2
    else:
        # Either the interval leaves zero, or it comes to lie within the margin.
        size, (low, high) = abs(effect.difference), effect.interval
        needed = users * ((high - low) / 2 / max(size, margin - size)) ** 2
    return max(int(float(f"{needed:.2g}")), users + 1)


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
    return max(ERRORS_FOR_ONE, float(np.quantile(largest, 0.95)))


@dataclass(frozen=True)
class MetricTotals:
    """One source by one segment. It has figures once its tallies have counted that source."""

    tallies: Tallies
    source: int
    segment: int = 0
    _draws: dict[int, Array] = field(default_factory=dict, init=False)

    def grid(self, kind: Kind, keys: int) -> Array:
        return self.tallies.grid(self.source, kind, self.segment, keys)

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

    def _sums(self) -> Array:
        """[groups, cells, 6]: the impressions, each of `METRICS`, and their weight."""
        cells = 2 * self.tallies.plan.values_in(self.segment)
        return self.grid(Kind.METRICS, GROUPS * cells).reshape(GROUPS, cells, -1)

    @cached_property
    def _by_cell(self) -> Array:
        by_cell: Array = self._sums().sum(0)
        return by_cell

    def _resampled(self, column: int) -> Array:
        """[cells, draws]"""
        if column not in self._draws:
            self._draws[column] = self._sums()[:, :, column].T.astype(float) @ _resamples().T
        return self._draws[column]


def auc_by_step(totals: Mapping[int, MetricTotals], cells: Cells) -> dict[int, Estimate]:
    return {step: auc for step, each in totals.items() if (auc := each.estimate(cells))}


def best_step(auc_by_step: Mapping[int, Estimate]) -> int | None:
    """The earlier step wins a tie. None if the bucket is empty."""
    return max(sorted(auc_by_step), key=lambda step: auc_by_step[step].value, default=None)


def unfairness(overall: Mapping[int, Estimate], cold: Mapping[int, Estimate]) -> Estimate | None:
    """Cold AUC at the checkpoint best for cold users, less that at the one best overall.

    None with fewer than two checkpoints, since then nothing was chosen.
    """
    for_all, for_cold = best_step(overall), best_step(cold)
    if for_all is None or for_cold is None or len(cold) < 2:
        return None
    # Choosing is part of the measure, so each resample chooses again.
    overall_draws, cold_draws = (
        np.stack([auc[step].draws for step in sorted(auc)]) for auc in (overall, cold)
    )
    chosen = np.take_along_axis(cold_draws, overall_draws.argmax(0)[None], axis=0)[0]
    return Estimate(cold[for_cold].value - cold[for_all].value, cold_draws.max(0) - chosen)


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
