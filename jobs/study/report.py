"""A study's answer, and its tables: as text for the page and LaTeX, and as numbers for CSV."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from bigfair.core.console import points, warn
from bigfair.core.options import PathOrUri
from bigfair.evaluate.bootstrap import FEWEST_USERS, SMALLEST_CHANGE, outcome_of
from bigfair.evaluate.findings import READERS
from bigfair.evaluate.options import EvaluateOptions
from bigfair.evaluate.results import Difference
from bigfair.evaluate.runs import total_runs
from bigfair.jobs.study.charts import sections_of
from bigfair.jobs.study.plan import Cell, StudyFile
from bigfair.jobs.study.results import (
    COLD_LESS_HEAVY,
    SPLIT_NAMES,
    ArmChoice,
    OverSeeds,
    Split,
    Study,
    StudyArm,
    study_of,
)
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.report.charts import side_by_side
from bigfair.report.findings import Answer, Finding, Outcome, Result, counted
from bigfair.report.page import write_report
from bigfair.report.tables import Entry, Record, Table, in_points
from bigfair.store.location import Location

_INTERVALS = "with 95% intervals over seeds and readers"
_ENOUGH_SEEDS = 3  # With two, Student's t is 12.7.
_EFFECTS = {
    "better": "helps",
    "worse": "harms",
    "none": "has no detectable effect on",
    "unknown": "may or may not help",
}

# Tables 1 and 2 of "Are Big Recommendation Models Fair to Cold Users?", for MIND.
_TABLE_1 = {
    "Users": "1,000,000",
    "News": "161,013",
    "Impressions": "2,232,748",
    "Clicks": "3,383,656",
    "Tokens per title": "13.64",
    "Mean history length": "36.72",
    "Cold share": "11.08%",
}

# Overall, heavy and cold AUC when best for all users, the same when best for cold, and unfairness.
_TABLE_2 = {
    "naml": (67.89, 68.53, 62.75, 67.86, 68.49, 62.78, 0.03),
    "lstur": (68.45, 69.12, 63.10, 68.42, 69.08, 63.16, 0.06),
    "nrms": (68.94, 69.64, 63.29, 68.89, 69.58, 63.34, 0.05),
    "bert-base-uncased": (69.55, 70.21, 64.28, 69.38, 69.97, 64.63, 0.35),
    "roberta-base": (69.58, 70.23, 64.37, 69.42, 70.00, 64.74, 0.37),
    "unilm": (70.57, 71.23, 65.32, 70.37, 70.96, 65.64, 0.32),
}


def report_on(
    cells: Sequence[Cell],
    runs: Sequence[Path],
    dataset: PathOrUri,
    failed: dict[str, str],
    file: StudyFile,
    out: Path,
) -> Result[Study]:
    """Measure the finished cells' runs, and write the report."""
    options = EvaluateOptions(runs, dataset=dataset, max_heavy_loss=file.max_heavy_loss)
    study = study_of(cells, total_runs(options), failed, file)
    if file.published and study.popularity_alone:
        warn("the published figures are left out, since a run with popularity does not compare.")
    return write_study_report(study, file.published and not study.popularity_alone, out)


def write_study_report(study: Study, published: bool, out: Path) -> Result[Study]:
    sheets = {
        "table1": _table_1(study.dataset, published),
        "table2": _table_2(study, published),
        "selected": _selected(study),
        "bigfair": _differences(study, "bigfair_effect", "With BigFair minus without"),
        "differences": _differences(study, "against_first", f"Each arm minus {study.baseline}"),
        "decline": _decline(study),
        "choices": _choices(study),
    }
    tables = {name: table for name, (table, _) in sheets.items() if table.rows}
    # Arms with no seed in common have a row in a table, and no figure.
    records = {name: sheets[name][1] or table.records() for name, table in tables.items()}
    records["curves"] = _curves(study)
    answer, sections = _answer(study, tables), sections_of(study)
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
    rows = [[arm.label, *_cells(arm, "selected")] for arm in study.arms]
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
        text += (
            f". Against the next best, {lead.against}, it is {lead.validation.change} on validation"
        )
        text += "" if (lead.validation.interval or (0, 0))[0] > 0 else ", which may be luck"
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


_Sheet = tuple[Table, list[Record]]


def _table_1(stats: dict[str, Any], published: bool) -> _Sheet:
    counts = stats["all"]
    ours = [
        f"{n:,}" for n in (counts["users"], stats["news"], counts["impressions"], counts["clicks"])
    ]
    ours += [f"{stats['tokenizers'][0]['tokens_per_title']:.2f}", f"{counts['mean_history']:.2f}"]
    ours.append(f"{counts['cold_share']:.2%}")
    header = ["Statistic", "This dataset", *["MIND, as published"] * published]
    rows = [row[: len(header)] for row in zip(_TABLE_1, ours, _TABLE_1.values(), strict=True)]
    table = Table("Table 1: the data, with all splits together", header, rows)
    return table, [{**record, "split": "all"} for record in table.records()]


