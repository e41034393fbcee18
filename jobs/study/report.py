"""A study's report: its answer, and the paper's tables and figures, on validation and on test."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from bigfair.core.console import points, warn
from bigfair.evaluate.bootstrap import FEWEST_USERS, SMALLEST_CHANGE, outcome_of
from bigfair.evaluate.findings import READERS
from bigfair.evaluate.results import Difference
from bigfair.jobs.study.plan import label_of, slug
from bigfair.jobs.study.results import COLD_LESS_HEAVY, ArmChoice, OverSeeds, Split, Study, StudyArm
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.report.charts import Series, line_chart, row_chart, side_by_side
from bigfair.report.findings import Answer, Finding, Outcome, Result, counted
from bigfair.report.page import write_report
from bigfair.report.tables import Entry, Record, Table, in_points
from bigfair.store.location import Location

_SPLITS: dict[Split, str] = {"valid": "validation", "test": "test"}
_INTERVALS = "with 95% intervals over seeds and readers"
_DECLINE = "The last checkpoint minus the one chosen on validation"
_ENOUGH_SEEDS = 3  # With two, Student's t is 12.7.
_PAPERS_DROP_RATIO = 0.5
_MOST_CURVES = 8  # in one chart
_SIDES = ("cold", "heavy")
_BY_CLICKS = {  # a field's charts, and their axis
    "by_history": ("history", "Past clicks"),
    "what_if": ("what-if", "Latest clicks kept"),
}
_EFFECTS = {
    "better": "helps",
    "worse": "harms",
    "none": "has no detectable effect on",
    "unknown": "may or may not help",
}

# Tables 1 and 2 of "Are Big Recommendation Models Fair to Cold Users?", for MIND.
_TABLE_1 = (  # with the name and the form of our own figure
    ("Users", "{users:,}", "1,000,000"),
    ("News", "{news:,}", "161,013"),
    ("Impressions", "{impressions:,}", "2,232,748"),
    ("Clicks", "{clicks:,}", "3,383,656"),
    ("Tokens per title", "{tokens_per_title:.2f}", "13.64"),
    ("Mean history length", "{mean_history:.2f}", "36.72"),
    ("Cold share", "{cold_share:.2%}", "11.08%"),
)

# Overall, heavy and cold AUC when best for all users, the same when best for cold, and unfairness.
_TABLE_2 = {
    "naml": (67.89, 68.53, 62.75, 67.86, 68.49, 62.78, 0.03),
    "lstur": (68.45, 69.12, 63.10, 68.42, 69.08, 63.16, 0.06),
    "nrms": (68.94, 69.64, 63.29, 68.89, 69.58, 63.34, 0.05),
    "bert-base-uncased": (69.55, 70.21, 64.28, 69.38, 69.97, 64.63, 0.35),
    "roberta-base": (69.58, 70.23, 64.37, 69.42, 70.00, 64.74, 0.37),
    "unilm": (70.57, 71.23, 65.32, 70.37, 70.96, 65.64, 0.32),
}


def write_study_report(study: Study, published: bool, out: Path) -> Result[Study]:
    if published and study.popularity_alone:
        warn("the published figures are left out, since a run with popularity does not compare.")
        published = False
    sheets = {
        "table1": _table_1(study.dataset, published),
        "table2": _table_2(study, published),
        "selected": _selected(study),
        "bigfair": _differences(study, "bigfair_effect", "With BigFair minus without"),
        "differences": _differences(study, "against_first", f"Each arm minus {study.baseline}"),
        "decline": _differences(study, "decline", _DECLINE),
        "choices": _choices(study),
    }
    tables = {name: table for name, (table, _) in sheets.items() if table.rows}
    # Arms with no seed in common have a row in a table, and no figure.
    records = {name: sheets[name][1] or table.records() for name, table in tables.items()}
    records["curves"] = _curves(study)
    answer = _answer(study, tables)
    sections = _sections(study)
    charts = {name: svg for own in sections.values() for name, svg in own.items()}
    files = {f"{name}.tex": table.latex() for name, table in tables.items()}
    files["figure1.svg"] = side_by_side(charts["figure1-cold"], charts["figure1-heavy"])
    folder, values = Location.of(out), {"sections": sections, "published": published}
    page = write_report(folder, "jobs/study", answer, study, records, charts, files, values)
    return Result(study, answer, page)


def _answer(study: Study, tables: dict[str, Table]) -> Answer:
    first, steps = study.runs[0].selected, []
    findings = [*_remedies(study, first.cold.users), *_papers_claim(study, first.cold.users)]
    findings.sort(key=lambda finding: get_args(Outcome).index(finding.outcome))
    headline = f"{findings[0].run} {findings[0].claim}" if findings else "A study of cold readers"
    for name, cause in study.failed.items():
        findings.append(Finding.fault("cell", f"{name} failed, and is left out: {cause}", name))
    if min(len(arm.seeds) for arm in study.arms) < _ENOUGH_SEEDS:
        steps = ["Add seeds to the study's file, and repeat the command. Finished runs are kept."]
    rows = [[arm.label, *_cells(arm, _columns("selected"))] for arm in study.arms]
    title = f"AUC on test at the checkpoint chosen on validation, {_INTERVALS}"
    return Answer(
        decision=None,
        headline=headline,
        reason=_choice(study, study.choices[0]) if study.choices else "No arm is chosen",
        findings=findings,
        next_steps=steps,
        tables={"main": Table(title, ["Arm", "All readers", "Heavy", "Cold"], rows)} | tables,
        data=f"{counted(len(study.runs), 'run')} on {study.data}. The test split has "
        f"{first.overall.impressions:,} impressions of {first.overall.users:,} readers, "
        f"{first.cold.users:,} of them cold.",
        caveats=study.caveats,
        notes=study.notes,
    )


def _choice(study: Study, choice: ArmChoice) -> str:
    selected = _figures_of(choice, study)["selected"]
    valid, test = (points(each.mean if each else None) for each in selected)
    text = (
        f"Chosen on validation: {choice.chosen}. Of {len(choice.arms):,} arms it has {choice.rule}. "
        f"That AUC is {valid} on validation, and {test} on test"
    )
    if (lead := choice.lead) and lead.validation:
        change = lead.validation.change
        text += f". Against the next best, {lead.against}, it is {change} on validation"
        text += "" if change.interval and change.interval[0] > 0 else ", which may be luck"
    return text


def _remedies(study: Study, users: int) -> Iterator[Finding]:
    """Whether each remedy helps each model's cold readers, between arms that validation chose.

    A finding for every arm would invite the reader to pick the one that test likes best.
    """
    for contrast in study.cold_effects:
        if not (effect := contrast.test):
            continue
        arm, other = study.arm(contrast.arm), study.arm(contrast.against)
        remedy = "BigFair" if arm.student == BIGFAIR_STUDENT else f"The student {arm.student}"
        outcome = outcome_of(effect.change, users, SMALLEST_CHANGE)
        claim = f"{_EFFECTS[outcome]} cold readers of {arm.model}"
        claim += ", against BigFair" if other.student else ""
        figures = f"with {arm.label} against {other.label}, their AUC on test is {effect.change}"
        figures += f", and heavy readers' is {contrast.heavy.change}" if contrast.heavy else ""
        figures += "" if effect.interval else ". One seed compares two models, never two methods"
        yield Finding.of("cold change", outcome, claim, figures, remedy)


def _papers_claim(study: Study, users: int) -> Iterator[Finding]:
    """The paper's claim, for each model at its lowest drop ratio: a decline, and held-out unfairness."""
    for arm, *_ in study.chosen_variants():
        # Each is zero by construction where it compares a checkpoint with itself.
        if (fall := arm.decline["cold"]) and any(fall.interval or [fall.mean]):
            outcome = outcome_of(fall.change, users, SMALLEST_CHANGE)
            claim = f"{_EFFECTS[outcome]} cold readers of {arm.label}"
            figures = f"at the last step their AUC on test is {fall.change}"
            if beyond := arm.decline[COLD_LESS_HEAVY]:
                figures += f". Beside heavy readers' change, theirs is {beyond.change}"
            yield Finding.of("decline", outcome, claim, figures, "Training past the chosen step")
        if (loss := arm.held_out_unfairness) and any(loss.interval or [loss.mean]):
            outcome = outcome_of(gain := loss.change.negated(), users, SMALLEST_CHANGE)
            claim = f"{_EFFECTS[outcome]} cold readers of {arm.label}"
            figures = f"against their own best on validation, their AUC on test is {gain}"
            yield Finding.of("unfairness", outcome, claim, figures, "The choice of checkpoint")


