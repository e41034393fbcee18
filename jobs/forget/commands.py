"""The command that removes readers. This module must import quickly."""

from dataclasses import KW_ONLY, asdict, dataclass
from typing import Annotated, Any

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.keywords import Columns, OneOrMany, PathOrUri, column_pairs, listed
from bigfair.core.options import Argument, Option, Options, command


@dataclass(frozen=True)
class ForgottenPlace:
    place: str
    kind: str
    counts: dict[str, int]  # such as impressions, in all of a dataset's versions


@dataclass(frozen=True)
class Forgetting:
    """What was removed. It names no reader, so it can be kept as a record."""

    users: int  # in the table
    found: int  # those of them whom some place held
    places: list[ForgottenPlace]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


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


def _print_removed(result: Forgetting, _: object) -> None:
    for each in result.places:
        counts = ", ".join(f"{name}: {count:,}" for name, count in each.counts.items())
        say(f"{each.place} ({each.kind}): {f'removed {counts}' if counts else 'nothing to remove'}")
    say(f"Found {result.found:,} of the table's {result.users:,} readers.")


@command(ForgetOptions, _print_removed)
def forget(options: ForgetOptions) -> Forgetting:
    """Remove readers for good, from a running service too. Only a hash stays, to keep them out.

    Errors:
        If some place fails the others are still done, and the error's `result` lists those.

    Example:
        api.forget(["out/store", "out/log"], users="erase.csv")
    """
    from bigfair.inputs.roles import parse_columns
    from bigfair.jobs.forget.job import forget_readers
    from bigfair.jobs.forget.removal import ROLES, read_user_ids
    from bigfair.store.location import Location

    if not (locations := [Location.of(place) for place in listed(options.places)]):
        raise InputError("no place is given. Name a dataset, a run, or a folder that holds them.")
    user_ids = read_user_ids(options.users, parse_columns(column_pairs(options.column), ROLES))
    return forget_readers(locations, options.state, user_ids)
