"""An evaluation as a page, with its figures and tables beside it."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from bigfair import __version__
from bigfair.evaluate.counting.kernel import GROUPS
from bigfair.evaluate.decision.answer import (
    is_about_simulation,
    sentence_of,
    tally,
    what_cannot_be_told,
)
from bigfair.evaluate.decision.verdicts import ONE_SEED
from bigfair.evaluate.report import page_tables, tables
from bigfair.evaluate.report.figures import figures_of
from bigfair.evaluate.report.folder import publish_page
from bigfair.evaluate.report.glance import facts_of, title_of
from bigfair.evaluate.report.markup import with_flags, with_section_links
from bigfair.evaluate.report.sheets import sheets_of
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.statistics.totals import DRAWS
from bigfair.store.location import Location

TEMPLATES = Environment(
    loader=PackageLoader("bigfair.evaluate.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"with_flags": with_flags, "with_section_links": with_section_links}
TEMPLATES.tests["about_simulation"] = is_about_simulation


def write_report(evaluation: Evaluation, folder: Location) -> Location:
    figures = figures_of(evaluation)
    files = {"metrics.json": evaluation.model_dump_json(indent=1)}
    files |= {f"{name}.csv": text for name, text in sheets_of(evaluation).items()}
    files |= {f"{name}.svg": text for name, text in figures.items()}
    page = TEMPLATES.get_template("evaluation.html.jinja").render(
        evaluation=evaluation,
        figures=figures,
        title=title_of(evaluation),
        facts=facts_of(evaluation),
        tables=tables,
        page_tables=page_tables,
        tally=tally,
        sentence_of=sentence_of,
        files=files,
        cannot_be_told=what_cannot_be_told(evaluation),
        one_seed=ONE_SEED,
        groups=GROUPS,
        draws=DRAWS,
        version=__version__,
    )
    return publish_page(folder, page, files)
