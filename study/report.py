"""A study's report: the page, with its figures and tables beside it."""

from pathlib import Path

from jinja2 import ChoiceLoader, PackageLoader

from bigfair import __version__
from bigfair.core.tables import Table
from bigfair.evaluate.report.folder import publish_page
from bigfair.evaluate.report.page import TEMPLATES
from bigfair.evaluate.report.sheets import as_csv
from bigfair.store.location import Location
from bigfair.study.figures import sections_of
from bigfair.study.results import Findings
from bigfair.study.sentences import choices_of, verdicts_of
from bigfair.study.tables import as_latex, numbers_of


def write_study_report(
    findings: Findings, tables: dict[str, Table], published: bool, out: Path
) -> Location:
    sections = sections_of(findings)
    files = {"metrics.json": findings.model_dump_json(indent=1)}
    for name, table in tables.items():
        files[f"{name}.csv"] = as_csv(numbers_of(name, table, findings))
        files[f"{name}.tex"] = as_latex(table)
    drawn = {f"{name}.svg": svg for section in sections for name, svg in section.figures.items()}
    assert TEMPLATES.loader
    loaders = ChoiceLoader([PackageLoader("bigfair.study", "."), TEMPLATES.loader])
    page = TEMPLATES.overlay(loader=loaders).get_template("study.html.jinja")
    text = page.render(
        findings=findings,
        choices=list(choices_of(findings)),
        verdicts=list(verdicts_of(findings)),
        tables=tables,
        sections=sections,
        published=published,
        files=[*files, "and each figure as SVG"],
        version=__version__,
    )
    return publish_page(Location.of(out), text, files | drawn)
