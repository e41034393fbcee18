"""A study's report: its page and files, which arm validation chose, and whether BigFair helps."""

from collections.abc import Iterator
from pathlib import Path

from bigfair.core.console import points
from bigfair.evaluate.decision.verdicts import amount
from bigfair.evaluate.report.page import render_page
from bigfair.evaluate.report.sheets import as_csv
from bigfair.evaluate.results import Difference, Verdict
from bigfair.evaluate.statistics.outcomes import SMALLEST_CHANGE, outcome_of
from bigfair.jobs.study.figures import sections_of
from bigfair.jobs.study.results import Contrast, Findings
from bigfair.jobs.study.seeds import OverSeeds
from bigfair.jobs.study.tables import as_latex, numbers_of
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.report.page import publish_page
from bigfair.report.tables import Table
from bigfair.store.location import Location


def write_study_report(
    findings: Findings, tables: dict[str, Table], published: bool, out: Path
) -> Location:
    sections = sections_of(findings)
    files = {"metrics.json": findings.model_dump_json(indent=1)}
    for name, table in tables.items():
        files[f"{name}.csv"] = as_csv(numbers_of(name, table, findings))
        files[f"{name}.tex"] = as_latex(table)
    drawn = {f"{name}.svg": svg for section in sections for name, svg in section.figures.items()}
    text = render_page(
        "bigfair.jobs.study",
        "study.html.jinja",
        findings=findings,
        choices=list(choices_of(findings)),
        verdicts=list(verdicts_of(findings)),
        tables=tables,
        sections=sections,
        published=published,
        files=[*files, "and each figure as SVG"],
    )
    return publish_page(Location.of(out), text, files | drawn)


def choices_of(findings: Findings) -> Iterator[str]:
    """The choice among all arms. A table has the narrower ones."""
    for choice in findings.choices[:1]:
        arm = findings.arm(choice.chosen)
        valid, test = (each.selected[choice.bucket] for each in (arm.validation, arm) if each)
        yield (
            f"Chosen on validation: {choice.chosen}. Of {len(choice.arms):,} arms it has "
            f"{choice.rule}. That AUC is {_mean(valid)} on validation, and {_mean(test)} on test."
        )
        if choice.lead and choice.lead.validation:
            yield _lead(choice.lead, choice.lead.validation)


def _lead(lead: Contrast, valid: OverSeeds) -> str:
    doubt = ""
    if valid.interval is None:
        doubt = " With one seed, that may be luck."
    elif valid.interval[0] <= 0:
        doubt = " That may be luck."
    return (
        f"On validation it leads the next best, {lead.against}, by {_amount(valid)}.{doubt} "
        f"On test, which was not used to choose, the difference is {_amount(lead.test)}."
    )


def verdicts_of(findings: Findings) -> Iterator[Verdict]:
    """Whether each remedy helps each model's cold users, between arms that validation chose.

    A verdict for every arm would invite the reader to pick the one that test likes best.
    """
    users = findings.runs[0].selected.cold.users
    for contrast in findings.cold_effects:
        if not (effect := contrast.test):
            continue
        arm = findings.arm(contrast.arm)
        outcome = outcome_of(_difference(effect), users, SMALLEST_CHANGE)
        is_rival = arm.settings.get("drop_to_cold") or arm.settings.get("student_loss") == "click"
        remedy = "dropping clicks" if is_rival else "BigFair"
        if arm.student != BIGFAIR_STUDENT:
            remedy = f"the student {arm.student}"
        claim = {
            "better": f"{remedy} helps cold users",
            "worse": f"{remedy} harms cold users",
            "none": f"{remedy} has no detectable effect on cold users",
            "unknown": f"{effect.seeds} seeds and {users:,} cold users are too few to tell",
        }[outcome]
        sentence = f"on test, {claim}: their AUC moves by {_amount(effect)}."
        if contrast.validation:
            sentence += f" On validation it moves by {_amount(contrast.validation)}."
        if effect.interval is None:
            sentence = "one seed compares two trained models, never two methods."
        plain = findings.arm(contrast.against)
        names = arm.label if plain.variant == arm.variant else f"{arm.label} against {plain.label}"
        yield Verdict(
            run=arm.label, topic="cold change", outcome=outcome, sentence=f"{names}: {sentence}"
        )


def _difference(figure: OverSeeds) -> Difference:
    return Difference(difference=figure.mean, interval=figure.interval)


def _mean(figure: OverSeeds | None) -> str:
    return points(figure.mean if figure else None)


def _amount(figure: OverSeeds | None) -> str:
    return amount(_difference(figure)) if figure and figure.interval else f"{_mean(figure)} points"
