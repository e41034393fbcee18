"""The command that a scheduler calls."""

from pathlib import Path
from typing import Annotated

import typer

from bigfair.core.console import say
from bigfair.nightly import api


def nightly(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE.toml", help="The logs, the store and each step's options."),
    ],
    day: Annotated[
        str | None,
        typer.Option(
            "--day", metavar="DAY", help="Take in the events before it. By default today."
        ),
    ] = None,
    back: Annotated[
        bool, typer.Option("--back", help="Instead, withdraw the model in production for good.")
    ] = False,
) -> None:
    """Take in the new events, train, judge, and promote. Exit 3 if the night is held back."""
    model = api.nightly(file, day=day, back=back)
    say(f"Model {model.identity} is in production: {model.folder}")
