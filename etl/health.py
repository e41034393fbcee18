"""Health checks: whether each day of a dataset looks like the days before it.

docs/reference/datasets.md states their limits. `forget` uses this module, so it needs no Spark.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import warn
from bigfair.core.errors import GateError
from bigfair.core.ragged import Array, Ragged, ranges
from bigfair.store.location import Location, Place
from bigfair.store.manifest import EPOCH, SPLITS, HealthCounts, Ingestion, Part, by_day, day_text

SIMULATION_FILE = "simulation.json"  # which the simulator leaves beside its logs
LEAK, VOLUME = "clicks in their own history", "volume"

SHARES = {  # with their headings in `stats`
    "cold_share": "Cold share",
    "click_rate": "Click rate",
    "untitled_candidate_share": "No article: candidates",
    "untitled_history_share": "in histories",
    "clicks_in_history_share": "Clicks in own history",
}

_SHORTEST_GAP = 3
_SHARE_FOR_AN_EMPTY_DAY, _LARGEST_SHARE = 1 / 30, 1 / 2
_DAYS_COMPARED = 28
_FEWEST_DAYS = 2
_FACTOR, _FACTOR_WITHOUT_WEEKDAYS = 2.0, 3.0
_SPREADS = 4  # how many standard deviations are far
_IRREGULAR_SPREAD = 0.3  # of the logarithm of a day's volume
_QUIET_DAY = 100  # impressions
_FEWEST_EXPECTED = 5  # for none at all to be a surprise
_JUMP = 0.1
_LEAST_OF_USUAL_CLICKS = 2 / 3  # A new model may honestly cost a quarter of them in a day.
_LISTED_FOR_A_CHECK = 3
# Readers do come back to an article, and an event log's histories rightly hold that earlier click.
_LEAK_IN_GIVEN_HISTORIES, _LEAK_IN_EVENTS = 0.1, 0.4

_JUMPING = {
    "cold_share": "of the impressions are cold users'",
    "untitled_candidate_share": "of the candidates have no article",
    "untitled_history_share": "of the ids in histories have no article",
}


def count_impressions(impressions: pa.Table) -> dict[str, Any]:
    """The counts that a part keeps of its impressions."""
    return {
        "labelled": pc.count(impressions["labels"]).as_py(),
        "clicks": pc.sum(pc.list_flatten(impressions["labels"]), min_count=0).as_py(),
        "cold_impressions": pc.sum(impressions["cold"]).as_py(),
        "anonymous_impressions": impressions["user_id"].null_count,
        "history_clicks": pc.sum(impressions["history_length"]).as_py(),
    }


def count_for_health(impressions: pa.Table, has_article: Array) -> HealthCounts:
    history, shown, labels = (
        Ragged.from_arrow(impressions[name]) for name in ("history", "candidates", "labels")
    )
    labelled = Ragged(shown.values[ranges(shown.starts, labels.lengths)], labels.lengths)
    clicks, non_clicks = labelled.where(labels.values > 0), labelled.where(labels.values == 0)
    controls = non_clicks.where(non_clicks.places == 0)
    is_alone = non_clicks.lengths == 0
    return HealthCounts(
        candidates=len(shown.values),
        untitled_candidates=int((~has_article[shown.values]).sum()),
        history_ids=len(history.values),
        untitled_history_ids=int((~has_article[history.values]).sum()),
        clicks_in_history=_count_in_own_history(clicks, history),
        controls=len(controls.values),
        controls_in_history=_count_in_own_history(controls, history),
        lone_rereads=_count_in_own_history(clicks.where(is_alone[clicks.rows]), history),
    )


def _count_in_own_history(news: Ragged, history: Ragged) -> int:
    own = history.take(news.rows)
    return len(np.unique(own.rows[own.values == news.values[own.rows]]))


class Day:
    def __init__(self, number: int, parts: Sequence[Part]) -> None:
        self.number = number  # since 1970
        self.impressions = sum(part.impressions.rows for part in parts)
        self.labelled = sum(part.labelled for part in parts)
        self.clicks = sum(part.clicks for part in parts)
        self.has_samples = any(part.samples for part in parts)
        self.counts = Counter[str]()  # those of `HealthCounts`, which parts of format 1 lack
        if all(part.health for part in parts):
            for part in parts:
                self.counts.update(dict(part.health or ()))
        counts, cold = self.counts, sum(part.cold_impressions for part in parts)
        fractions = {
            "cold_share": (cold, self.impressions),
            "click_rate": (self.clicks, self.labelled and counts["candidates"]),
            "untitled_candidate_share": (counts["untitled_candidates"], counts["candidates"]),
            "untitled_history_share": (counts["untitled_history_ids"], counts["history_ids"]),
            "clicks_in_history_share": (counts["clicks_in_history"], self.clicks if counts else 0),
        }
        self.shares = {name: some / of if of else None for name, (some, of) in fractions.items()}


def days_of(parts: Iterable[Part]) -> list[Day]:
    """In order. Impressions that nobody was shown say nothing about a day."""
    return [Day(*each) for each in by_day(part for part in parts if part.shown).items()]


def end_without_strays(volumes: Mapping[int, int], taken_until: int, today: int) -> int:
    """The day after the last regular one. Days before `taken_until` are beyond doubt.

    Days after a gap are strays if they are in the future or nearly empty: up to a tenth of a usual
    day after three empty days, and up to half of one after fifteen.
    """
    days = sorted(volumes)
    for place, (day, following) in enumerate(itertools.pairwise(days)):
        gap = following - day - 1
        if not gap or following < taken_until:
            continue
        tomorrow = today + 1  # which has begun in some time zones
        if day <= tomorrow < following:
            return day + 1
        usual = median(volumes[each] for each in days[: place + 1][-_DAYS_COMPARED:])
        nearly_empty = max(usual * min(gap * _SHARE_FOR_AN_EMPTY_DAY, _LARGEST_SHARE), 1)
        if gap >= _SHORTEST_GAP and sum(volumes[d] for d in days[place + 1 :]) <= nearly_empty:
            return day + 1
    return days[-1] + 1 if days else 0


def without_early_strays(days: Sequence[Day]) -> list[Day]:
    """By the same rule, with time running backward."""
    backward = {-day.number: day.impressions for day in days}
    end = end_without_strays(backward, taken_until=min(backward, default=0), today=0)
    return [day for day in days if -day.number < end]


class HealthFinding(NamedTuple):
    day: int
    check: str
    sentence: str


def _finding(day: int, check: str, found: str) -> HealthFinding:
    return HealthFinding(day, check, f"{day_text(day)}: {found}.")


def findings_in(parts: Sequence[Part], ingestion: Ingestion | None) -> list[HealthFinding]:
    days = without_early_strays(days_of(parts))
    if ingestion:
        # A log may begin with earlier clicks alone, for the histories.
        days = list(itertools.dropwhile(lambda day: day.clicks and not day.has_samples, days))
        due = ingestion.due or ingestion.end
        found = [*gaps(days, due), *volumes([day for day in days if day.number < due])]
    else:
        # Each split may be another sample, which begins and ends at any hour.
        found = []
        for split in SPLITS:
            own = without_early_strays(days_of(part for part in parts if part.split == split))
            found += [*gaps(own, due=0), *volumes(own[1:-1])]
    leak_limit = _LEAK_IN_EVENTS if ingestion else _LEAK_IN_GIVEN_HISTORIES
    found += [*click_rates(days), *lost_clicks(days), *jumps(days), *leaks(days, leak_limit)]
    return sorted(found)


def gaps(days: Sequence[Day], due: int) -> Iterator[HealthFinding]:
    """`due` is the day after the last that must be there. A finding bears a gap's last day."""
    volume = {day.number: float(day.impressions) for day in days}
    for before, after in itertools.pairwise([*volume, due]):
        first, last = before + 1, after - 1
        if first > last:
            continue
        earlier = _before(first, volume)
        if first == last and after in volume and _has_idle_days(earlier):
            continue
        span = day_text(last) if first == last else f"{day_text(first)} to {day_text(last)}"
        yield HealthFinding(last, "no events", f"{span}: no events, though they are due.")