_Sheet = tuple[Table, list[Record]]  # as text for the page and LaTeX, and as numbers for CSV
_Columns = dict[str, tuple[str, Split, str]]  # by heading: an arm's field, a split and a bucket


def _table_1(stats: dict[str, Any], published: bool) -> _Sheet:
    figures = stats["tokenizers"][0] | stats["all"] | {"news": stats["news"]}
    header = ["Statistic", "This dataset", *["MIND, as published"] * published]
    rows = [
        [name, ours.format_map(figures), theirs][: len(header)] for name, ours, theirs in _TABLE_1
    ]
    table = Table("Table 1: the data, with all splits together", header, rows)
    return table, [{**record, "split": "all"} for record in table.records()]


def _table_2(study: Study, published: bool) -> _Sheet:
    columns = _columns("best_for_all", "test", "Best for all: {}")
    columns |= _columns("best_for_cold", "test", "Best for cold: {}")
    columns |= _columns("unfairness", "test", "Unfairness", ["cold"])
    columns |= _columns("best_for_all", "valid", "Best for all: {}", ["overall"])
    columns |= _columns("unfairness", "valid", "Unfairness", ["cold"])
    rows = []
    for arm in study.arms:
        rows.append([*_names(arm), str(len(arm.seeds)), *_cells(arm, columns)])
        if published and (theirs := [f"{auc:.2f}" for auc in published_row(arm.settings)]):
            rows.append([f"{arm.variant}, as published", "0", "5", *theirs, "-", "-"])
    title = (
        f"Table 2: AUC, {_INTERVALS}. As in the paper, each split picks its own best checkpoints, "
        "so choose nothing by this table"
    )
    table = Table(title, ["Model", "P", "Seeds", *columns], rows)
    return table, _records(study, "best_for_all", "best_for_cold", "unfairness")


