"""Events dated long after all others, by a wrong clock or unit. They must not move the splits."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median

_SHORTEST_GAP = 3
_SHARE_FOR_AN_EMPTY_DAY, _LARGEST_SHARE = 1 / 30, 1 / 2
_DAYS_COMPARED = 28


def end_without_strays(volumes: Mapping[int, int], taken_until: int, today: int) -> int:
    """The day after the last regular one. Days before `taken_until` are beyond doubt.

    What follows a gap is stray if it lies in the future, or is little: a tenth of a usual day
    after three empty days, and up to half of one after fifteen.
    """
    days = sorted(volumes)
    for place, (day, following) in enumerate(pairwise(days)):
        gap = following - day - 1
        if not gap or following < taken_until:
            continue
        tomorrow = today + 1  # which has begun in some time zones
        if day <= tomorrow < following:
            return day + 1
        usual = median(volumes[each] for each in days[: place + 1][-_DAYS_COMPARED:])
        little = max(usual * min(gap * _SHARE_FOR_AN_EMPTY_DAY, _LARGEST_SHARE), 1)
        if gap >= _SHORTEST_GAP and sum(volumes[each] for each in days[place + 1 :]) <= little:
            return day + 1
    return days[-1] + 1 if days else 0