def volumes(days: Sequence[Day]) -> Iterator[HealthFinding]:
    volume = {day.number: float(day.impressions) for day in days}
    for number, usual in _far_from_usual(volume, dict.fromkeys(volume, 1)):
        if volume[number] > usual or not _has_idle_days(_before(number, volume)):
            found = f"{volume[number]:,.0f} impressions, where about {usual:,.0f} are usual"
            yield _finding(number, VOLUME, found)


def click_rates(days: Sequence[Day]) -> Iterator[HealthFinding]:
    days = [day for day in days if day.labelled]
    counted = all(day.counts for day in days)
    shown = {d.number: d.counts["candidates"] if counted else d.labelled for d in days}
    rates = {day.number: day.clicks / shown[day.number] for day in days if day.clicks}
    for day in days:
        known = _before(day.number, rates) or rates
        expected = shown[day.number] * median(known.values()) if known else math.inf
        if not day.clicks and expected >= _FEWEST_EXPECTED:
            found = f"no clicks in {day.labelled:,} impressions"
            yield _finding(day.number, "no clicks", found)
    unit = "candidates" if counted else "impressions"
    for number, usual in _far_from_usual(rates, shown):
        if rates[number] > usual:
            yield _odd_rate(number, rates[number], usual, unit)


def lost_clicks(days: Sequence[Day]) -> Iterator[HealthFinding]:
    """Against the latest sound days only, since clicks drift as the model changes."""
    sound: list[float] = []
    low: dict[int, float] = {}
    for day in (day for day in days if day.clicks):
        rate, usual = day.clicks / day.labelled, min(sound[-1], median(sound[-3:])) if sound else 0
        if rate < _LEAST_OF_USUAL_CLICKS * usual and not _is_chance(rate, usual, day.labelled):
            low[day.number] = rate
            as_low = {each for each in low if rate >= _LEAST_OF_USUAL_CLICKS * low[each]}
            if not as_low.issuperset(range(day.number - 7, day.number)):  # or it has come to stay
                if not as_low.issuperset([day.number - 7, day.number - 14]):  # or is a rhythm
                    yield _odd_rate(day.number, rate, usual, "impressions")
                continue
        # Less two standard deviations, so that a small, lucky day sets no standard.
        sound.append((math.sqrt(day.clicks) - 1) ** 2 / day.labelled)