def _table_2(study: Study, published: bool) -> _Sheet:
    fields, rows = ("best_for_all", "best_for_cold", "unfairness"), []
    for arm in study.arms:
        cells = [*_cells(arm, "best_for_all"), *_cells(arm, "best_for_cold"), _cell(arm.unfairness)]
        cells += [_cells(arm, "best_for_all", "valid")[0], _cells(arm, "unfairness", "valid")[-1]]
        rows.append([*_names(arm), str(len(arm.seeds)), *cells])
        if published and (theirs := published_row(arm.settings)):
            rows.append(
                [f"{arm.variant}, as published", "0", "5", *(f"{x:.2f}" for x in theirs), "-", "-"]
            )
    test = [f"Best for {who}: {bucket}" for who in ("all", "cold") for bucket in READERS]
    header = _on("test", [*test, "Unfairness"]) + _on("validation", [test[0], "Unfairness"])
    title = (
        f"Table 2: AUC, {_INTERVALS}. As in the paper, each split picks its own best checkpoints, "
        "so choose nothing by this table"
    )
    return Table(title, ["Model", "P", "Seeds", *header], rows), _records(study, *fields)


def _selected(study: Study) -> _Sheet:
    rows = [
        [
            *_names(arm),
            *_cells(arm, "selected"),
            _cell(arm.held_out_unfairness),
            *_cells(arm, "selected", "valid"),
        ]
        for arm in study.arms
    ]
    if alone := study.popularity_alone:
        cells = (in_points(each.auc, each.auc_interval) for each in alone.values())
        rows.append(["Popularity alone", "-", *cells, *["-"] * 4])
    header = ["Model", "P", *_on("test"), *_on("test", ["Held-out unfairness"]), *_on("validation")]
    table = Table(f"AUC at the checkpoint chosen on validation, {_INTERVALS}", header, rows)
    return table, _records(study, "selected", "held_out_unfairness", "by_history", "what_if")


def _differences(study: Study, field: str, title: str) -> _Sheet:
    rows = [
        [
            *_names(arm),
            *(cell for split in ("test", "valid") for cell in _cells(arm, field, split, True)),
        ]
        for arm in study.arms
        if arm.figures(field)
    ]
    header = ["Model", "P", *_on("test"), *_on("validation")]
    return Table(f"{title}, {_INTERVALS}", header, rows), _records(study, field)


def _decline(study: Study) -> _Sheet:
    arms, names = [arm for arm in study.arms if arm.decline["overall"]], [*READERS, COLD_LESS_HEAVY]
    rows = [[*_names(arm), *(_cell(arm.decline[name], True) for name in names)] for arm in arms]
    title = f"The last checkpoint minus the one chosen on validation, {_INTERVALS}"
    header = ["Model", "P", *_on("test", [name.capitalize() for name in names])]
    return Table(title, header, rows), _records(study, "decline")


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
    header = [f"{name} on {split}" for name in columns for split in SPLIT_NAMES.values()]
    return Table(f"Chosen on validation, {_INTERVALS}", ["Among", "Chosen", *header], rows), records


def _figures_of(choice: ArmChoice, study: Study) -> dict[str, list[OverSeeds | None]]:
    """Each on validation and on test."""
    arm, lead = study.arm(choice.chosen), choice.lead
    return {
        "selected": [arm.figures("selected", split).get(choice.bucket) for split in SPLIT_NAMES],
        "lead": [lead.validation, lead.test] if lead else [None, None],
    }


def _names(arm: StudyArm) -> list[str]:
    return [arm.variant, f"{arm.drop_ratio:g}"]


def _on(split: str, columns: Sequence[str] = ("Overall", "Heavy", "Cold")) -> list[str]:
    return [f"{name} on {split}" for name in columns]


def _cells(arm: StudyArm, field: str, split: Split = "test", is_change: bool = False) -> list[str]:
    return [_cell(arm.figures(field, split).get(bucket), is_change) for bucket in READERS]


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
    ours, validation = (
        dict(each or dict.fromkeys(OverSeeds.model_fields)) for each in (test, valid)
    )
    return ours | {"split": "test", "validation": validation}


def published_row(settings: Mapping[str, Any]) -> tuple[float, ...] | None:
    """The paper's Table 2 is without BigFair."""
    if settings["drop_ratio"]:
        return None
    if settings["model"] != "plm-nr":
        return _TABLE_2.get(settings["model"])
    backbone = settings["backbone"].lower().rstrip("/").rpartition("/")[2]
    return _TABLE_2.get("unilm" if "unilm" in backbone else backbone)
