"""The command that removes readers. This module must import quickly."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.options import (
    Argument,
    Columns,
    OneOrMany,
    Option,
    Options,
    PathOrUri,
    command,
    listed,
)

if TYPE_CHECKING:
    from bigfair.jobs.forget.removal import Forgetting


@dataclass(frozen=True)
class ForgetOptions(Options):
    places: Annotated[
        OneOrMany,
        Argument(
            "A dataset, run, report, model, service's log or state, or a folder that holds several.",
            "PLACE...",
            repeats=True,
        ),
    ]
    users: Annotated[PathOrUri, Option("A table with user_id, or one id on each line.", "TABLE")]
    _: KW_ONLY
    state: Annotated[
        str | None,
        Option("A service's state that is in no PLACE.", "PATH|redis://…", envvar="BIGFAIR_STATE"),
    ] = None
    column: Columns = None


def _print_removed(result: "Forgetting", _: object) -> None:
    for each in result.places:
        counts = ", ".join(f"{name}: {count:,}" for name, count in each.counts.items())
        say(f"{each.place} ({each.kind}): {f'removed {counts}' if counts else 'nothing to remove'}")
    say(f"Found {result.found:,} of the table's {result.users:,} readers.")


@command(ForgetOptions, _print_removed)
def forget(options: ForgetOptions) -> "Forgetting":
    """Remove readers for good, from a running service too. Only a hash stays, to keep them out.

    Errors:
        If some place fails the others are still done, and the error's `result` lists those.

    Example:
        api.forget(["out/store", "out/log"], users="erase.csv")
    """
    from bigfair.jobs.forget.job import forget_readers
    from bigfair.jobs.forget.removal import read_user_ids

    if not (places := listed(options.places)):
        raise InputError("no place is given. Name a dataset, a run, or a folder that holds them.")
    return forget_readers(places, options.state, read_user_ids(options.users, options.column))
