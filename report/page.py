"""A report's files, in a folder that may hold a user's too."""

import re
from collections.abc import Mapping, Sequence

from bigfair.inputs.files import list_files
from bigfair.store.location import Location, Place
from bigfair.store.ownership import SharedFolder

PAGE = "report.html"

_SHEETS = (
    "unfairness",
    "checkpoints",
    "history",
    "what-if",
    "popularity",
    "comparisons",
    "segments",
    "variety",
    "findings",
)
_FIGURES = ("cold", "heavy", "runs", "history", "differences", "what-if")
_FOOTER = re.compile(r'<p class="aside">Made by bigfair \S+ Beside this page: (.*?)\.</p>')
_LINK_TAG = re.compile(r"</?a\b[^>]*>")  # Earlier releases gave the names without links.


def folder_for_report(out: Place, tables: Sequence[str | None]) -> Location:
    """Refuses, before any work, a folder where an evaluation's files would not be safe to write."""
    names = [PAGE, "metrics.json"]
    names += [f"{name}.csv" for name in _SHEETS] + [f"{name}.svg" for name in _FIGURES]
    folder = Location.of(out)
    inputs = [file.location for table in tables if table for file in list_files(table)]
    report_folder(folder).refuse_taken(names, inputs)
    return folder


def publish_page(folder: Location, page: str, files: Mapping[str, str]) -> Location:
    """The page comes last, so a folder that has one is whole."""
    texts = {**files, PAGE: page}
    report_folder(folder).replace(
        {name: text.encode(errors="replace") for name, text in texts.items()}
    )
    return folder / PAGE


def is_report(folder: Location) -> bool:
    """Also one whose page has been edited since."""
    return bool(_named_by_the_page(folder))


def report_folder(folder: Location) -> SharedFolder:
    return SharedFolder(folder, "report", unlisted=_named_by_the_page)


def _named_by_the_page(folder: Location) -> list[str]:
    page = (folder / PAGE).read().decode(errors="replace") if (folder / PAGE).is_file() else ""
    if not (footer := _FOOTER.search(page)):
        return []
    # A study's page does not name its figures, but like any page it holds them.
    figures = [name for name in folder.names() if name.endswith(".svg")]
    shown = [name for name in figures if _is_in(page, folder / name)]
    return [PAGE, *_LINK_TAG.sub("", footer[1]).split(", "), *shown]


def _is_in(page: str, figure: Location) -> bool:
    return figure.has_content() and figure.read().decode(errors="replace") in page
