"""The command that runs many others."""

from pathlib import Path
from typing import Annotated

import typer

from bigfair.core.options import Plugins, option


def study(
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
    from bigfair.study.job import run_study

    run_study(file, out, dataset, launcher, jobs, plugin or [], dry_run)
