"""The command that removes readers."""

from typing import Annotated

import typer

from bigfair.core.console import say
from bigfair.core.options import Columns, option, showing_if_stopped
from bigfair.forget import api
from bigfair.forget.result import Forgetting


def forget(
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="PLACE...",
            help="A dataset, run, report, model or service's log, or a folder that holds several.",
        ),
    ],
    users: Annotated[str, option("A table with user_id, or one id on each line.", "TABLE")],
    column: Columns = None,
) -> None:
    """Remove readers for good. Only a salted hash stays, which keeps old input from restoring them."""
    with showing_if_stopped(_show):
        _show(api.forget(places, users, column=column))


def _show(result: Forgetting) -> None:
    for each in result.places:
        counts = ", ".join(f"{name}: {count:,}" for name, count in each.counts.items())
        say(f"{each.place} ({each.kind}): {f'removed {counts}' if counts else 'nothing to remove'}")
    say(f"Found {result.found:,} of the table's {result.users:,} readers.")
