"""Metric sums for each group of users, and the bootstrap over those groups.

A user's impressions resemble each other, so intervals must resample users. Hashing users into
groups makes that cheap: whatever the data's size, the bootstrap sees a thousand rows.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.hashing import hash_text, uniform
from bigfair.core.metrics import METRICS, UNIT, impression_metrics, metric_sums
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.buckets import Buckets

GROUPS = 1024
DRAWS = 2000

Interval = tuple[float, float]


def user_keys(users: pa.Array, impressions: pa.Array) -> Array:
    """Logged-out readers cannot be told apart, so each of their impressions stands alone."""
    return hash_text(pc.coalesce(users, pc.binary_join_element_wise("\n", impressions, "")))


@dataclass(frozen=True)
class Tally:
    """What one batch of scored impressions adds."""

    sums: Array  # [groups, cells, 5]
    users: Array  # the hash of each measured impression's user
    cells: Array  # and its cell

    @classmethod
    def of_table(cls, scored: pa.Table, buckets: Buckets) -> "Tally":
        labels, scores = (Ragged.from_arrow(scored[name]) for name in ("labels", "scores"))
        users = user_keys(scored["user_id"], scored["impression_id"])
        return cls.of(users, scored["history_length"].to_numpy(), labels, scores.values, buckets)

    @classmethod
    def of(
        cls, users: Array, history_lengths: Array, labels: Ragged, scores: Array, buckets: Buckets
    ) -> "Tally":
        metrics, cells = impression_metrics(labels, scores), buckets.cell_of(history_lengths)
        places = (users % GROUPS).astype(np.int64) * buckets.cells + cells
        sums = metric_sums(metrics, places, GROUPS * buckets.cells)
        measured = ~np.isnan(metrics[:, 0])
        return cls(sums.reshape(GROUPS, buckets.cells, -1), users[measured], cells[measured])


@dataclass(frozen=True)
class Audience:
    """How many users were seen in each set of cells, the set written as bits."""

    users_by_cells: Counter[int]

    def users(self, cells: slice) -> int:
        wanted = (1 << cells.stop) - (1 << cells.start)
        return sum(users for seen, users in self.users_by_cells.items() if seen & wanted)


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


@dataclass(frozen=True)
class Totals:
    """One checkpoint on one split."""

    sums: Array  # [groups, cells, 5]
    rows: int  # all impressions, also those that could not be measured

    def impressions(self, cells: slice) -> int:
        return int(self.sums[:, cells, 0].sum())

    def estimate(self, cells: slice, metric: str = "auc") -> Estimate | None:
        """None for an empty bucket."""
        counts = self.sums[:, cells, 0].sum(1)
        units = self.sums[:, cells, 1 + METRICS.index(metric)].sum(1)
        if not counts.any():
            return None
        with np.errstate(invalid="ignore"):
            draws = _resamples() @ (units / UNIT) / (_resamples() @ counts.astype(float))
        return Estimate(int(units.sum()) / (int(counts.sum()) * UNIT), draws)


@cache
def _resamples() -> Array:
    """[draws, groups]: how often each draw picked each group."""
    picks = (uniform(np.arange(DRAWS)[:, None], np.arange(GROUPS)) * GROUPS).astype(np.int64)
    return np.stack([np.bincount(draw, minlength=GROUPS) for draw in picks]).astype(float)
