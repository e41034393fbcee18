"""The list that a publisher would show instead of a front page of ours."""

from functools import lru_cache

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.reports import parts_of_key
from bigfair.signals.stored import reports_on
from bigfair.signals.totals import CLICK, EVERYONE, MINUTES_PER_DAY, REMEMBERED_DAYS
from bigfair.store import Dataset

_FIRST_MINUTES = 60
_LONGEST_MINUTES = REMEMBERED_DAYS * MINUTES_PER_DAY


class MostRead:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._clicks_on = lru_cache(REMEMBERED_DAYS + 2)(self._read_clicks)

    def at(self, minute: int, is_allowed: Array, top: int) -> Array:
        """By the clicks of the hour that ended one delay ago, doubled until it has enough stories.

        Of two with as many, the one that was clicked last comes first.
        """
        span = _FIRST_MINUTES
        while len(best := self._within(minute - span, minute, is_allowed)) < top:
            if span == _LONGEST_MINUTES:
                break
            span = min(2 * span, _LONGEST_MINUTES)
        return best[:top]

    def _within(self, first: int, until: int, is_allowed: Array) -> Array:
        days = map(self._clicks_on, range(first // MINUTES_PER_DAY, until // MINUTES_PER_DAY + 1))
        spans = [day[:, slice(*day[0].searchsorted([first, until]))] for day in days]
        _, news, counts = np.concatenate(spans, axis=1)[:, ::-1]
        distinct, latest, rows = np.unique(news, return_index=True, return_inverse=True)
        best = distinct[np.lexsort((latest, -np.bincount(rows, counts, len(distinct))))]
        allowed: Array = best[is_allowed[best]]
        return allowed

    def _read_clicks(self, day: int) -> Array:
        """[3, reports]: their minutes since 1970, news indexes and counts."""
        reports = reports_on(self._dataset, day)
        audiences, news = parts_of_key(reports.keys)
        minutes = reports.minutes.astype(np.int64) + day * MINUTES_PER_DAY
        wanted = (audiences == EVERYONE) & (reports.kinds == CLICK)
        return np.stack([minutes[wanted], news[wanted], reports.counts[wanted].astype(int)])
