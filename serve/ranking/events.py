"""Views and clicks, as a caller reports them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from bigfair.core.errors import InputError
from bigfair.serve.ranking.arguments import (
    as_context,
    as_id,
    as_ids,
    as_list,
    as_optional_id,
    is_missing,
    microseconds_of,
)
from bigfair.signals.live.events import Event

Events = Iterable[Mapping[str, Any]]
Value = TypeVar("Value")

_FLAGS = {"False": False, "0": False, "0.0": False, "True": True, "1": True, "1.0": True}
_MOST_DIGITS_OF_A_POSITION = 9
_FORM = "Give each as {'news_id': 'N1', 'time': '2024-03-05T14:30:00Z', 'clicked': False}."


def as_events(events: Any) -> list[Event]:
    """From mappings, or from a pandas or Arrow table. Other columns are ignored."""
    if "news_id" in getattr(events, "column_names", getattr(events, "columns", ())):
        as_ids(events["news_id"])  # Only its column's type tells whether a float has lost digits.
    rows = events.to_dict("records") if hasattr(events, "iterrows") else events
    rows = rows.to_pylist() if hasattr(rows, "to_pylist") else rows
    if isinstance(rows, Mapping):
        raise InputError("observe takes a list of events. Put a single one in a list.")
    checked = []
    for number, row in enumerate(as_list(rows, "events")):
        try:
            checked.append(_event(row))
        except InputError as error:
            raise InputError(f"event {number}: {error} None of them is taken.") from None
    return checked


def _event(row: object) -> Event:
    if not isinstance(row, Mapping):
        raise InputError(f"it is {row!r:.60}. {_FORM}")
    for name in ("news_id", "time", "clicked"):
        if is_missing(row.get(name)):
            raise InputError(f"it has no {name}. {_FORM}")
    if (clicked := _FLAGS.get(str(row["clicked"]))) is None:
        raise InputError(f"clicked is {row['clicked']!r:.60}. Give True or False, or 1 or 0.")
    return Event(
        news_id=as_id(row["news_id"]),
        microseconds=microseconds_of(row["time"]),
        clicked=clicked,
        user_id=as_optional_id(row.get("user_id")),
        impression_id=as_optional_id(row.get("impression_id")),
        page=_if_it_fits(as_optional_id, row.get("page")),
        context=tuple((_if_it_fits(as_context, row.get("context")) or {}).items()),
        position=_if_it_fits(_as_position, row.get("position")),
    )


def _as_position(value: object) -> int:
    """As an id is read, since a column of numbers with one gap turns into floats."""
    text = as_optional_id(value) or ""
    if not (text.isdecimal() and len(text) <= _MOST_DIGITS_OF_A_POSITION and int(text)):
        raise InputError(f"position is {value!r:.60}. Give a whole number, where 1 is first.")
    return int(text)


def _if_it_fits(read: Callable[[object], Value], value: object) -> Value | None:
    """A table may have had a column of that name, with another meaning, before the role existed."""
    try:
        return read(value)
    except InputError:
        return None
