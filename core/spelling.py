"""Names that differ only in how they are typed."""

import re


def plain_name(cell: str) -> str:
    """A column's name with its spelling evened out: `User ID` and `user_id` are the same."""
    return re.sub(r"[\W_]", "", cell).casefold()
