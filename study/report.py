"""A study's report: the page, with its figures and tables beside it."""

from collections.abc import Iterator
from pathlib import Path

from jinja2 import ChoiceLoader, PackageLoader

from bigfair import __version__
from bigfair.core.tables import Table
from bigfair.evaluate.decision.verdicts import amount
from bigfair.evaluate.report.folder import publish_page
from bigfair.evaluate.report.page import TEMPLATES
from bigfair.evaluate.report.sheets import as_csv
from bigfair.evaluate.results import Difference, Verdict
from bigfair.evaluate.statistics.outcomes import SMALLEST_CHANGE, outcome_of
from bigfair.store.location import Location
from bigfair.study.figures import sections_of
from bigfair.study.results import Findings
from bigfair.study.tables import as_latex, numbers_of


def verdicts_of(findings: Findings) -> Iterator[Verdict]:
    """Whether BigFair helps each model's cold users."""
    users = findings.runs[0].selected.cold.users
    for arm in findings.arms:
        if not (effect := (arm.bigfair_effect or {}).get("cold")):
            continue
        change = Difference(difference=effect.mean, interval=effect.interval)
        outcome = outcome_of(change, users, SMALLEST_CHANGE)
        is_rival = arm.settings.get("drop_to_cold") or arm.settings.get("student_loss") == "click"
        remedy = "dropping clicks" if is_rival else "BigFair"
        said = {
            "better": f"{remedy} helps cold users",
            "worse": f"{remedy} harms cold users",
            "none": f"{remedy} has no detectable effect on cold users",
            "unknown": f"{effect.seeds} seeds and {users:,} cold users are too few to tell",
        }[outcome]
        sentence = f"{said}: their AUC moves by {amount(change)}."
        if effect.interval is None:
            sentence = "one seed compares two trained models, never two methods."
        yield Verdict(
            run=arm.label, topic="cold change", outcome=outcome, sentence=f"{arm.label}: {sentence}"
        )


def write_study_report(
    findings: Findings, tables: dict[str, Table], published: bool, out: Path
) -> Location:
    sections = sections_of(findings.arms)
    files = {"metrics.json": findings.model_dump_json(indent=1)}
    for name, table in tables.items():
        as_shown = [dict(zip(table.header, row, strict=True)) for row in table.rows]
        files[f"{name}.csv"] = as_csv(numbers_of(name, findings.arms) or as_shown)
        files[f"{name}.tex"] = as_latex(table)
    drawn = {f"{name}.svg": svg for section in sections for name, svg in section.figures.items()}
    assert TEMPLATES.loader
    loaders = ChoiceLoader([PackageLoader("bigfair.study", "."), TEMPLATES.loader])
    page = TEMPLATES.overlay(loader=loaders).get_template("study.html.jinja")
    text = page.render(
        findings=findings,
        verdicts=list(verdicts_of(findings)),
        tables=tables,
        sections=sections,
        published=published,
        files=[*files, "and each figure as SVG"],
        version=__version__,
    )
    return publish_page(Location.of(out), text, files | drawn)