def _odd_rate(day: int, rate: float, usual: float, unit: str) -> HealthFinding:
    found = f"{100 * rate:.3g} clicks in 100 {unit}, where about {100 * usual:.3g} are usual"
    return _finding(day, "click rate", found)


def jumps(days: Sequence[Day]) -> Iterator[HealthFinding]:
    sizes = {day.number: day.impressions for day in days}
    for name, what in _JUMPING.items():
        shares = {day.number: share for day in days if (share := day.shares[name]) is not None}
        check, sound = name.replace("_", " "), dict[int, float]()
        for number, share in shares.items():
            noise = _chance(sizes[number])
            if earlier := [sound[day] for day in range(number - 7, number) if day in sound]:
                usual = max(median(earlier), earlier[-1])
                weeks_before = (shares.get(number - days, 0) for days in (7, 14))
                if share - usual <= _JUMP + noise:
                    sound[number] = share
                elif share - min(weeks_before) > _JUMP + noise:  # or else it is a weekly rhythm
                    yield _finding(number, check, f"{share:.0%} {what}, up from {usual:.0%}")
                continue
            # A log's first users are all cold, but its ids should be known from the start.
            if not sound and name != "cold_share" and share > 0.5 + noise:
                yield _finding(number, check, f"{share:.0%} {what}")
            sound[number] = share


def leaks(days: Sequence[Day], limit: float) -> Iterator[HealthFinding]:
    """With few articles any candidate may be in a history, so non-clicks serve as the control."""
    for day in days:
        if not (counts := day.counts) or not (compared := day.clicks - counts["lone_rereads"]):
            continue
        share = (counts["clicks_in_history"] - counts["lone_rereads"]) / compared
        control = counts["controls_in_history"] / max(counts["controls"], 1)
        if share - control > limit + _chance(compared):
            found = (
                f"{share:.0%} of the clicks are already in their own history, and {control:.0%} "
                "of the non-clicks. That leaks the answer: end each history before its impression"
            )
            yield _finding(day.number, LEAK, found)


