"""The commands that run many others. This module must import quickly."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from bigfair.core.console import print_table, say
from bigfair.core.keywords import PathOrUri, Plugins
from bigfair.core.options import Argument, Option, Options, command
from bigfair.report.tables import Table, notebook_html


@dataclass(frozen=True)
class StudyOptions(Options):
    file: Annotated[PathOrUri, Argument("A dataset and a grid.", "STUDY.toml")]
    out: Annotated[
        PathOrUri, Option("For the runs and the report. An unfinished study resumes.", "DIR")
    ]
    _: KW_ONLY
    dataset: Annotated[PathOrUri | None, Option("Use this one, not the file's.", "DATASET")] = None
    launcher: Annotated[
        str | None, Option("Starts each cell, as in 'deepspeed --num_gpus 4'.", "COMMAND")
    ] = None
    jobs: Annotated[
        int | None,
        Option(
            "Cells that run at a time. By default one for each GPU, and one with a launcher.",
            ge=1,
            le=10_000,
        ),
    ] = None
    plugin: Plugins = None
    dry_run: Annotated[bool, Option("List the work and its cost, and do none.")] = False


@dataclass(frozen=True)
class StudyResult:
    tables: list[Table]
    sentences: list[str]
    report: str | None = None
    chosen: str | None = None  # the arm that is best on validation

    def _repr_html_(self) -> str:
        return notebook_html(self.sentences, self.tables)


def _print_study(result: StudyResult, _: object) -> None:
    for table in result.tables:
        print_table(table.title, table.header, table.rows)
    for sentence in result.sentences:
        say(sentence)
    if result.report:
        say(f"The report is {result.report}")


@command(StudyOptions, _print_study)
def study(options: StudyOptions) -> StudyResult:
    """Train a grid of models, settings and seeds, and make the paper's tables.

    Errors:
        If some cells fail, the error's `result` has the tables of the others.

    Example:
        api.study("study/laptop.toml", "out/study", dataset="out/dataset").chosen
    """
    from bigfair.jobs.study.job import run_study

    return run_study(options)
