"""The columns of MIND's two files, which come with no header."""

from collections.abc import Sequence

from bigfair.events.times import parse_time
from bigfair.inputs.delimited import has_digit
from bigfair.inputs.roles import Roles

_BEHAVIORS = ["impression_id", "user_id", "time", "history", "candidates"]
_NEWS = ["news_id", "category", "subcategory", "title", "abstract", "url"]
_NEWS += ["entities", "more entities"]


def _around_the_time(rows: Sequence[list[str]]) -> list[str] | None:
    """An early release has no impression ids, and pandas puts its index before them."""
    for cells in rows:
        for place, cell in enumerate(cells):
            if place and ":" in cell and parse_time(cell, month_first=True) is not None:
                return [*(f"#{n + 1}" for n in range(place - 2)), *_BEHAVIORS[max(2 - place, 0) :]]
    return None


BEHAVIORS = Roles(
    required=("user_id", "time", "history", "candidates"),
    optional=("impression_id",),
    aliases={
        "impression_id": ["id"],
        "user_id": ["user"],
        "time": ["timestamp"],
        "history": ["click_history"],
        "candidates": ["impressions"],
    },
    by_position=_around_the_time,
)
NEWS = Roles(
    required=("news_id", "title"),
    optional=("category", "abstract"),
    aliases={"news_id": ["id", "nid"]},
    by_position=lambda rows: _NEWS[:5],
)


def behavior_columns(rows: Sequence[list[str]]) -> list[str] | None:
    """For a table that may be any other, and so must have just MIND's shape."""
    return _BEHAVIORS if len(rows[0]) == len(_BEHAVIORS) and has_digit(rows[0][0]) else None


def whole_news_columns(rows: Sequence[list[str]]) -> list[str] | None:
    """Likewise, with all of MIND's columns or with those up to the title."""
    return _NEWS[: len(rows[0])] if len(rows[0]) in (4, 8) and has_digit(rows[0][0]) else None
