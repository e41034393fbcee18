"""From the sums to ship, hold or wait."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bigfair.evaluate.experiment.results import (
    COLD,
    LATER,
    PER_READER,
    ArmResult,
    ArmSize,
    Decision,
    Experiment,
    GroupLift,
    Lift,
    SegmentLift,
    Wait,
    findings_in,
    findings_on,
    next_step_of,
    reason_for,
)
from bigfair.evaluate.experiment.statistics import (
    ERROR,
    FEWEST_READERS,
    LARGE_LOSS,
    SMALLEST_GAIN,
    SPLIT_ERROR,
    LogRatio,
    Sums,
    growth_needed,
    is_uneven,
)
from bigfair.evaluate.experiment.tally import COUNTED_COLD, COUNTED_HEAVY, SumsByGroup, Tally
from bigfair.evaluate.plan import POOLED, day_of
from bigfair.report.findings import counted, listing
from bigfair.signals.totals import MICROSECONDS_PER_DAY

FEWEST_READERS_NAMED = 10  # A rarer value of a segment might identify a reader.

_RAREST_COLD = 0.01  # of all readers
_DAYS_TO_RETURN = 7  # Readers who have not come back by then are taken for passers-by.
_DOMINANT = 0.25  # a concentration of impressions that is worth a note

ByArm = Mapping[str, Sums]


@dataclass(frozen=True)
class Plan:
    """Arms go by their `arm_key`."""

    control: str
    names: Mapping[str, str]
    shares: Mapping[str, float]  # which add up to 1
    experiment: str = ""
    is_served_here: bool = False  # whether the log is that of `bigfair serve`
    notes: Sequence[str] = field(default_factory=list)
    problems: Sequence[str] = field(default_factory=list)


def decide(tally: Tally, plan: Plan, cold_threshold: int) -> Experiment:
    assert tally.span is not None
    judge = _Judge(tally, plan, days=(tally.span[1] - tally.span[0]) / MICROSECONDS_PER_DAY)
    problems = [*plan.problems, *judge.problems()]
    arms = [judge.arm(key, bool(problems)) for key in plan.names if key != plan.control]
    leading = max(arms, key=_rank)
    experiment = Experiment(
        decision=leading.decision,
        arm=leading.arm,
        reason=leading.reason,
        next_step="",
        wait=leading.wait,
        control=plan.names[plan.control],
        problems=problems,
        arms=arms,
        control_arm=judge.size(plan.control),
        experiment=plan.experiment or None,
        first_day=day_of(tally.span[0]),
        last_day=day_of(tally.span[1]),
        cold_threshold=cold_threshold,
        notes=[*judge.notes(), *plan.notes],
    )
    experiment.next_step = next_step_of(experiment)
    experiment.warnings = [each.sentence for each in findings_in(experiment) if each.is_warning]
    return experiment


def _rank(arm: ArmResult) -> tuple[int, float]:
    """The better decision leads, and then the higher lower bound of the lift."""
    return ("hold", "wait", "ship").index(arm.decision), (arm.overall.interval or (-2, 0))[0]


class _Judge:
    def __init__(self, tally: Tally, plan: Plan, days: float) -> None:
        self._tally, self._plan = tally, plan
        self._days = min(days, len(tally.days))  # One stray date adds a day, not its distance.
        self._error = ERROR / (len(plan.names) - 1)  # so that it holds for all arms at once
        # If no reader has many earlier clicks, the log is too short to tell who is cold.
        self._can_count_history = COUNTED_HEAVY in tally.buckets
        self._all = self._added(tally.buckets.values())
        self._cold = self._of("cold", COUNTED_COLD) if self._can_count_history else self._of("cold")
        self._heavy = self._of("heavy", COUNTED_HEAVY)
        self._later = self._added(tally.later.values())
        self._readers = _readers_in(self._all)
        self._segments = {name: self._pooled(cells) for name, cells in tally.segments.items()}

    def _of(self, *buckets: str) -> ByArm:
        return self._added(self._tally.buckets.get(bucket, {}) for bucket in buckets)

    def _added(self, groups: Iterable[ByArm]) -> ByArm:
        total = dict.fromkeys(self._plan.names, Sums())
        for group in groups:
            for key, sums in group.items():
                total[key] = total[key].plus(sums)
        return total

    def _pooled(self, cells: SumsByGroup) -> dict[str, ByArm]:
        """The largest values first. Only values that are far too rare to judge are pooled."""
        values = sorted(cells, key=lambda value: (-_readers_in(cells[value]), value))
        rare = {value for value in values if _readers_in(cells[value]) < FEWEST_READERS_NAMED}
        named: dict[str, ByArm] = {value: cells[value] for value in values if value not in rare}
        if rare:
            named[f"{POOLED}: {len(rare):,} rare"] = self._added(cells[value] for value in rare)
        return named

    def size(self, key: str) -> ArmSize:
        users, impressions, clicks, *_ = self._all[key]
        return ArmSize(
            arm=self._plan.names[key],
            users=users,
            impressions=impressions,
            clicks=clicks,
            share=users / self._readers,
            planned_share=self._plan.shares[key],
        )

    def problems(self) -> Iterator[str]:
        sizes = [self.size(key) for key in self._plan.names]
        # With two arms, the test of one is the test of the other.
        error = SPLIT_ERROR / (len(sizes) if len(sizes) > 2 else 1)
        uneven = [s for s in sizes if is_uneven(s.users, self._readers, s.planned_share, error)]
        names, control, unjoined = self._plan.names, self._plan.control, self._tally.unjoined
        advice = _if_no_arm(sizes, names[control])
        if uneven and not self._plan.problems:
            shares = ", and ".join(
                f"{size.arm} has {size.share:.1%} of readers where {size.planned_share:.1%} was expected"
                for size in [size for size in uneven if size.arm != names[control]][:3] or uneven
            )
            yield (
                f"The split is uneven, beyond chance: {shares}. An arm may be losing readers before "
                f"they are logged. If another split was planned, give it with --share.{advice}"
            )
        if strays := self._tally.in_several_arms:
            yield (
                f"{strays:,} of {self._readers:,} readers {'was' if strays == 1 else 'were'} in "
                f"{'both arms' if len(sizes) == 2 else 'more than one arm'}. Each reader must stay "
                f"in one. If an id stands for many people, name it with --anonymous.{advice}"
            )
        for key, name in names.items():
            if key != control and self._unjoined_clicks_matter(key):
                yield (
                    f"{unjoined[key]:,} clicks in {name} and {unjoined[control]:,} in {names[control]} "
                    "are on articles that the reader was shown, yet belong to no impression, which "
                    "may explain the arms' difference. They came over 6 hours late, or name another "
                    "impression. Log each click with its view's impression_id."
                )

    def _unjoined_clicks_matter(self, key: str) -> bool:
        """Whether they differ from the control's beyond chance, and by half of the arm's effect."""
        control, unjoined = self._plan.control, self._tally.unjoined
        ours, theirs = self._all[key], self._all[control]
        effect = ours.clicks / ours.impressions - theirs.clicks / theirs.impressions
        missed = unjoined[control] / theirs.impressions - unjoined[key] / ours.impressions
        share = ours.impressions / (ours.impressions + theirs.impressions)
        differ = is_uneven(unjoined[key], unjoined[key] + unjoined[control], share, SPLIT_ERROR)
        return differ and effect != 0 and missed / effect >= 0.5

    def notes(self) -> Iterator[str]:
        if readers := _readers_in(self._of(COUNTED_COLD, COUNTED_HEAVY)):
            yield self._history_note(readers)
        dominated = [
            self._plan.names[key]
            for key, sums in self._all.items()
            if sums.users >= 10 * FEWEST_READERS and sums.concentration > _DOMINANT
        ]
        if dominated:
            yield (
                f"A few readers have much of the impressions in {listing(dominated, 3)}, which "
                "widens the ranges. If they are robots, leave them out with --anonymous."
            )

    def _history_note(self, readers: int) -> str:
        lacking, whom = "The log has no history_length", "cold cannot be told from heavy"
        if readers < self._readers:
            lacking += f" for {readers:,} of {self._readers:,} readers"
            whom = "they are neither cold nor heavy"
        if not self._can_count_history:
            return (
                f"{lacking}, and too few clicks from before they entered, so {whom}. Add that "
                "column, or earlier events with an empty arm."
            )
        start = min(self._tally.span or ())
        days = (start - (self._tally.first_click or start)) / MICROSECONDS_PER_DAY
        reach = counted(round(days), "day") if days >= 1 else "less than a day"
        return (
            f"{lacking}, so their clicks in it before they entered were counted. It reaches {reach} "
            "back from the experiment's start, and a reader who clicked little in that time counts as cold."
        )

    def arm(self, key: str, has_problems: bool) -> ArmResult:
        overall, cold, heavy = (
            GroupLift(**self._compared(readers, key, self._error))
            for readers in (self._all, self._cold, self._heavy)
        )
        later = Lift(**_lift(self._later[key], self._later[self._plan.control], self._error))
        doubts = dict(self._doubts(key)) if overall.outcome == "better" else {}

        decision: Decision
        wait = None
        outcomes = [change.outcome for change in (overall, cold, overall.per_user, later)]
        if has_problems or "worse" in outcomes:
            decision, doubts = "hold", {}
        elif overall.outcome != "better":
            ours, theirs = self._all[key], self._all[self._plan.control]
            decision, wait = "wait", self._wait_for_gain(ours, theirs)
        elif doubts:
            decision, wait = "wait", self._wait(max(doubts.values()), None)
        else:
            decision = "ship"

        arm = ArmResult(
            **dict(self.size(key)),
            decision=decision,
            reason="the experiment itself has a fault, so its figures may mislead in either direction",
            wait=wait,
            overall=overall,
            cold=cold,
            heavy=heavy,
            later=later,
            segments=self._by_segment(key),
        )
        if not has_problems:
            arm.reason = reason_for(arm, self._plan.names[self._plan.control], doubts)
            arm.warnings = [each.sentence for each in findings_on(arm) if each.is_warning]
        return arm

    def _doubts(self, key: str) -> Iterator[tuple[str, float]]:
        """Each harm that is not ruled out, and how many times today's data it takes to settle it."""
        control = self._plan.control
        guarded = {
            COLD: (self._cold[key], self._cold[control]),
            PER_READER: (self._all[key].per_reader(), self._all[control].per_reader()),
        }
        # First visits say nothing of whether readers come back. But where they hardly ever do,
        # even the loss of all later clicks would be no large one.
        are_later_clicks_few = self._later[control].clicks < LARGE_LOSS * self._all[control].clicks
        if len(self._tally.days) < _DAYS_TO_RETURN or not are_later_clicks_few:
            guarded[LATER] = self._later[key], self._later[control]
            if not self._later[control].clicks:
                yield LATER, 2
        for name, sums in guarded.items():
            if (change := LogRatio.of(*sums)) and change.may_be_a_loss(self._error):
                yield name, change.growth_to_settle(self._error)
        # Too few cold readers are awaited if they are frequent enough that waiting will bring more.
        fewest = min(sums.users for sums in guarded[COLD])
        if fewest < FEWEST_READERS and _readers_in(self._cold) >= _RAREST_COLD * self._readers:
            yield COLD, FEWEST_READERS / max(fewest, 1)

    def _by_segment(self, key: str) -> dict[str, list[SegmentLift]]:
        """The intervals hold for all values of all segments at once."""
        judged = sum(
            LogRatio.of(by_arm.get(key, Sums()), by_arm.get(self._plan.control, Sums())) is not None
            for values in self._segments.values()
            for by_arm in values.values()
        )
        error = self._error / max(judged, 1)
        return {
            name: [
                SegmentLift(value=value, **self._compared(by_arm, key, error))
                for value, by_arm in values.items()
            ]
            for name, values in self._segments.items()
        }

    def _compared(self, readers: ByArm, key: str, error: float) -> dict[str, Any]:
        """The fields of a `GroupLift`."""
        ours, theirs = (readers.get(each, Sums()) for each in (key, self._plan.control))
        each_of_ours, each_of_theirs = ours.per_reader(), theirs.per_reader()
        return _lift(ours, theirs, error) | {
            "users": ours.users,
            "impressions": ours.impressions,
            "clicks": ours.clicks,
            "clicks_per_impression": ours.rate,
            "clicks_per_user": each_of_ours.rate,
            "control_users": theirs.users,
            "control_clicks_per_impression": theirs.rate,
            "control_clicks_per_user": each_of_theirs.rate,
            "per_user": Lift(**_lift(each_of_ours, each_of_theirs, error)),
        }

    def _wait_for_gain(self, ours: Sums, theirs: Sums) -> Wait:
        if (estimate := LogRatio.of(ours, theirs)) is None:
            return self._wait(max(FEWEST_READERS / min(ours.users, theirs.users), 2), None)
        highest, smallest = estimate.interval(self._error)[1], math.log1p(SMALLEST_GAIN)
        effect = max(abs(estimate.value), smallest)
        growth = growth_needed(estimate.variance, effect, self._error)
        wait = self._wait(growth, math.expm1(math.copysign(effect, estimate.value)))
        return wait.model_copy(update={"worthwhile": highest > smallest})

    def _wait(self, growth: float, lift: float | None) -> Wait:
        days = max(math.ceil((growth - 1) * self._days), 1)
        return Wait(days=days, users=max(math.ceil((growth - 1) * self._readers), 1), lift=lift)


def _lift(ours: Sums, theirs: Sums, error: float) -> dict[str, Any]:
    """The fields of a `Lift`."""
    lift = ours.rate / theirs.rate - 1 if ours.rate is not None and theirs.rate else None
    if (estimate := LogRatio.of(ours, theirs)) is None:
        return {"lift": lift}
    # A robot can make a bound too large for a float's exponential.
    low, high = (math.expm1(min(end, 20)) for end in estimate.interval(error))
    if not ours.clicks:
        low = -1.0
    outcome = "better" if low > 0 else "worse" if high < 0 else "unknown"
    return {"lift": lift, "interval": (low, high), "outcome": outcome}


def _if_no_arm(arms: Sequence[ArmSize], control: str) -> str:
    """Of three or more, the one whose size is least like the control's may be no arm at all."""
    if len(arms) < 3:
        return ""
    filled = {size.arm: math.log(size.share / size.planned_share) for size in arms}
    odd = max(sorted(filled.keys() - {control}), key=lambda arm: abs(filled[arm] - filled[control]))
    return f" If {odd} marks readers outside the test, give --ignore-arm {shlex.quote(odd)}."


def _readers_in(by_arm: ByArm) -> int:
    return sum(sums.users for sums in by_arm.values())
