"""An evaluation as a page, with its figures and tables beside it."""

import re

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from bigfair.core import __version__
from bigfair.evaluate.counting.kernel import GROUPS
from bigfair.evaluate.decision.answer import (
    is_about_simulation,
    sentence_of,
    summary_of_checks,
    what_cannot_be_told,
)
from bigfair.evaluate.decision.verdicts import ONE_SEED
from bigfair.evaluate.report import page_tables, tables
from bigfair.evaluate.report.figures import figures_of
from bigfair.evaluate.report.glance import facts_of, title_of
from bigfair.evaluate.report.sheets import sheets_of
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.statistics.totals import DRAWS
from bigfair.report.page import publish_page
from bigfair.store.location import Location

_HEADING = re.compile(r'<h2(?: id="(?P<id>[\w-]+)")?>(?P<title>.*?)</h2>', re.DOTALL)
_FLAG = re.compile(r"(?<![\w-])--[a-z-]{2,22}\b(?: -?\d[\d.]{0,7}\b(?![/-])| [A-Z]{3,9}\b)?")


_SHARED_TEMPLATES = PackageLoader("bigfair.evaluate.report", ".")
TEMPLATES = Environment(
    loader=_SHARED_TEMPLATES,
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def with_section_links(content: str) -> Markup:
    """Gives each <h2> an id, and puts links to them all before the first."""
    titles: dict[str, str] = {}

    def with_id(heading: re.Match[str]) -> str:
        words = re.findall(r"[a-z0-9]+", Markup(heading["title"]).striptags().lower())
        name = heading["id"] or "-".join(words) or "section"
        name += f"-{len(titles)}" if name in titles else ""
        titles[name] = heading["title"]
        return f'<h2 id="{name}">{heading["title"]}</h2>'

    before, first, after = _HEADING.sub(with_id, str(content)).partition("<h2 ")
    links = "".join(f'<a href="#{name}">{title}</a>\n' for name, title in titles.items())
    contents = f'<nav aria-label="Sections">\n{links}</nav>\n' if titles else ""
    return Markup(before + contents + first + after)


def with_flags(sentence: str) -> Markup:
    """Sets each command-line flag and its value apart, so that one click selects them."""
    return Markup(_FLAG.sub(r"<code>\g<0></code>", str(escape(sentence))))


TEMPLATES.filters |= {"with_flags": with_flags, "with_section_links": with_section_links}
TEMPLATES.tests["about_simulation"] = is_about_simulation


def render_page(package: str, template: str, **values: object) -> str:
    """The template lies in that package, and may extend those of this one."""
    loader = ChoiceLoader([PackageLoader(package, "."), _SHARED_TEMPLATES])
    page = TEMPLATES.overlay(loader=loader).get_template(template)
    return page.render(version=__version__, **values)


def write_report(evaluation: Evaluation, folder: Location) -> Location:
    figures = figures_of(evaluation)
    files = {"metrics.json": evaluation.model_dump_json(indent=1)}
    files |= {f"{name}.csv": text for name, text in sheets_of(evaluation).items()}
    files |= {f"{name}.svg": text for name, text in figures.items()}
    page = render_page(
        "bigfair.evaluate.report",
        "evaluation.html.jinja",
        evaluation=evaluation,
        figures=figures,
        title=title_of(evaluation),
        facts=facts_of(evaluation),
        tables=tables,
        page_tables=page_tables,
        summary_of_checks=summary_of_checks,
        sentence_of=sentence_of,
        files=files,
        cannot_be_told=what_cannot_be_told(evaluation),
        one_seed=ONE_SEED,
        groups=GROUPS,
        draws=DRAWS,
    )
    return publish_page(folder, page, files)
