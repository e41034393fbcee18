"""Command-line arguments that several commands share. This module must import quickly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from bigfair.core.errors import BigfairError


def option(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


@contextmanager
def showing_if_stopped(show: Callable[[Any], None]) -> Iterator[None]:
    """A failed gate sets the exit status, but the figures are still owed."""
    try:
        yield
    except BigfairError as error:
        if error.result is not None:
            show(error.result)
        raise


DatasetArgument = Annotated[
    str, typer.Argument(metavar="DATASET", help="A dataset's folder or URI.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
OtherDataset = Annotated[
    str | None,
    typer.Option("--dataset", metavar="DATASET", help="Use this dataset, not the run's own."),
]
Split = Annotated[str, typer.Option(metavar="NAME", help="train, valid or test.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
Columns = Annotated[
    list[str] | None, option("Your name for a role's column. Repeat for several.", "ROLE=NAME")
]
ViewEvents = Annotated[
    list[str] | None, option("A value of the role event that means a view.", "VALUE")
]
ClickEvents = Annotated[
    list[str] | None, option("A value of the role event that means a click.", "VALUE")
]
Since = Annotated[str | None, option("Events before this UTC day feed histories only.", "DATE")]
Until = Annotated[str | None, option("Leave out this UTC day and all later.", "DATE")]
Anonymous = Annotated[
    list[str] | None, option("A user id that stands for logged-out readers.", "VALUE")
]
TimeFormat = Annotated[str | None, option("s, ms, us, ns or a strptime pattern.", "FORMAT")]
Plugins = Annotated[
    list[Path] | None, option("Run this file, which adds models or loss terms.", "FILE.py")
]
Master = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Spark's master. By default spark-submit's, or this machine."),
]
CheckpointStep = Annotated[int | None, option("By default the selected one.", "STEP")]
ColdThreshold = Annotated[
    int | None,
    typer.Option(
        min=0, max=10**9, help="A cold user's most clicks. By default the dataset's, or 5."
    ),
]
MaxHeavyLoss = Annotated[
    float | None,
    option(
        "Select the checkpoint that is best for cold users on validation, of those that cost "
        "heavy users at most this much AUC. A fraction: 0.003.",
        "X",
    ),
]
