"""What an experiment finds: the classes of its JSON, and the same in words for a non-statistician."""

import shlex
from collections.abc import Collection, Iterator
from datetime import date
from typing import Literal

from pydantic import BaseModel

from bigfair.evaluate.experiment.statistics import FEWEST_READERS, SMALLEST_GAIN
from bigfair.report.findings import Finding, Outcome, counted, listing
from bigfair.report.tables import Interval

Decision = Literal["ship", "hold", "wait"]

COLD, PER_READER = "harm to cold readers", "a loss of clicks per reader"
LATER = "a loss of clicks on readers' later days"
LONGEST_WAIT = 56  # days

_RATE, _TOO_FEW = "clicks per impression", f"each arm needs {FEWEST_READERS} of them"


class Lift(BaseModel):
    """Relative to the control: 0.28 is 28% more. Too few readers have no interval."""

    lift: float | None = None
    interval: Interval | None = None
    outcome: Outcome = "unknown"

    @property
    def span(self) -> str:
        return " to ".join(map(signed, self.interval or ()))

    def of(self, what: str) -> str:
        """As in "28% more clicks (+20% to +36%)"."""
        lift = self.lift or 0
        return f"{percent(abs(lift))} {'fewer' if lift < 0 else 'more'} {what} ({self.span})"

    def finding(self, arm: str, topic: str) -> Finding:
        text = f"{self.outcome}, {signed(self.lift or 0)} ({self.span})"
        if self.outcome == "unknown":
            text = f"cannot tell yet ({self.span})" if self.interval else "too few to judge"
        sentence = f"{topic.capitalize()}: {text}."
        return Finding(run=arm, topic=topic, outcome=self.outcome, sentence=sentence)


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
    wait: Wait | None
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
    reason: str
    next_step: str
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


def percent(fraction: float) -> str:
    if fraction > 100:
        return "over 10,000%"
    return f"{100 * fraction:z,.{1 if abs(fraction) < 0.0995 else 0}f}%"


def signed(lift: float) -> str:
    return percent(lift) if lift > 100 else f"{'−' if lift < 0 else '+'}{percent(abs(lift))}"


def reason_for(arm: ArmResult, control: str, doubts: Collection[str]) -> str:
    """A difference is stated as one only if its interval excludes zero."""
    name, overall, cold, later = arm.arm, arm.overall, arm.cold, arm.later
    if overall.interval is None:
        if min(overall.users, overall.control_users) >= FEWEST_READERS:
            return f"{control} has no clicks yet, so check that clicks reach the log"
        return (
            f"there are too few readers to judge: {overall.users:,} in {name} and "
            f"{overall.control_users:,} in {control}, and each needs {FEWEST_READERS}"
        )
    if overall.outcome != "unknown":
        main = f"{name} gets {overall.of(f'clicks per impression than {control}')}"
    elif overall.interval[1] <= SMALLEST_GAIN:
        main = f"{name} shows no gain in clicks per impression over {control} ({overall.span})"
    else:
        main = (
            f"it cannot be told yet whether {name} gets more or fewer clicks per impression "
            f"than {control} ({overall.span})"
        )
    buts = []
    if cold.outcome == "worse":
        buts.append(f"its cold readers make {cold.of(_RATE)}")
    if overall.per_user.outcome == "worse" != overall.outcome:
        buts.append(f"it gets {overall.per_user.of('clicks per reader')}")
    elif later.outcome == "worse" != overall.outcome:
        buts.append(f"its readers make {later.of('clicks after their first day')}")
    known = {
        COLD: cold.span or _TOO_FEW,
        PER_READER: overall.per_user.span,
        LATER: later.span or "readers have not come back so far",
    }
    buts += [f"{harm} is not ruled out yet ({known[harm]})" for harm in doubts]
    joint = ", and " if overall.outcome == "worse" else ", but "
    return joint.join(filter(None, [main, ", and ".join(buts)]))


def findings_on(arm: ArmResult) -> Iterator[Finding]:
    """Its warnings do not stop an arm, but whoever ships it should know of them."""

    for name, values in arm.segments.items():
        if harmed := sorted((v for v in values if v.outcome == "worse"), key=lambda v: v.lift or 0):
            claim = f"is clearly worse where {name} is {harmed[0].value}"
            others = listing([f"{each.value} ({signed(each.lift or 0)})" for each in harmed[1:]], 3)
            figures = harmed[0].of(_RATE) + (others and f". Also worse: {others}")
            yield Finding.of(f"segment {name}", "worse", claim, figures, arm.arm).warning()
    if arm.cold.interval is None and arm.overall.interval:
        claim = "could not be checked for harm to cold readers"
        yield Finding.of("cold readers", "unknown", claim, _TOO_FEW, arm.arm).warning()
    else:
        yield arm.cold.finding(arm.arm, "cold readers")
    if arm.heavy.outcome == "worse":
        claim = "harms heavy readers"
        yield Finding.of("heavy readers", "worse", claim, arm.heavy.of(_RATE), arm.arm).warning()
    else:
        yield arm.heavy.finding(arm.arm, "heavy readers")
    yield arm.overall.per_user.finding(arm.arm, "clicks per reader")


def findings_in(experiment: Experiment) -> list[Finding]:
    """The gravest first: faults of the experiment, arms that do harm, and then the leading arm's."""
    if experiment.problems:
        return [Finding.fault("experiment", problem) for problem in experiment.problems]
    stops = [Finding.fault("arm", f"Clear harm: {a.reason}.", a.arm) for a in experiment.losers]
    return stops + sorted(findings_on(experiment.leading), key=lambda each: not each.is_warning)


def next_step_of(experiment: Experiment) -> str:
    arm, control = experiment.leading, experiment.control
    if experiment.problems:
        return f"Keep {control}. Mend the fault, and begin a new experiment."
    if arm.decision == "ship":
        return (
            f"{'If that is acceptable, give' if arm.warnings else 'Give'} {arm.arm} to all readers."
        )
    if arm.wait is None:
        return f"End the experiment, and keep {control}."
    stop = ""
    if losers := [each.arm for each in experiment.losers]:
        # Readers who were moved to another arm would void the test.
        flags = " ".join(f"--ignore-arm {shlex.quote(name)}" for name in losers)
        stop = (
            f"Show the readers of {listing(losers, 3)} what {control} gets now, but log their arm "
            f"as before, and add {flags}. "
        )
    if not arm.wait.worthwhile:
        return (
            f"{stop}There is probably no gain worth finding: one of {SMALLEST_GAIN:.0%} or more is "
            f"ruled out. Unless {arm.arm} has other merits, end the experiment and keep {control}."
        )
    readers = round(arm.wait.users, 2 - len(str(arm.wait.users)))
    more = f"about {counted(arm.wait.days, 'more day')} ({counted(readers, 'more reader')})"
    keep = f"Keep {arm.arm} running"
    if arm.wait.lift is None:
        return f"{stop}{keep}, and look again in {more}."
    takes = f"A difference of {signed(arm.wait.lift)} would take {more} to show."
    if arm.wait.days > LONGEST_WAIT:
        return f"{stop}{takes} {keep} only to narrow the range. Otherwise give it more readers, or end it."
    return f"{stop}{keep}. {takes} You may look every day."
