"""How reported views and clicks add up and fade. The ETL and a live recommender both count so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigfair.core.popularity import HALF_LIVES, KINDS, MINUTES_PER_DAY, growth
from bigfair.core.ragged import Array

_GROWTH_IN_A_DAY = growth(np.arange(MINUTES_PER_DAY))


@dataclass(frozen=True)
class Totals:
    """Of the articles that have reports, as seen from the start of one day.

    A sum is what its reports weigh at that midnight, so later ones count for more than 1.
    """

    articles: Array  # distinct and sorted
    first_minute: Array  # negative if on an earlier day
    sums: Array  # [articles, kinds, half-lives]

    @classmethod
    def of(cls, minutes: Array, articles: Array, kinds: Array, counts: Array) -> "Totals":
        """From reports of one day."""
        distinct, rows = np.unique(articles, return_inverse=True)
        first_minute = np.full(len(distinct), MINUTES_PER_DAY)
        np.minimum.at(first_minute, rows, minutes.astype(np.int64))
        cells = rows * len(KINDS) + kinds
        by_half_life = [
            np.bincount(cells, counts * weights[minutes], len(distinct) * len(KINDS))
            for weights in _GROWTH_IN_A_DAY.T
        ]
        sums = np.column_stack(by_half_life).reshape(-1, len(KINDS), len(HALF_LIVES))
        return cls(distinct, first_minute, sums)

    @classmethod
    def joined(cls, several: Sequence["Totals"], how: np.ufunc = np.add) -> "Totals":
        """They must all be seen from the same midnight."""
        articles = np.unique(
            np.concatenate([np.zeros(0, np.int64), *(t.articles for t in several)])
        )
        first_minute = np.full(len(articles), MINUTES_PER_DAY)
        sums = np.zeros((len(articles), len(KINDS), len(HALF_LIVES)))
        for each in several:
            rows = np.searchsorted(articles, each.articles)
            first_minute[rows] = np.minimum(first_minute[rows], each.first_minute)
            sums[rows] = how(sums[rows], each.sums)
        return cls(articles, first_minute, sums)

    def days_later(self, days: int) -> "Totals":
        minutes = days * MINUTES_PER_DAY
        return Totals(self.articles, self.first_minute - minutes, self.sums * growth(-minutes))
