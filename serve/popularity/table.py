"""The counts of one moment, and the mix's inputs from them."""

from dataclasses import dataclass, field

import numpy as np

from bigfair.core.popularity import UNLABELLED_VIEW, VIEW, mix_inputs, signals_of
from bigfair.core.ragged import Array


@dataclass(frozen=True)
class OwnCounts:
    """One reader's, of today."""

    keys: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted
    counts: Array = field(default_factory=lambda: np.zeros((0, 2)))  # views and clicks


@dataclass(frozen=True, eq=False)
class CountTable:
    keys: Array  # sorted
    sums: Array  # [articles, kinds, half-lives]
    age_hours: Array
    has_details: bool = True

    def mix_inputs(self, keys: Array, own: OwnCounts) -> Array:
        sums, age_hours = _look_up(keys, self.keys, self.sums, self.age_hours)
        [own_counts] = _look_up(keys, own.keys, own.counts)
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
