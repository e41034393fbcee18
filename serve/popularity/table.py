"""The counts of one moment, and the mix's inputs from them."""

from dataclasses import dataclass

import numpy as np

from bigfair.core.popularity import CLICK, KINDS, UNLABELLED_VIEW, VIEW, mix_inputs, signals_of
from bigfair.core.ragged import Array


@dataclass(frozen=True)
class OwnCounts:
    """One reader's views and clicks of today. A cell is an article and a kind of report."""

    cells: Array  # sorted, perhaps with repeats
    running_total: Array  # before each of them, and after the last

    @classmethod
    def of_reports(cls, cells: Array) -> "OwnCounts":
        return cls(np.sort(cells), np.arange(len(cells) + 1))

    def of(self, keys: Array) -> Array:
        """[keys, 2]: views and clicks."""
        bounds = self.running_total[self.cells.searchsorted(keys[:, None] * len(KINDS) + _BOUNDS)]
        counts: Array = bounds[:, 2:] - bounds[:, :2]
        return counts


_BOUNDS = np.array([VIEW, CLICK, VIEW + 1, CLICK + 1])
NO_OWN_COUNTS = OwnCounts.of_reports(np.zeros(0, np.int64))


@dataclass(frozen=True, eq=False)
class CountTable:
    keys: Array  # sorted
    sums: Array  # [articles, kinds, half-lives]
    age_hours: Array
    has_details: bool = True

    def mix_inputs(self, keys: Array, own_counts: Array) -> Array:
        sums, age_hours = _look_up(keys, self.keys, self.sums, self.age_hours)
        signals, details = signals_of(sums, age_hours, own_counts)
        return mix_inputs(signals, details if self.has_details else None)

    def views(self, keys: Array) -> Array:
        """Faded by the usual half-life."""
        [sums] = _look_up(keys, self.keys, self.sums[:, :, 0])
        views: Array = sums[:, VIEW] + sums[:, UNLABELLED_VIEW]
        return views

    def hours_since_first_view(self, keys: Array) -> Array:
        """Infinite for an article that nobody has seen."""
        [hours] = _look_up(keys, self.keys, self.age_hours, missing=np.inf)
        return hours


def _look_up(wanted: Array, keys: Array, *columns: Array, missing: float = 0) -> list[Array]:
    if not len(keys):
        return [np.full((len(wanted), *each.shape[1:]), missing, float) for each in columns]
    rows = keys[:-1].searchsorted(wanted)  # Without the last key, no row lies beyond the end.
    absent = keys[rows] != wanted
    found = [column[rows] for column in columns]
    for each in found:
        each[absent] = missing
    return found