def published_row(settings: Mapping[str, Any]) -> tuple[float, ...]:
    """Empty if the paper's Table 2, which is without BigFair, has none."""
    name = settings["model"]
    if name == "plm-nr":
        name = Path(settings["backbone"]).name.lower()
        name = "unilm" if "unilm" in name else name
    return () if settings["drop_ratio"] else _TABLE_2.get(name, ())


def _selected(study: Study) -> _Sheet:
    held_out = _columns("held_out_unfairness", "test", "Held-out unfairness", ["cold"])
    columns = _columns("selected") | held_out | _columns("selected", "valid")
    rows = [[*_names(arm), *_cells(arm, columns)] for arm in study.arms]
    if alone := study.popularity_alone:
        cells = (in_points(each.auc, each.auc_interval) for each in alone.values())
        rows.append(["Popularity alone", "-", *cells, *["-"] * 4])
    title = f"AUC at the checkpoint chosen on validation, {_INTERVALS}"
    table = Table(title, ["Model", "P", *columns], rows)
    return table, _records(study, "selected", "held_out_unfairness", "by_history", "what_if")


def _differences(study: Study, field: str, title: str) -> _Sheet:
    if field == "decline":
        columns = _columns(field, buckets=[*READERS, COLD_LESS_HEAVY])
        arms = [arm for arm in study.arms if arm.decline["overall"]]
    else:
        columns = _columns(field) | _columns(field, "valid")
        arms = [arm for arm in study.arms if arm.figures(field)]
    rows = [[*_names(arm), *_cells(arm, columns, is_change=True)] for arm in arms]
    return Table(f"{title}, {_INTERVALS}", ["Model", "P", *columns], rows), _records(study, field)


def _choices(study: Study) -> _Sheet:
    rows, records = [], list[Record]()
    for choice in study.choices:
        figures = _figures_of(choice, study)
        cells = [_cell(each, name == "lead") for name, both in figures.items() for each in both]
        rows.append([choice.among, choice.chosen, *cells])
        named = choice.model_dump(include={"among", "chosen", "rule"})
        records += (
            named | {"figure": name, "bucket": choice.bucket} | _numbers(test, valid)
            for name, (valid, test) in figures.items()
        )
    columns = [f"{study.choices[0].bucket.title()} AUC", "Lead over the next"] if rows else []
    header = [f"{name} on {split}" for name in columns for split in _SPLITS.values()]
    return Table(f"Chosen on validation, {_INTERVALS}", ["Among", "Chosen", *header], rows), records


def _figures_of(choice: ArmChoice, study: Study) -> dict[str, list[OverSeeds | None]]:
    """Each on validation and on test."""
    arm, lead = study.arm(choice.chosen), choice.lead
    return {
        "selected": [arm.figures("selected", split).get(choice.bucket) for split in _SPLITS],
        "lead": [lead.validation, lead.test] if lead else [None, None],
    }


def _names(arm: StudyArm) -> list[str]:
    return [arm.variant, f"{arm.drop_ratio:g}"]


def _columns(
    field: str, split: Split = "test", heading: str = "{}", buckets: Iterable[str] = READERS
) -> _Columns:
    return {
        f"{heading.format(bucket).capitalize()} on {_SPLITS[split]}": (field, split, bucket)
        for bucket in buckets
    }


