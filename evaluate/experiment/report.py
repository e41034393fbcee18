"""An experiment in words for a non-statistician, and its tables, its chart and its page."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from bigfair.evaluate.experiment.decision import (
    COLD,
    LATER,
    PER_READER,
    ArmResult,
    ArmSize,
    Experiment,
    GroupLift,
    Lift,
)
from bigfair.evaluate.experiment.statistics import FEWEST_READERS, SMALLEST_GAIN
from bigfair.report.charts import Series, row_chart
from bigfair.report.findings import Answer, Finding, Outcome, Result, counted, listing, period
from bigfair.report.page import write_report
from bigfair.report.tables import Entry, Record, Table
from bigfair.store.location import Location

FILES = ("arms.csv", "segments.csv", "lifts.svg")

_GROUPS = {"overall": "All readers", "cold": "Cold readers", "heavy": "Heavy readers"}
_MOST_ROWS = 12  # of a segment, besides its harmed values
_MOST_ARMS_DRAWN = 4
_LONGEST_WAIT = 56  # days
_TOO_FEW = f"each arm needs {FEWEST_READERS} of them"
_FAULTY = "the experiment itself has a fault, so its figures may mislead in either direction"


def explain(experiment: Experiment) -> None:
    """Fill in the reasons, the warnings and the next step."""
    for arm in experiment.arms:
        arm.reason = _FAULTY if experiment.problems else _reason(arm, experiment.control)
        if not experiment.problems:
            arm.warnings = [each.sentence for each in _findings_on(arm) if each.is_warning]
    experiment.reason, experiment.next_step = experiment.leading.reason, _next_step(experiment)
    experiment.warnings = [each.sentence for each in _findings(experiment) if each.is_warning]


def result_of(experiment: Experiment, folder: Location | None) -> Result[Experiment]:
    """With a folder, it writes the report."""
    arm, findings = experiment.leading, _findings(experiment)
    groups = {_GROUPS[name]: group for name, group in arm.groups.items()}
    tables = {
        "arms": _arms_table(experiment),
        "impressions": _per_impression("Clicks per impression", "Group", experiment, groups),
        "readers": _per_reader(experiment, groups),
        **{f"by {name}": _segment_table(experiment, name) for name in arm.segments},
        "rows": _rows_table(experiment),
    }
    main = "arms" if len(experiment.arms) > 1 or experiment.problems else "impressions"
    sizes = [experiment.control_arm, *experiment.arms]
    days = period(experiment.first_day, experiment.last_day)
    name = f", experiment {experiment.experiment}" if experiment.experiment else ""
    rejected = [f"Rows rejected for {why}: {n:,}." for why, n in experiment.rejected.items()]
    answer = Answer(
        decision=experiment.decision,
        headline=_headline(experiment, findings),
        reason=experiment.reason,
        findings=findings,
        next_steps=[experiment.next_step],
        tables={main: tables[main]} | tables,
        data=f"{experiment.data}{name}, {days}: {sum(size.users for size in sizes):,} readers and "
        f"{sum(size.impressions for size in sizes):,} impressions in {len(sizes)} arms.",
        caveats=[*experiment.notes, *rejected],
        command=experiment.command,
    )
    if not folder:
        return Result(experiment, answer, None)
    sheets: dict[str, list[Record]] = {"arms": [], "segments": []}
    for each in experiment.arms:
        for name, group in each.groups.items():
            sheets["arms"].append({"arm": each.arm, "group": name, **group.model_dump()})
        for name, values in each.segments.items():
            named = {"arm": each.arm, "segment": name}
            sheets["segments"] += (named | {"value": v.value} | v.model_dump() for v in values)
    charts = _charts(experiment)
    page = write_report(folder, "evaluate/experiment", answer, experiment, sheets, charts)
    return Result(experiment, answer, page)


def _headline(experiment: Experiment, findings: Sequence[Finding]) -> str:
    """An arm that does harm is named, whatever becomes of the best one."""
    arm, losers = experiment.arm, listing([each.arm for each in experiment.losers], 3)
    if experiment.decision == "hold":
        return f"Hold {arm}" if len(experiment.arms) == 1 else "Hold every arm"
    if losers:
        return f"Stop {losers}, and {'ship' if experiment.decision == 'ship' else 'wait on'} {arm}"
    first, ships = findings[0], experiment.decision == "ship"
    if first.is_warning and (ships or first.outcome == "worse"):
        return f"Ship {arm}, but it {first.claim}" if ships else f"Wait, but {arm} {first.claim}"
    return f"Ship {arm}" if ships else "Wait"


def _reason(arm: ArmResult, control: str) -> str:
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
        main = f"{name} gets {_more(overall, f'clicks per impression than {control}')}"
    elif overall.interval[1] <= SMALLEST_GAIN:
        main = f"{name} shows no gain in clicks per impression over {control} ({_span(overall)})"
    else:
        main = (
            f"it cannot be told yet whether {name} gets more or fewer clicks per impression "
            f"than {control} ({_span(overall)})"
        )
    buts = []
    if cold.outcome == "worse":
        buts.append(f"its cold readers make {_more(cold)}")
    if overall.per_user.outcome == "worse" != overall.outcome:
        buts.append(f"it gets {_more(overall.per_user, 'clicks per reader')}")
    elif later.outcome == "worse" != overall.outcome:
        buts.append(f"its readers make {_more(later, 'clicks after their first day')}")
    known = {
        COLD: _span(cold) or _TOO_FEW,
        PER_READER: _span(overall.per_user),
        LATER: _span(later) or "readers have not come back so far",
    }
    buts += [f"{harm} is not ruled out yet ({known[harm]})" for harm in arm.doubts]
    joint = ", and " if overall.outcome == "worse" else ", but "
    return joint.join(filter(None, [main, ", and ".join(buts)]))


def _findings(experiment: Experiment) -> list[Finding]:
    """The gravest first: faults of the experiment, arms that do harm, and then the leading arm's."""
    if experiment.problems:
        return [Finding.fault("experiment", problem) for problem in experiment.problems]
    stops = [Finding.fault("arm", f"Clear harm: {a.reason}.", a.arm) for a in experiment.losers]
    return stops + sorted(_findings_on(experiment.leading), key=lambda each: not each.is_warning)


