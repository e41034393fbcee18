"""A caller's ids, times and events, in whatever container, as plain text and microseconds."""

import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.keywords import plain_name
from bigfair.signals.live.events import Event
from bigfair.signals.totals import MOST_SEGMENTS

Time = datetime | str

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EXACT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}
_EXACT_BITS |= {"halffloat": 11, "float": 24}  # Arrow's names
Events = Iterable[Mapping[str, Any]]
Value = TypeVar("Value")

_FLAGS = {"False": False, "0": False, "0.0": False, "True": True, "1": True, "1.0": True}
_MOST_DIGITS_OF_A_POSITION = 9
_EVENT_FORM = "Give each as {'news_id': 'N1', 'time': '2024-03-05T14:30:00Z', 'clicked': False}."


def as_list(values: Any, what: str) -> list[Any]:
    """From a list, an array, a tensor or a column."""
    if type(values) is list:
        return values
    if hasattr(values, "columns"):
        raise InputError(f"a table is not a list of {what}. Give one of its columns.")
    plain = _plain(values)
    if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
        raise InputError(f"{values!r:.60} is not a list of {what}. Write one as ['N1', 'N2'].")
    return list(plain)


def as_ids(ids: Iterable[object]) -> list[str]:
    values = as_list(ids, "news ids")
    if set(map(type, values)) <= {str}:
        return values
    number_type = _type_of(ids)
    return [as_id(each, number_type) for each in values]


def as_id(value: object, number_type: str = "") -> str:
    """7.0 is the id 7, since a column of numbers with one gap turns into floats."""
    if type(value) in (str, int):
        return str(value)
    plain = _plain(value)
    if isinstance(plain, bool | bytes | list | tuple | set | Mapping):
        raise InputError(f"{value!r:.60} is not an id. Give text or a whole number.")
    if isinstance(plain, float) and plain.is_integer():
        bits = _EXACT_BITS.get(number_type or _type_of(value), _EXACT_BITS["float64"])
        if abs(plain) >= 2**bits:
            raise InputError(
                f"the id {plain:.0f} is a float that has lost digits. Give it as text."
            )
        return str(int(plain))
    return str(plain)


def as_optional_id(value: object) -> str | None:
    return None if is_missing(value) else as_id(value)


def by_id(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """From a mapping, or from a pandas column whose index holds the ids."""
    if values is None:
        return {}
    if not hasattr(values, "items") or hasattr(values, "columns"):
        raise InputError(f"{values!r:.60} does not map ids to values, as {{'N1': 'sport'}} does.")
    return {as_id(news_id): value for news_id, value in values.items()}


def as_context(context: object) -> dict[str, str]:
    """Segments' values, spelled as the ETL stores them. One without a value is left out."""
    if is_missing(context):
        return {}
    if not isinstance(context, Mapping) or len(context) > MOST_SEGMENTS:
        raise InputError(
            f"the context is {context!r:.60}. Give the values of at most {MOST_SEGMENTS} segments, "
            "as in {'device': 'phone'}."
        )
    spelled = {plain_name(str(name)): _segment_value(value) for name, value in context.items()}
    return {name: value for name, value in spelled.items() if value}


def _segment_value(value: object) -> str:
    plain = _plain(value)
    text = str(plain).strip() if isinstance(plain, bool | str) else as_optional_id(plain) or ""
    return text.lower() if text.lower() in ("true", "false") else text


def as_texts(texts: Iterable[object]) -> list[str | None]:
    listed = as_list(texts, "texts")
    return [each if isinstance(each, str) else as_optional_id(each) for each in listed]


def is_missing(value: object) -> bool:
    """None, or what pandas and Arrow put in its place."""
    if isinstance(value, str):
        return not value
    return str(value) in ("None", "nan", "<NA>", "NaT")


def _plain(value: Any) -> Any:
    for method in ("tolist", "to_pylist", "as_py"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _type_of(numbers: object) -> str:
    name = str(getattr(numbers, "dtype", getattr(numbers, "type", ""))).lower()
    return name.removeprefix("torch.").removesuffix("[pyarrow]")


def microseconds_of(moment: object) -> int:
    """Since 1970. A time without an offset is UTC."""
    if isinstance(moment, np.datetime64):
        moment = moment.astype("datetime64[us]").item()
    try:
        parsed = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    except ValueError:
        parsed = None
    if not isinstance(parsed, datetime) or is_missing(parsed):
        raise InputError(f"{moment!r:.60} is not a time. Write one as 2024-03-05T14:30:00Z.")
    aware = parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1)


def time_at(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def microseconds_now() -> int:
    return time.time_ns() // 1_000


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
        raise InputError(f"it is {row!r:.60}. {_EVENT_FORM}")
    for name in ("news_id", "time", "clicked"):
        if is_missing(row.get(name)):
            raise InputError(f"it has no {name}. {_EVENT_FORM}")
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
    """It takes 3.0 for 3, since a column of numbers with one gap turns into floats."""
    text = as_optional_id(value) or ""
    if not (text.isdecimal() and len(text) <= _MOST_DIGITS_OF_A_POSITION and int(text)):
        raise InputError(f"position is {value!r:.60}. Give a whole number, where 1 is first.")
    return int(text)


def _if_it_fits(read: Callable[[object], Value], value: object) -> Value | None:
    """None for a value that does not fit, since a user's column of that name may mean something else."""
    try:
        return read(value)
    except InputError:
        return None
