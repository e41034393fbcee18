"""A dataset's counts by day."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bigfair.store.manifest import HealthCounts, Part


@dataclass(frozen=True)
class Day:
    number: int  # since 1970
    impressions: int
    labelled: int
    clicks: int
    cold_impressions: int
    has_samples: bool = True
    counts: HealthCounts | None = None  # Parts of the first release have none.

    def share(self, name: str) -> float | None:
        """One of `SHARES`, or None if the day has nothing to take it of."""
        if name == "cold_share":
            return self.cold_impressions / self.impressions
        if not (counts := self.counts):
            return None
        part, whole = {
            "click_rate": (self.clicks, counts.candidates if self.labelled else 0),
            "untitled_candidate_share": (counts.untitled_candidates, counts.candidates),
            "untitled_history_share": (counts.untitled_history_ids, counts.history_ids),
            "clicks_in_history_share": (counts.clicks_in_history, self.clicks),
        }[name]
        return part / whole if whole else None


SHARES = (
    "cold_share",
    "click_rate",
    "untitled_candidate_share",
    "untitled_history_share",
    "clicks_in_history_share",
)


def days_of(parts: Iterable[Part]) -> list[Day]:
    """In order. Impressions that nobody was shown say nothing about a day."""
    by_day = defaultdict(list)
    for part in parts:
        if part.shown:
            by_day[part.day_number].append(part)
    return [_day(number, by_day[number]) for number in sorted(by_day)]


def _day(number: int, parts: list[Part]) -> Day:
    counted = [part.health.model_dump() for part in parts if part.health]
    totals: Counter[str] = Counter()
    for counts in counted:
        totals.update(counts)
    return Day(
        number=number,
        impressions=sum(part.impressions.rows for part in parts),
        labelled=sum(part.labelled for part in parts),
        clicks=sum(part.clicks for part in parts),
        cold_impressions=sum(part.cold_impressions for part in parts),
        has_samples=any(part.samples for part in parts),
        counts=HealthCounts(**totals) if len(counted) == len(parts) else None,
    )
