"""From the sums to ship, hold or wait. The pydantic classes are the layout of the command's JSON."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field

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
from bigfair.evaluate.experiment.tally import COUNTED_COLD, COUNTED_HEAVY, ByArm, Tally, added
from bigfair.evaluate.plan import POOLED, day_of
from bigfair.report.findings import Outcome, counted, listing
from bigfair.report.tables import Interval
from bigfair.signals.totals import MICROSECONDS_PER_DAY

Decision = Literal["hold", "wait", "ship"]  # from the worst to the best

COLD, PER_READER = "harm to cold readers", "a loss of clicks per reader"
LATER = "a loss of clicks on readers' later days"

_FEWEST_READERS_NAMED = 10  # A rarer value of a segment might identify a reader.
_RAREST_COLD = 0.01  # of all readers
_DAYS_TO_RETURN = 7  # Readers who have not come back by then are taken for passers-by.
_DOMINANT = 0.25  # a concentration of impressions that is worth a note


@dataclass
class Plan:
    """Arms go by their `arm_key`."""

    control: str
    names: Mapping[str, str]
    shares: Mapping[str, float]  # which add up to 1
    experiment: str = ""
    is_served_here: bool = False  # whether the log is that of `bigfair serve`
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Lift(BaseModel):
    """Relative to the control: 0.28 is 28% more. Too few readers have no interval."""

    lift: float | None = None
    interval: Interval | None = None
    outcome: Outcome = "unknown"

    @classmethod
    def of(cls, ours: Sums, theirs: Sums, error: float, **more: Any) -> Self:
        lift = ours.rate / theirs.rate - 1 if ours.rate is not None and theirs.rate else None
        if (estimate := LogRatio.of(ours, theirs)) is None:
            return cls(lift=lift, **more)
        # A robot can make a bound too large for a float's exponential.
        low, high = (math.expm1(min(end, 20)) for end in estimate.interval(error))
        low = low if ours.clicks else -1
        outcome: Outcome = "better" if low > 0 else "worse" if high < 0 else "unknown"
        return cls(lift=lift, interval=(low, high), outcome=outcome, **more)


class GroupLift(Lift):
    """Some of an arm's readers against the same of the control's, by clicks for each impression."""

    users: int
    impressions: int
    clicks: int
    clicks_per_impression: float | None
    clicks_per_user: float | None
    control_users: int
    control_clicks_per_impression: float | None
    control_clicks_per_user: float | None
    per_user: Lift  # in clicks for each reader

    @classmethod
    def of(cls, ours: Sums, theirs: Sums, error: float, **more: Any) -> Self:
        return super().of(
            ours,
            theirs,
            error,
            **ours._asdict(),
            clicks_per_impression=ours.rate,
            clicks_per_user=ours.per_reader().rate,
            control_users=theirs.users,
            control_clicks_per_impression=theirs.rate,
            control_clicks_per_user=theirs.per_reader().rate,
            per_user=Lift.of(ours.per_reader(), theirs.per_reader(), error),
            **more,
        )


class SegmentLift(GroupLift):
    value: str


class Wait(BaseModel):
    """How much more it takes to find `lift`, if data keeps coming as it has."""

    days: int
    users: int  # in all arms together
    lift: float | None  # None if it waits for first readers, or to rule out a harm
    worthwhile: bool = True  # False if there is probably no gain worth finding


class ArmSize(BaseModel):
    arm: str
    users: int
    impressions: int
    clicks: int
    share: float  # of all readers
    planned_share: float


class ArmResult(ArmSize):
    decision: Decision
    reason: str = ""
    warnings: list[str] = []
    doubts: list[str] = Field([], exclude=True)  # the harms that it waits to rule out
    wait: Wait | None = None
    overall: GroupLift
    cold: GroupLift
    heavy: GroupLift
    later: Lift  # in clicks for each reader after their first 24 hours
    segments: dict[str, list[SegmentLift]]

    @property
    def groups(self) -> dict[str, GroupLift]:
        return {"overall": self.overall, "cold": self.cold, "heavy": self.heavy}


class Experiment(BaseModel):
    decision: Decision
    arm: str  # the one that the decision is about
    reason: str = ""
    next_step: str = ""
    command: str | None = None  # which does that, where bigfair serves the arms
    wait: Wait | None
    control: str
    problems: list[str]
    warnings: list[str] = []  # on any arm
    arms: list[ArmResult]  # all but the control
    control_arm: ArmSize
    experiment: str | None
    first_day: date
    last_day: date
    cold_threshold: int
    notes: list[str]
    data: str = ""
    rows: int = 0
    rejected: dict[str, int] = {}  # rows, by reason
    noted: dict[str, int] = {}

    @property
    def leading(self) -> ArmResult:
        return next(arm for arm in self.arms if arm.arm == self.arm)

    @property
    def losers(self) -> list[ArmResult]:
        """The other arms that do clear harm, the worst first."""
        held = [arm for arm in self.arms if arm.decision == "hold" and arm.arm != self.arm]
        return [] if self.problems else sorted(held, key=lambda arm: arm.overall.lift or 0)


def decide(tally: Tally, plan: Plan, cold_threshold: int) -> Experiment:
    """`explain` then adds the words."""

    def rank(arm: ArmResult) -> tuple[int, float]:
        """The better decision leads, and then the higher lower bound of the lift."""
        return get_args(Decision).index(arm.decision), (arm.overall.interval or (-2, 0))[0]

    judge = _Judge(tally, plan)
    problems = [*plan.problems, *judge.problems()]
    arms = [judge.arm(key, bool(problems)) for key in plan.names if key != plan.control]
    leading = max(arms, key=rank)
    return Experiment(
        decision=leading.decision,
        arm=leading.arm,
        wait=leading.wait,
        control=plan.names[plan.control],
        problems=problems,
        arms=arms,
        control_arm=judge.sizes[plan.control],
        experiment=plan.experiment or None,
        first_day=day_of(tally.began),
        last_day=day_of(tally.ended),
        cold_threshold=cold_threshold,
        notes=[*judge.notes(), *plan.notes],
    )


class _Judge:
    def __init__(self, tally: Tally, plan: Plan) -> None:
        self._tally, self._plan, self._readers = tally, plan, tally.total.users
        self._error = ERROR / (len(plan.names) - 1)  # so that it holds for all arms at once
        # If no reader has many earlier clicks, the log is too short to tell who is cold.
        self._can_count_history = COUNTED_HEAVY in tally.buckets
        self._all = added(tally.buckets.values())
        self._later = added(tally.later.values())
        self._cold = self._of("cold", COUNTED_COLD) if self._can_count_history else self._of("cold")
        self._segments = {name: _pooled(values) for name, values in tally.segments.items()}
        self.sizes = {
            key: ArmSize(
                arm=name,
                **self._all[key]._asdict(),
                share=self._all[key].users / self._readers,
                planned_share=plan.shares[key],
            )
            for key, name in plan.names.items()
        }

    def _of(self, *buckets: str) -> ByArm:
        return added(self._tally.buckets.get(bucket, {}) for bucket in buckets)

    def _pair(self, readers: ByArm, key: str) -> tuple[Sums, Sums]:
        """The arm's, and the control's."""
        return readers.get(key, Sums()), readers.get(self._plan.control, Sums())

    def problems(self) -> Iterator[str]:
        sizes = list(self.sizes.values())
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
        ours, theirs = self._pair(self._all, key)
        effect = ours.clicks / ours.impressions - theirs.clicks / theirs.impressions
        missed = unjoined[control] / theirs.impressions - unjoined[key] / ours.impressions
        share = ours.impressions / (ours.impressions + theirs.impressions)
        differ = is_uneven(unjoined[key], unjoined[key] + unjoined[control], share, SPLIT_ERROR)
        return differ and effect != 0 and missed / effect >= 0.5

    def notes(self) -> Iterator[str]:
        if readers := _readers_in(self._of(COUNTED_COLD, COUNTED_HEAVY)):
            yield self._history_note(readers)
        dominated = [
            size.arm
            for key, size in self.sizes.items()
            if size.users >= 10 * FEWEST_READERS and self._all[key].concentration > _DOMINANT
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
        days = (self._tally.began - self._tally.first_click) / MICROSECONDS_PER_DAY
        reach = counted(round(days), "day") if days >= 1 else "less than a day"
        return (
            f"{lacking}, so their clicks in it before they entered were counted. It reaches {reach} "
            "back from the experiment's start, and a reader who clicked little in that time counts as cold."
        )

    def arm(self, key: str, has_problems: bool) -> ArmResult:
        arm = ArmResult(
            **dict(self.sizes[key]),
            decision="wait",
            overall=GroupLift.of(*self._pair(self._all, key), self._error),
            cold=GroupLift.of(*self._pair(self._cold, key), self._error),
            heavy=GroupLift.of(*self._pair(self._of("heavy", COUNTED_HEAVY), key), self._error),
            later=Lift.of(*self._pair(self._later, key), self._error),
            segments=self._by_segment(key),
        )
        guards = arm.overall, arm.cold, arm.overall.per_user, arm.later
        if has_problems or any(lift.outcome == "worse" for lift in guards):
            arm.decision = "hold"
        elif arm.overall.outcome != "better":
            arm.wait = self._wait_for_gain(*self._pair(self._all, key))
        elif doubts := dict(self._doubts(key)):
            arm.doubts = list(doubts)
            arm.wait = self._wait(max(doubts.values()))
        else:
            arm.decision = "ship"
        return arm

    def _doubts(self, key: str) -> Iterator[tuple[str, float]]:
        """Each harm that is not ruled out, and how many times today's data it takes to settle it."""
        ours, theirs = self._pair(self._all, key)
        guarded = {
            COLD: self._pair(self._cold, key),
            PER_READER: (ours.per_reader(), theirs.per_reader()),
        }
        # First visits say nothing of whether readers come back. But where they hardly ever do,
        # even the loss of all later clicks would be no large one.
        later_clicks = self._later[self._plan.control].clicks
        if len(self._tally.days) < _DAYS_TO_RETURN or later_clicks >= LARGE_LOSS * theirs.clicks:
            guarded[LATER] = self._pair(self._later, key)
            if not later_clicks:
                yield LATER, 2
        for name, sums in guarded.items():
            if (change := LogRatio.of(*sums)) and (growth := change.growth_to_settle(self._error)):
                yield name, growth
        # Too few cold readers are awaited if they are frequent enough that waiting will bring more.
        fewest = min(sums.users for sums in guarded[COLD])
        if fewest < FEWEST_READERS and _readers_in(self._cold) >= _RAREST_COLD * self._readers:
            yield COLD, FEWEST_READERS / max(fewest, 1)

    def _by_segment(self, key: str) -> dict[str, list[SegmentLift]]:
        """The intervals hold for all values of all segments at once."""
        groups = [by_arm for values in self._segments.values() for by_arm in values.values()]
        judged = sum(LogRatio.of(*self._pair(by_arm, key)) is not None for by_arm in groups)
        return {
            name: [
                SegmentLift.of(*self._pair(by_arm, key), self._error / max(judged, 1), value=value)
                for value, by_arm in values.items()
            ]
            for name, values in self._segments.items()
        }

    def _wait_for_gain(self, ours: Sums, theirs: Sums) -> Wait:
        if (estimate := LogRatio.of(ours, theirs)) is None:
            return self._wait(max(FEWEST_READERS / min(ours.users, theirs.users), 2))
        highest, smallest = estimate.interval(self._error)[1], math.log1p(SMALLEST_GAIN)
        effect = max(abs(estimate.value), smallest)
        growth = growth_needed(estimate.variance, effect, self._error)
        return self._wait(
            growth, math.expm1(math.copysign(effect, estimate.value)), highest > smallest
        )

    def _wait(self, growth: float, lift: float | None = None, worthwhile: bool = True) -> Wait:
        span = (self._tally.ended - self._tally.began) / MICROSECONDS_PER_DAY
        so_far = min(span, len(self._tally.days))  # One stray date adds a day, not its distance.
        days, users = (max(math.ceil((growth - 1) * n), 1) for n in (so_far, self._readers))
        return Wait(days=days, users=users, lift=lift, worthwhile=worthwhile)


def _pooled(values: Mapping[str, ByArm]) -> dict[str, ByArm]:
    """The largest first. Only values that are far too rare to judge are pooled."""
    order = sorted(values, key=lambda value: (-_readers_in(values[value]), value))
    named = {v: values[v] for v in order if _readers_in(values[v]) >= _FEWEST_READERS_NAMED}
    if rare := [values[value] for value in order if value not in named]:
        named[f"{POOLED}: {len(rare):,} rare"] = added(rare)
    return named


def _if_no_arm(arms: Sequence[ArmSize], control: str) -> str:
    """Of three or more, the one whose size is least like the control's may be no arm at all."""
    if len(arms) < 3:
        return ""
    filled = {size.arm: math.log(size.share / size.planned_share) for size in arms}
    odd = max(sorted(filled.keys() - {control}), key=lambda arm: abs(filled[arm] - filled[control]))
    return f" If {odd} marks readers outside the test, give --ignore-arm {shlex.quote(odd)}."


def _readers_in(by_arm: ByArm) -> int:
    return sum(sums.users for sums in by_arm.values())
