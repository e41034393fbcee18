"""`forget` as a function. This module must import quickly."""

from bigfair.core.errors import InputError
from bigfair.core.keywords import Columns, OneOrMany, PathOrUri, column_pairs, listed
from bigfair.forget.result import Forgetting


def forget(places: OneOrMany, users: PathOrUri, *, column: Columns = None) -> Forgetting:
    """Remove readers from datasets, runs, reports, exported models and a service's logs.

        api.forget(["out/store", "out/log"], users="erase.csv")

    Args:
        places: Such folders, or folders that hold several.
        users: A table with a column `user_id`, or a text with one id on each line.
        column: The table's name for that column, as in `{"user_id": "uid"}`.

    If some place fails the others are still done, and the error's `result` lists those.
    """
    from bigfair.forget.job import forget_readers
    from bigfair.forget.users import ROLES, read_user_ids
    from bigfair.inputs.roles import parse_columns
    from bigfair.store.location import Location

    if not (locations := [Location.of(place) for place in listed(places)]):
        raise InputError("no place is given. Name a dataset, a run, or a folder that holds them.")
    user_ids = read_user_ids(users, parse_columns(column_pairs(column), ROLES))
    return forget_readers(locations, user_ids)
