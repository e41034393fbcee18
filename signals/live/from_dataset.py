"""A dataset's stored counts, as a live counter takes them over."""

from collections.abc import Collection

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.live.tallies import Tallies, mask_of
from bigfair.signals.reports import parts_of_key
from bigfair.signals.stored import read_totals, reports_on
from bigfair.signals.totals import EVERYONE, KINDS, MINUTES_PER_DAY, Totals
from bigfair.store import Dataset


def tallies_of(
    dataset: Dataset, news_keys: Array, audiences: Collection[int], by_day: range, by_minute: range
) -> Tallies:
    """Of everyone and of these audiences. `news_keys` has each news index's key."""
    wanted = np.unique([EVERYONE, *audiences])
    masks = np.array([mask_of(each) for each in wanted.tolist()])

    def live_keys(stored_keys: Array) -> tuple[Array, Array]:
        """Which rows are wanted, and their keys."""
        whose, news = parts_of_key(stored_keys)
        rows = np.flatnonzero(np.isin(whose, wanted))
        return rows, news_keys[news[rows]] ^ masks[wanted.searchsorted(whose[rows])]

    found = []
    for day in by_minute:
        reports = reports_on(dataset, day)
        rows, keys = live_keys(reports.keys)
        minutes = reports.minutes[rows].astype(np.int64) + day * MINUTES_PER_DAY
        found.append((minutes, keys * len(KINDS) + reports.kinds[rows], reports.counts[rows]))
    tallies = Tallies.of(*map(np.concatenate, zip(*found, strict=True)))
    days = dataset.require_popularity().days
    for day in days.keys() & by_day:
        totals = read_totals(dataset.location, days[day])
        rows, keys = live_keys(totals.keys)
        keyed = Totals(keys, totals.first_minute[rows], totals.sums[rows])
        tallies.closed_days[day] = keyed.take(np.argsort(keys))
    return tallies
