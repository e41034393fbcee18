"""The site's views and clicks by hour, for cold and heavy readers. No score depends on them."""

from collections.abc import Mapping

import numpy as np

from bigfair.core.ragged import Array
from bigfair.signals.live.events import Event
from bigfair.signals.totals import MICROSECONDS_PER_HOUR

BUCKETS = {True: "cold", False: "heavy", None: "unknown"}  # by an event's `is_cold`
EARLIER_DAYS = 7

_PLACES = {is_cold: place for place, is_cold in enumerate(BUCKETS)}
_HOURS_KEPT = 24 * (1 + EARLIER_DAYS) + 2  # A clock may be an hour ahead.
_EVER = -1  # in the place of an hour


class HourlyCounts:
    """Counts are [buckets, 2]: the views, and the clicks. Hours count from 1970."""

    def __init__(self) -> None:
        self._counts: dict[int, list[list[int]]] = {}

    def add(self, event: Event, is_view: bool, is_click: bool) -> None:
        for hour in (_EVER, event.microseconds // MICROSECONDS_PER_HOUR):
            if hour not in self._counts:
                self._counts[hour] = [[0, 0] for _ in BUCKETS]
            own = self._counts[hour][_PLACES[event.is_cold]]
            own[:] = own[0] + is_view, own[1] + is_click
        if len(self._counts) > 1 + _HOURS_KEPT:
            del self._counts[min(self._counts.keys() - {_EVER})]

    def at(self, hour: int = _EVER) -> Array:
        return np.array(self._counts.get(hour, [[0, 0]] * len(BUCKETS)))

    def to_arrays(self) -> dict[str, Array]:
        counts = np.array(list(self._counts.values()), np.int64)
        return {"hourly/hours": np.fromiter(self._counts, np.int64), "hourly/counts": counts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "HourlyCounts":
        hourly = cls()
        if "hourly/hours" in arrays:
            columns = arrays["hourly/hours"].tolist(), arrays["hourly/counts"].tolist()
            hourly._counts = dict(zip(*columns, strict=True))
        return hourly