def _far_from_usual(
    values: Mapping[int, float], sizes: Mapping[int, int]
) -> Iterator[tuple[int, float]]:
    """Days, and what would be usual on them. A value times its day's size is a count."""
    ordinary: dict[int, float] = {}  # An odd day must not set what is usual a week later.
    odd_ratio = None  # the day before's, so that a lasting rise is reported once
    for day, value in values.items():
        ordinary[day] = value
        if len(earlier := _before(day, ordinary)) < _FEWEST_DAYS:
            continue
        same_weekday = [each for number, each in earlier.items() if (day - number) % 7 == 0]
        if len(same_weekday) >= _FEWEST_DAYS:
            usual, factor = median(same_weekday), _FACTOR
        else:  # A young site may grow quickly, and its weekends may be quiet.
            usual, is_workday = median(earlier.values()), (EPOCH + timedelta(day)).weekday() < 5
            factor = _FACTOR if is_workday and value < usual else _FACTOR_WITHOUT_WEEKDAYS
        size = sizes[day]
        spread = _spread(earlier, size) * (1 + 1 / len(earlier))  # A few days understate it.
        limit = max(math.log(factor), _SPREADS * spread)
        last_week = values.get(day - 7, usual)
        if not (_is_far(value, usual, size, limit) and _is_far(value, last_week, size, limit)):
            odd_ratio = None
            continue
        if value < usual or odd_ratio is None or _is_far(value, usual * odd_ratio, size, limit):
            yield day, usual
        ordinary[day], odd_ratio = usual, value / usual


def _is_far(value: float, usual: float, size: int, limit: float) -> bool:
    return abs(math.log(value / usual)) > limit and not _is_chance(value, usual, size)


def _is_chance(value: float, usual: float, size: int) -> bool:
    """The root of a count that varies by chance alone has a standard deviation of one half."""
    return abs(math.sqrt(value * size) - math.sqrt(usual * size)) <= _SPREADS / 2


def _spread(values: Mapping[int, float], size: int = 1) -> float:
    """The standard deviation of the logarithms beyond chance, unmoved by a few odd days."""
    logs = {day: math.log(value) for day, value in values.items()}
    centre = median(logs.values())
    deviations = [abs(each - centre) for each in logs.values()]
    weekly = [abs(logs[day] - logs[day - 7]) / math.sqrt(2) for day in logs if day - 7 in logs]
    spread = 1.48 * median(weekly if len(weekly) >= 7 else deviations)
    return math.sqrt(max(spread**2 - 1 / (math.exp(centre) * size), 0))


def _has_idle_days(volume: Mapping[int, float]) -> bool:
    """A log of a few readers, who come in bursts. There an empty day is no sign of a fault."""
    if not volume or median(volume.values()) < _FEWEST_EXPECTED:
        return True
    return min(volume.values()) < _QUIET_DAY and _spread(volume) > _IRREGULAR_SPREAD


def _before(day: int, values: Mapping[int, float]) -> dict[int, float]:
    return {each: values[each] for each in range(day - _DAYS_COMPARED, day) if each in values}


def _chance(count: int) -> float:
    """Three standard deviations of a share among so many, at the most."""
    return 1.5 / math.sqrt(count)


def sound_alarm(findings: Sequence[HealthFinding], fail: bool, consequence: str = "") -> None:
    """With the latest findings of each check."""
    sentences = []
    for check in dict.fromkeys(each.check for each in findings):
        own = [each.sentence for each in findings if each.check == check]
        sentences += (latest := own[-1 if check == LEAK else -_LISTED_FOR_A_CHECK :])
        if latest != own:
            sentences[-1] += f" So it is on {len(own):,} days in all, which `stats` lists."
    if fail and sentences:
        listed = "".join(f"\n  {sentence}" for sentence in sentences)
        raise GateError(f"the health checks failed:{listed}\n{consequence}".rstrip())
    for sentence in sentences:
        warn(sentence)


def leak_caveats(findings: Sequence[HealthFinding]) -> list[str]:
    """For every report on the dataset."""
    if not (days := [finding.day for finding in findings if finding.check == LEAK]):
        return []
    several = f"{len(days)} days from " if days[1:] else ""
    return [
        f"On {several}{day_text(days[0])}, many clicks are already in their own history. That leaks "
        "the answer to the model, so its figures on this dataset may not hold in production."
    ]


def simulation_caveats(logs: Place) -> list[str]:
    """Results on simulated logs must say so, wherever they end up."""
    marker = Location.of(logs).parent / SIMULATION_FILE
    with suppress(OSError):  # The folder above a user's logs may be closed to us.
        if marker.is_file():
            return ["The data is simulated. It shows the pipeline, and is no evidence on a method."]
    return []