def _cells(arm: StudyArm, columns: _Columns, is_change: bool = False) -> list[Entry]:
    figures = (arm.figures(field, split).get(bucket) for field, split, bucket in columns.values())
    return [_cell(figure, is_change) for figure in figures]


def _cell(figure: OverSeeds | None, is_change: bool = False) -> Entry:
    change = figure.change if figure else Difference()
    outcome = outcome_of(change, FEWEST_USERS, SMALLEST_CHANGE) if is_change else None
    return in_points(change.difference, change.interval, outcome)


def _records(study: Study, *fields: str) -> list[Record]:
    """Figures as unrounded fractions: one in each row, on test and on validation."""
    return [
        {"model": arm.variant, "drop_ratio": arm.drop_ratio, "figure": field, "bucket": bucket}
        | _numbers(figure, arm.figures(field, "valid").get(bucket))
        | {"chosen_on_validation": arm.label == study.chosen}
        for arm in study.arms
        for field in fields
        for bucket, figure in arm.figures(field).items()
        if figure
    ]


def _curves(study: Study) -> list[Record]:
    """The figures of Figure 1."""
    return [
        {"model": arm.variant, "drop_ratio": arm.drop_ratio, "step": step, "bucket": bucket}
        | _numbers(figure, arm.figures("curve", "valid").get(step, {}).get(bucket))
        for arm in study.arms
        for step, figures in arm.curve.items()
        for bucket, figure in figures.items()
    ]


def _numbers(test: OverSeeds | None, valid: OverSeeds | None) -> dict[str, Any]:
    empty = dict.fromkeys(OverSeeds.model_fields)
    return dict(test or empty) | {"split": "test", "validation": dict(valid or empty)}


_Charts = Iterator[tuple[str, str]]  # each file's name, and its SVG
_Arms = Sequence[StudyArm]


def _sections(study: Study) -> dict[str, dict[str, str]]:
    """Charts by their heading and name. Beside one on test is the same on validation."""
    is_validated = any(arm.validation for arm in study.arms)
    on_validation = _charts(study, "valid") if is_validated else {}
    sections: dict[str, dict[str, str]] = {}
    for heading, charts in _charts(study, "test").items():
        valid = dict(on_validation.get(heading, ()))
        for name, svg in charts:
            beside = {f"valid-{name}": valid[name]} if name in valid else {}
            sections.setdefault(heading, {}).update(beside | {name: svg})
    return sections


def _charts(study: Study, split: Split) -> dict[str, _Charts]:
    """Of a setting's values, only its own chart has the unchosen."""
    variants = study.chosen_variants()
    # The lowest drop ratio, and of the others the one nearest to the paper's.
    pairs = [
        [first, *sorted(others, key=lambda arm: abs(arm.drop_ratio - _PAPERS_DROP_RATIO))[:1]]
        for first, *others in variants
    ]
    plain, every = [pair[0] for pair in pairs], [arm for arms in variants for arm in arms]
    few = every if len(every) <= _MOST_CURVES else plain
    return {
        "Over training (the paper's Figure 1)": _over_training([few], split, is_figure_1=True),
        "Each setting's values": _values(variants if split == "test" else [], study),
        "AUC against parameters": _ladder(plain, split),
        "With and without BigFair (Figures 4 and 5)": _with_and_without(pairs, split),
        "Each model over training (Figures 2 and 6)": _over_training(pairs, split),
        "By history length (Figure 7)": _by_clicks(pairs, split, "by_history"),
        "Heavy readers with only their latest clicks": _by_clicks(pairs, split, "what_if"),
        "The drop ratio P (Figure 8)": _sweeps([own for own in variants if len(own) > 2], split),
    }


def _series(label: str, figures: Iterable[OverSeeds | None], xs: Iterable[float] = ()) -> Series:
    """By default the figures lie at 0, 1, 2…"""
    placed = zip(xs or itertools.count(), figures, strict=False)
    return Series(label, [(x, each.mean, each.interval) for x, each in placed if each])


def _across(
    arms: _Arms, split: Split, bucket: str, field: str = "selected"
) -> list[OverSeeds | None]:
    return [arm.figures(field, split).get(bucket) for arm in arms]


def _title(split: Split, text: str) -> str:
    """The split comes first, since a long title loses its middle."""
    return f"{_SPLITS[split].title()}: {text}"


