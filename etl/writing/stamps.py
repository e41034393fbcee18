"""What each day's signals are made from, so that a day whose past has not changed is left alone."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from bigfair.core.position import PositionEffect
from bigfair.signals.reports import days_reached
from bigfair.signals.totals import REMEMBERED_DAYS
from bigfair.store.manifest import Part


def stamps_of(
    parts: Sequence[Part], delay: int, weights: PositionEffect | None = None
) -> dict[int, str]:
    """For each day that the parts reach. A stamp changes with anything that its signals depend on."""
    sources: dict[int, set[str]] = defaultdict(set)
    for part in parts:
        files = (part.impressions, part.waits, part.segments, part.pages)
        for day in days_reached(part, delay):
            # Impressions that nobody saw need their day's signals, but add no views to them.
            sources[day].update(file.path for file in files if file and part.shown)
            if weights and part.positions:
                sources[day].update([part.positions.path, str(weights.looks)])

    def stamp(day: int) -> str:
        paths = {path for ago in range(REMEMBERED_DAYS + 1) for path in sources.get(day - ago, ())}
        return hashlib.sha256(f"{delay} {sorted(paths)}".encode()).hexdigest()[:16]

    return {day: stamp(day) for day in sources}