def _findings_on(arm: ArmResult) -> Iterator[Finding]:
    """Its warnings do not stop an arm, but whoever ships it should know of them."""

    def warning(topic: str, outcome: Outcome, claim: str, figures: str) -> Finding:
        return Finding.of(topic, outcome, claim, figures, arm.arm).warning()

    def plain(topic: str, change: Lift) -> Finding:
        text = f"{change.outcome}, {_signed(change.lift or 0)} ({_span(change)})"
        if change.outcome == "unknown":
            text = f"cannot tell yet ({_span(change)})" if change.interval else "too few to judge"
        sentence = f"{topic.capitalize()}: {text}."
        return Finding(run=arm.arm, topic=topic, outcome=change.outcome, sentence=sentence)

    for name, values in arm.segments.items():
        if harmed := sorted((v for v in values if v.outcome == "worse"), key=lambda v: v.lift or 0):
            claim = f"is clearly worse where {name} is {harmed[0].value}"
            others = listing([f"{v.value} ({_signed(v.lift or 0)})" for v in harmed[1:]], 3)
            figures = _more(harmed[0]) + (others and f". Also worse: {others}")
            yield warning(f"segment {name}", "worse", claim, figures)
    if arm.cold.interval is None and arm.overall.interval:
        claim = "could not be checked for harm to cold readers"
        yield warning("cold readers", "unknown", claim, _TOO_FEW)
    else:
        yield plain("cold readers", arm.cold)
    if arm.heavy.outcome == "worse":
        yield warning("heavy readers", "worse", "harms heavy readers", _more(arm.heavy))
    else:
        yield plain("heavy readers", arm.heavy)
    yield plain("clicks per reader", arm.overall.per_user)


def _next_step(experiment: Experiment) -> str:
    arm, control = experiment.leading, experiment.control
    if experiment.problems:
        return f"Keep {control}. Mend the fault, and begin a new experiment."
    if arm.decision == "ship":
        give = "If that is acceptable, give" if arm.warnings else "Give"
        return f"{give} {arm.arm} to all readers."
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
    takes = f"A difference of {_signed(arm.wait.lift)} would take {more} to show."
    if arm.wait.days > _LONGEST_WAIT:
        return f"{stop}{takes} {keep} only to narrow the range. Otherwise give it more readers, or end it."
    return f"{stop}{keep}. {takes} You may look every day."