def _over_training(groups: Sequence[_Arms], split: Split, is_figure_1: bool = False) -> _Charts:
    def curve(arm: StudyArm, on: Split, bucket: str) -> Series:
        steps = arm.figures("curve", on)
        return _series(arm.label, [each[bucket] for each in steps.values()], steps)

    def marks(arm: StudyArm) -> dict[str, float | None]:
        """Each seed is judged at its own best step, so these are only where the mean is highest."""
        points = {bucket: curve(arm, "valid", bucket).points for bucket in ("overall", "cold")}
        peaks = {bucket: max(own, key=lambda p: p[1] or 0) for bucket, own in points.items() if own}
        return {f"highest mean on validation, {READERS[b]}": peak[0] for b, peak in peaks.items()}

    for arms, bucket in itertools.product(groups, _SIDES):
        series = [replace(curve(arm, split, bucket), marks=marks(arm)) for arm in arms]
        name = "figure1" if is_figure_1 else f"curve-{slug(arms[0].family)}"
        title = READERS[bucket] if is_figure_1 else f"{arms[0].variant}, {READERS[bucket]}"
        yield f"{name}-{bucket}", line_chart(_title(split, title), "Training step", series)


def _ladder(arms: _Arms, split: Split) -> _Charts:
    """The first arm of each backbone, or of each model that has none, from small to big."""
    firsts = {arm.settings.get("backbone", arm.settings["model"]): arm for arm in reversed(arms)}
    rungs = sorted((a for a in firsts.values() if a.parameters), key=lambda a: a.parameters or 0)
    if len(rungs) > 1:
        sizes = [(arm.parameters or 0) / 1e6 for arm in rungs]
        series = [_series(READERS[side], _across(rungs, split, side), sizes) for side in _SIDES]
        title = _title(split, "by the model's size")
        yield "parameters", line_chart(title, "Parameters (millions)", series, log_x=True)


def _with_and_without(pairs: Sequence[_Arms], split: Split) -> _Charts:
    if not (pairs := [pair for pair in pairs if pair[-1].bigfair_effect]):
        return
    (plain, fair), names = zip(*pairs, strict=True), [pair[0].variant for pair in pairs]
    for bucket in _SIDES:
        sides = {"without BigFair": plain, "with BigFair": fair}
        series = [_series(label, _across(arms, split, bucket)) for label, arms in sides.items()]
        title = _title(split, READERS[bucket])
        yield f"bigfair-{bucket}", row_chart(title, "AUC (points)", series, names)
    series = [_series(READERS[b], _across(fair, split, b, "bigfair_effect")) for b in _SIDES]
    title = _title(split, "with minus without")
    yield "bigfair-effect", row_chart(title, "AUC (points)", series, names, 0)


def _by_clicks(pairs: Sequence[_Arms], split: Split, field: str) -> _Charts:
    name, x_label = _BY_CLICKS[field]
    for pair in pairs:
        series = [_series(arm.label, arm.figures(field, split).values()) for arm in pair]
        if any(each.points for each in series):
            title = _title(split, pair[0].variant)
            ticks = list(pair[0].figures(field))
            yield f"{name}-{slug(pair[0].family)}", line_chart(title, x_label, series, ticks)


def _sweeps(variants: Sequence[_Arms], split: Split) -> _Charts:
    for arms in variants:
        series = [_series(READERS[side], _across(arms, split, side)) for side in _SIDES]
        title, ratios = _title(split, arms[0].variant), [f"{arm.drop_ratio:g}" for arm in arms]
        yield f"sweep-{slug(arms[0].family)}", line_chart(title, "P", series, ratios)


def _values(variants: Sequence[_Arms], study: Study) -> _Charts:
    """Each listed setting in turn, with the others as they were chosen. A chart has both splits."""
    bucket = study.choices[0].bucket if study.choices else "overall"
    winners = [choice.chosen for choice in study.choices]
    x_label = f"{bucket.title()} AUC (points)"
    for variant in variants:
        chosen = min(variant, key=lambda arm: [*winners, arm.label].index(arm.label))
        peers = [
            a for a in study.arms if (a.family, a.drop_ratio) == (chosen.family, chosen.drop_ratio)
        ]
        for name, value in chosen.values.items():
            arms = [
                a for a in peers if name in a.values and a.values | {name: value} == chosen.values
            ]
            if len(arms) > 1:
                series = [_series(_SPLITS[on], _across(arms, on, bucket)) for on in _SPLITS]
                title = f"{name}: {label_of(chosen.family, chosen.drop_ratio)}"
                chart = row_chart(title, x_label, series, [arm.values[name] for arm in arms])
                yield f"values-{slug(chosen.family)}-{slug(name)}", chart
