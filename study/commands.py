"""The command that runs many others."""

from pathlib import Path
from typing import Annotated

import typer

from bigfair.core.console import print_table, say
from bigfair.core.options import Plugins, option, showing_if_stopped
from bigfair.study import api
from bigfair.study.delivery import StudyResult


def study(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="A dataset and a grid.")],
    out: Annotated[str, option("For the runs and the report. An unfinished study resumes.", "DIR")],
    dataset: Annotated[str | None, option("Use this one, not the file's.", "DATASET")] = None,
    launcher: Annotated[
        str | None, option("Starts each cell, as in 'deepspeed --num_gpus 4'.", "COMMAND")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Cells that run at a time.")] = 1,
    plugin: Plugins = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the work, and do none.")] = False,
) -> None:
    """Train a grid of models, settings and seeds, and make the paper's tables."""
    with showing_if_stopped(_show):
        _show(api.study(**context.params))


def _show(result: StudyResult) -> None:
    for table in result.tables:
        print_table(table.title, table.header, table.rows)
    for sentence in result.sentences:
        say(sentence)
    if result.report:
        say(f"The report is {result.report}")
