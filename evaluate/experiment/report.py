"""An experiment as its answer, its tables, its chart and its page."""

from collections.abc import Mapping, Sequence

from bigfair.evaluate.experiment.results import (
    ArmSize,
    Experiment,
    GroupLift,
    Lift,
    findings_in,
    signed,
)
from bigfair.report.charts import Series, row_chart
from bigfair.report.findings import Answer, Finding, Result, counted, listing, period
from bigfair.report.page import write_report
from bigfair.report.tables import Entry, Table
from bigfair.store.location import Location

FILES = ("arms.csv", "segments.csv", "lifts.svg")

_GROUPS = {"overall": "All readers", "cold": "Cold readers", "heavy": "Heavy readers"}
_MOST_ROWS = 12  # of a segment, besides its harmed values
_MOST_ARMS_DRAWN = 4


class ExperimentResult(Result[Experiment]):
    @property
    def experiment(self) -> Experiment:
        return self.figures


def result_of(experiment: Experiment, folder: Location | None = None) -> ExperimentResult:
    """With a folder, it writes the report."""
    arm, findings = experiment.leading, findings_in(experiment)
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
    sheets = {
        "arms": [
            {"arm": each.arm, "group": name, **group.model_dump()}
            for each in experiment.arms
            for name, group in each.groups.items()
        ],
        "segments": [
            {"arm": each.arm, "segment": name, "value": value.value, **value.model_dump()}
            for each in experiment.arms
            for name, values in each.segments.items()
            for value in values
        ],
    }
    if not folder:
        return ExperimentResult(experiment, answer, None)
    charts = _charts(experiment)
    page = write_report(folder, "evaluate/experiment", answer, experiment, sheets, charts)
    return ExperimentResult(experiment, answer, page)


def _headline(experiment: Experiment, findings: Sequence[Finding]) -> str:
    """An arm that does harm is named, whatever becomes of the best one."""
    arm, losers = experiment.arm, listing([each.arm for each in experiment.losers], 3)
    if experiment.decision == "hold":
        return f"Hold {arm}" if len(experiment.arms) == 1 else "Hold every arm"
    if losers:
        return f"Stop {losers}, and {'ship' if experiment.decision == 'ship' else 'wait on'} {arm}"
    if experiment.decision == "ship":
        return (
            f"Ship {arm}, but it {findings[0].claim}" if findings[0].is_warning else f"Ship {arm}"
        )
    is_harm = findings[0].is_warning and findings[0].outcome == "worse"
    return f"Wait, but {arm} {findings[0].claim}" if is_harm else "Wait"


def _lift(change: Lift) -> Entry:
    if change.lift is None or change.interval is None:
        return Entry("too few")
    return Entry(signed(change.lift), ", ".join(map(signed, change.interval)), change.outcome)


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
        [
            name,
            _lift(each.per_user),
            _rate(each.clicks_per_user),
            _rate(each.control_clicks_per_user),
        ]
        for name, each in groups.items()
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
        return [
            size.arm,
            *judged,
            share,
            *(f"{n:,}" for n in (size.users, size.impressions, size.clicks)),
        ]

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
    series = [
        Series(
            f"{arm.arm} against {experiment.control}",
            [
                (row, each.lift, each.interval)
                for row, each in enumerate(arm.groups.values())
                if each.interval
            ],
        )
        for arm in list(arms.values())[:_MOST_ARMS_DRAWN]
    ]
    if not any(each.points for each in series):
        return {}
    x_label = "Change in clicks per impression (%)"
    return {"lifts": row_chart("Cold against heavy", x_label, series, [*_GROUPS.values()], 0)}
