"""Writing a report. The page comes last, so a folder that has one is whole."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from bigfair import __version__
from bigfair.evaluate import tables
from bigfair.evaluate.report.figures import figures_of
from bigfair.evaluate.report.sheets import sheets_of
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.totals import DRAWS, GROUPS
from bigfair.evaluate.verdicts import ONE_SEED
from bigfair.store.location import Location

PAGE = "report.html"
_NOT_IN_EVERY_REPORT = (
    "comparisons.csv",
    "differences.svg",
    "what-if.csv",
    "what-if.svg",
    "popularity.csv",
)

TEMPLATES = Environment(
    loader=PackageLoader("bigfair.evaluate.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(evaluation: Evaluation, folder: Location) -> Location:
    figures = figures_of(evaluation)
    files = {"metrics.json": evaluation.model_dump_json(indent=1)}
    files |= {f"{name}.csv": text for name, text in sheets_of(evaluation).items()}
    files |= {f"{name}.svg": text for name, text in figures.items()}
    page = TEMPLATES.get_template("evaluation.html.jinja").render(
        evaluation=evaluation,
        figures=figures,
        tables=tables,
        files=files,
        one_seed=ONE_SEED,
        groups=GROUPS,
        draws=DRAWS,
        version=__version__,
    )
    for name in _NOT_IN_EVERY_REPORT:
        (folder / name).remove()
    return publish_page(folder, page, files)


def publish_page(folder: Location, page: str, files: Mapping[str, str]) -> Location:
    (folder / PAGE).remove()
    for name, text in {**files, PAGE: page}.items():
        (folder / name).write(text.encode(errors="replace"))
    return folder / PAGE