def _percent(fraction: float) -> str:
    if fraction > 100:
        return "over 10,000%"
    return f"{100 * fraction:z,.{1 if abs(fraction) < 0.0995 else 0}f}%"


def _signed(lift: float) -> str:
    return _percent(lift) if lift > 100 else f"{'−' if lift < 0 else '+'}{_percent(abs(lift))}"


def _span(change: Lift) -> str:
    return " to ".join(map(_signed, change.interval or ()))


def _more(change: Lift, what: str = "clicks per impression") -> str:
    """As in "28% more clicks (+20% to +36%)"."""
    lift = change.lift or 0
    return f"{_percent(abs(lift))} {'fewer' if lift < 0 else 'more'} {what} ({_span(change)})"


def _lift(change: Lift) -> Entry:
    if change.lift is None or change.interval is None:
        return Entry("too few")
    return Entry(_signed(change.lift), ", ".join(map(_signed, change.interval)), change.outcome)


def _rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:,.{3 if rate >= 0.01 or not rate else 5}f}"


def _per_impression(
    title: str, label: str, experiment: Experiment, groups: Mapping[str, GroupLift]
) -> Table:
    rows = [
        [
            Entry(name, counted(group.users + group.control_users, "reader")),
            _lift(group),
            *map(_rate, (group.clicks_per_impression, group.control_clicks_per_impression)),
        ]
        for name, group in groups.items()
    ]
    return Table(title, [label, "Lift", experiment.arm, experiment.control], rows)


def _per_reader(experiment: Experiment, groups: Mapping[str, GroupLift]) -> Table:
    rows = [
        [name, _lift(g.per_user), _rate(g.clicks_per_user), _rate(g.control_clicks_per_user)]
        for name, g in groups.items()
    ]
    rows.append(["All, after their first day", _lift(experiment.leading.later), "", ""])
    return Table("Clicks per reader", ["Group", "Lift", experiment.arm, experiment.control], rows)


def _segment_table(experiment: Experiment, name: str) -> Table:
    values, title = experiment.leading.segments[name], f"Clicks per impression, by {name} at entry"
    shown = [value for value in values if value.outcome == "worse"]
    shown += [value for value in values if value.outcome != "worse"][:_MOST_ROWS]
    if len(shown) < len(values):
        title += f": the harmed and the largest of {len(values):,} values"
    return _per_impression(title, name, experiment, {value.value: value for value in shown})


def _arms_table(experiment: Experiment) -> Table:
    def row(size: ArmSize, *judged: str) -> list[str]:
        share = Entry(f"{size.share:.1%}", f"planned {size.planned_share:.1%}")
        counts = size.users, size.impressions, size.clicks
        return [size.arm, *judged, share, *(f"{count:,}" for count in counts)]

    rows = [row(experiment.control_arm, "control", "-", "-")]
    rows += [row(arm, arm.decision, _lift(arm.overall), _lift(arm.cold)) for arm in experiment.arms]
    header = ["Arm", "Decision", "Lift", "Cold lift", "Share", "Readers", "Impressions", "Clicks"]
    return Table(f"Each arm against {experiment.control}", header, rows)


def _rows_table(experiment: Experiment) -> Table:
    counts = {f"rows rejected for {reason}": n for reason, n in experiment.rejected.items()}
    rows = [[what, f"{count:,}"] for what, count in (counts | experiment.noted).items()]
    return Table(f"Among the log's {experiment.rows:,} rows", ["What", "Count"], rows)


def _charts(experiment: Experiment) -> dict[str, str]:
    """Of many arms, it draws the leading one and those that do most harm."""
    arms = {arm.arm: arm for arm in (experiment.leading, *experiment.losers, *experiment.arms)}
    series = []
    for arm in list(arms.values())[:_MOST_ARMS_DRAWN]:
        points = [(n, g.lift, g.interval) for n, g in enumerate(arm.groups.values()) if g.interval]
        series.append(Series(f"{arm.arm} against {experiment.control}", points))
    if not any(each.points for each in series):
        return {}
    x_label = "Change in clicks per impression (%)"
    return {"lifts": row_chart("Cold against heavy", x_label, series, [*_GROUPS.values()], 0)}
