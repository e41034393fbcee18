"""The bound on the clicks of logged-out readers, who cannot be told apart.

Real readers pass a story over more often than they click it. So a burst of clicks with no skips
beside it is a robot's, or a faulty tracker's.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.totals import MICROSECONDS_PER_HOUR, logged_out_clicks_allowed

_HOURS_KEPT, _MOST_ARTICLES_AN_HOUR = 48, 5_000
_ALL = -1  # in the place of an article's key
_SHARE_OF_EARLIER_SKIPS, _SHARE_OF_OTHER_CLICKS = 1 / 20, 1 / 4


class Sighting(NamedTuple):
    key: int
    microseconds: int
    is_logged_out: bool
    is_click: bool
    had_its_view: bool = False  # for a click whose view came earlier, with the same impression id


class LoggedOutClicks:
    def __init__(self) -> None:
        # By hour, and then by article.
        self._skips: dict[int, Counter[int]] = defaultdict(Counter)
        self._clicks: dict[int, Counter[int]] = defaultdict(Counter)

    def admitted(self, batch: Sequence[Sighting]) -> list[bool]:
        """For each one, whether it counts."""
        spare = Counter[tuple[int, int]]()  # the batch's own skips, less its clicks
        for each in batch:
            if not each.is_click:
                hour = each.microseconds // MICROSECONDS_PER_HOUR
                _count(self._skips[hour], each.key if each.is_logged_out else None)
                spare[hour, each.key] += each.is_logged_out
        admitted = [not (e.is_logged_out and e.is_click) or self._admit(e, spare) for e in batch]
        for by_hour in (self._skips, self._clicks):
            for hour in sorted(by_hour)[:-_HOURS_KEPT]:
                del by_hour[hour]
        return admitted

    def _admit(self, click: Sighting, spare: Counter[tuple[int, int]]) -> bool:
        hour, key = click.microseconds // MICROSECONDS_PER_HOUR, click.key
        skips, clicks = self._skips[hour], self._clicks[hour]
        allowed = float(logged_out_clicks_allowed(skips[key]))
        if skips[_ALL] <= clicks[_ALL]:  # The site reports clicks alone.
            allowed += _SHARE_OF_OTHER_CLICKS * (clicks[_ALL] - clicks[key])
        elif not click.had_its_view and spare[hour, key] + _SHARE_OF_EARLIER_SKIPS * skips[key] < 0:
            return False
        if is_admitted := clicks[key] < allowed:
            spare[hour, key] -= 1
            _count(clicks, key)
        return is_admitted

    def to_arrays(self) -> dict[str, Array]:
        rows = [
            (kind, hour, *entry)
            for kind, by_hour in enumerate((self._skips, self._clicks))
            for hour, counts in by_hour.items()
            for entry in {_ALL: 0, **counts}.items()
        ]
        return {"logged_out": np.array(rows, np.int64).reshape(-1, 4)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "LoggedOutClicks":
        bound = cls()
        for kind, hour, key, count in arrays.get("logged_out", np.zeros(0)).tolist():
            (bound._skips, bound._clicks)[kind][hour][key] = count
        return bound


def _count(counts: Counter[int], key: int | None) -> None:
    counts[_ALL] += 1
    if key is not None and (key in counts or len(counts) <= _MOST_ARTICLES_AN_HOUR):
        counts[key] += 1
