"""A report: one self-contained page, with its charts and tables beside it, among a user's files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from pydantic import BaseModel

from bigfair.core import __version__
from bigfair.report.findings import Answer
from bigfair.report.tables import Record, as_csv
from bigfair.store.location import Location, Place
from bigfair.store.ownership import SharedFolder

PAGE = "report.html"

_IN_EVERY_REPORT = (PAGE, "metrics.json", "findings.csv", "tables.tex")
_HEADING = re.compile(r"<h2>(.*?)</h2>", re.DOTALL)
_FLAG = re.compile(r"(?<![\w-])--[a-z-]{2,22}\b(?: -?\d[\d.]{0,7}\b(?![/-])| [A-Z]{3,9}\b)?")
_FOOTER = re.compile(r'<p class="aside">Made by bigfair \S+ Beside this page: (.*?)\.</p>')
_LINK_TAG = re.compile(r"</?a\b[^>]*>")  # Earlier releases gave the names without links.


def folder_for_report(out: Place, names: Iterable[str], inputs: Sequence[Location]) -> Location:
    """Refuses, before any work, a folder where a report with these files is not safe to write."""
    folder = Location.of(out)
    report_folder(folder).refuse_taken([*_IN_EVERY_REPORT, *names], inputs)
    return folder


def write_report(
    folder: Location,
    package: str,
    answer: Answer,
    figures: BaseModel,
    sheets: Mapping[str, Sequence[Record]],
    charts: Mapping[str, str],
    more_files: Mapping[str, str] = {},
    values: Mapping[str, object] = {},
) -> str:
    """That package's report.html.jinja extends page.html.jinja, and gets the `values` too."""
    sheets = {"findings": [finding.record() for finding in answer.findings], **sheets}
    files = {"metrics.json": figures.model_dump_json(indent=1)}
    files |= {f"{name}.csv": as_csv(records) for name, records in sheets.items() if records}
    files["tables.tex"] = "\n".join(table.latex() for table in answer.tables.values() if table.rows)
    files |= {**more_files, **{f"{name}.svg": svg for name, svg in charts.items()}}

    environment = Environment(
        loader=ChoiceLoader([PackageLoader("bigfair.report", "."), PackageLoader("bigfair", ".")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"with_flags": _with_flags, "with_section_links": _with_section_links}
    environment.globals |= {"version": __version__, "made": datetime.now(UTC), "files": files}
    template = environment.get_template(f"{package}/report.html.jinja")
    page = template.render(values, answer=answer, figures=figures, charts=charts)
    # The page comes last, so a folder that has one is whole.
    texts = files | {PAGE: page}
    report_folder(folder).replace({n: text.encode(errors="replace") for n, text in texts.items()})
    return str(folder / PAGE)


def _with_section_links(content: str) -> Markup:
    """Gives each <h2> an id, and puts links to them all before the first."""

    def id_of(title: str) -> str:
        return "-".join(re.findall(r"[a-z0-9]+", title.lower()))

    links = "".join(f'<a href="#{id_of(each)}">{each}</a>\n' for each in _HEADING.findall(content))
    sections = _HEADING.sub(lambda h2: f'<h2 id="{id_of(h2[1])}">{h2[1]}</h2>', str(content))
    return Markup(f'<nav aria-label="Sections">\n{links}</nav>\n{sections}')


def _with_flags(sentence: str) -> Markup:
    """Sets each command-line flag and its value apart, so that one click selects them."""
    return Markup(_FLAG.sub(r"<code>\g<0></code>", str(escape(sentence))))


def is_report(folder: Location) -> bool:
    """Also one whose page has been edited since."""
    return bool(_named_by_the_page(folder))


def report_folder(folder: Location) -> SharedFolder:
    return SharedFolder(folder, "report", unlisted=_named_by_the_page)


def _named_by_the_page(folder: Location) -> list[str]:
    page = (folder / PAGE).read().decode(errors="replace") if (folder / PAGE).is_file() else ""
    if not (footer := _FOOTER.search(page)):
        return []
    # An earlier study's page does not name its charts, but like any page it holds them.
    figures = [name for name in folder.names() if name.endswith(".svg")]
    shown = [name for name in figures if _is_in(page, folder / name)]
    return [PAGE, *_LINK_TAG.sub("", footer[1]).split(", "), *shown]


def _is_in(page: str, figure: Location) -> bool:
    return figure.has_content() and figure.read().decode(errors="replace") in page
