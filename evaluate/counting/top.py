"""The candidates that a recommender would put first."""

import numpy as np

from bigfair.core.hashing import mix
from bigfair.core.ragged import Array, Ragged
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

TOP = 3

# Ages are counted in bins that are 1% wide, so that tasks' counts add up to a median.
_BINS_PER_E = 100
AGE_BINS = 2_000  # up to some 900 years


class TopRanking:
    """Ties fall by a hash of the impression and the article, so no order of rows matters."""

    def __init__(self, scores: Ragged, impressions: Array, news: Array, news_hashes: Array) -> None:
        self._scores, self._impressions = scores, impressions
        self._news, self._news_hashes = news, news_hashes

    def top(self) -> Array:
        """The places, among all candidates, of each impression's `TOP` best."""
        scores, rows = self._scores, self._scores.rows
        left, is_left = scores.values.astype(np.float64), np.ones(len(rows), bool)
        # A few passes for the maximum take a tenth of the time of a sort.
        for _ in range(TOP):
            best = np.maximum.reduceat(left, scores.starts)
            tied = np.flatnonzero((left == best[rows]) & is_left)
            tied = tied[np.lexsort((self._tie_breakers(tied), rows[tied]))]
            winners = tied[np.diff(rows[tied], prepend=-1) > 0]
            left[winners], is_left[winners] = -np.inf, False
        return np.flatnonzero(~is_left)

    def in_order(self, row: int) -> Array:
        """The places of one impression's candidates, best first."""
        places = self._scores.starts[row] + np.arange(self._scores.lengths[row])
        ordered: Array = places[
            np.lexsort((self._tie_breakers(places), -self._scores.values[places]))
        ]
        return ordered

    def _tie_breakers(self, places: Array) -> Array:
        owners = self._impressions[self._scores.rows[places]]
        return mix(owners, self._news_hashes[self._news[places]])


def age_bins(microseconds: Array) -> Array:
    minutes = microseconds.clip(0) / MICROSECONDS_PER_MINUTE
    bins: Array = np.rint(_BINS_PER_E * np.log1p(minutes)).astype(np.int64)
    return bins.clip(max=AGE_BINS - 1)


def median_hours(counts_by_bin: Array) -> float | None:
    if not counts_by_bin.any():
        return None
    middle = np.searchsorted(np.cumsum(counts_by_bin), counts_by_bin.sum() / 2)
    return float(np.expm1(middle / _BINS_PER_E) / 60)
