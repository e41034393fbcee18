"""Times as UTC microseconds. The machine's time zone plays no part, and nothing is guessed."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows, each_distinct, text_of
from bigfair.store.manifest import EPOCH

UNREADABLE_TIME = (
    "a time that is missing, or neither ISO nor epoch seconds or milliseconds "
    "(name its spelling with --time-format, as in '%d/%m/%Y %H:%M')"
)

_MICROSECONDS = {"s": Decimal(10**6), "ms": Decimal(1000), "us": Decimal(1), "ns": Decimal("0.001")}
# From 1973 to 2100, a number is a time in one unit only. Dates such as 20191109 or
# 20191109184251, and a spreadsheet's day numbers, are times in none.
_FIRST, _LAST = 10**14, 4_102_444_800 * 10**6
# No exponent: a spreadsheet that writes 1.57E+09 has lost the time.
_NUMBER = re.compile(r"\d{1,19}(\.\d*)?", re.A)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T]+(\d\d?)(:.*?))? ?(?:UTC|GMT)?")
_MONTH_FIRST = re.compile(
    r"(\d\d?)/(\d\d?)/(\d{4}|\d\d),? +(\d\d?):(\d\d)(?::(\d\d))?\s*(?:([AP])M)?", re.A
)
_ORIGIN = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_TIME = 100


def time_of(value: object) -> int:
    """One time, typed or spelled as in a table. Its year may be any."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    if isinstance(value, datetime) and value == value:  # pandas' NaT is a datetime too.
        return _since_1970(value)
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    if len(text) > _LONGEST_TIME or (time := parse_time(text)) is None:
        raise InputError(
            f"{value!r:.60} is not a time. Write 2024-03-05T14:30:00Z, or epoch seconds or "
            "milliseconds."
        )
    return time


def time_at(microseconds: int) -> datetime:
    return _ORIGIN + timedelta(microseconds=microseconds)


def times_of(rows: Rows, time_format: str | None, role: str = "time") -> pa.Array:
    """Null where a cell cannot be read, or lies outside the years 1970 to 2099."""
    column = rows[role]
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        zone = getattr(column.type, "tz", None)
        times = column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    elif pa.types.is_floating(column.type):
        times = each_distinct(column, lambda x: parse_time(f"{x:f}", time_format), pa.int64())
    else:
        texts = text_of(rows, role)
        times = each_distinct(texts, lambda text: parse_time(text, time_format), pa.int64())
    return pc.if_else(pc.and_(pc.greater_equal(times, 0), pc.less(times, _LAST)), times, None)


def times_if_any(rows: Rows, role: str, time_format: str | None = None) -> pa.Array:
    """For a column that nothing depends on, which may hold anything and be spelled in its own way."""
    formats = dict.fromkeys([None, time_format])
    try:
        return pc.coalesce(*(times_of(rows, each, role) for each in formats))
    except InputError:
        return pa.nulls(len(rows), pa.int64())


def parse_time(text: str, time_format: str | None = None, month_first: bool = False) -> int | None:
    """`time_format` is an epoch unit or a strptime pattern. ISO is understood with any.

    `month_first` is for a log that is known to write times as MIND does: 11/15/2019 6:42:51 PM.
    """
    if month_first and (american := _MONTH_FIRST.fullmatch(text.upper())):
        return _month_first(american)
    if time_format and time_format not in _MICROSECONDS:
        with suppress(ValueError):
            return _since_1970(datetime.strptime(text, time_format))
    if _NUMBER.fullmatch(text):
        if time_format in _MICROSECONDS:
            return min(int(Decimal(text) * _MICROSECONDS[time_format]), _LAST)
        times = (int(Decimal(text) * unit) for unit in _MICROSECONDS.values())
        return next((time for time in times if _FIRST <= time < _LAST), None)
    if parts := _YEAR_FIRST.fullmatch(text.upper()):
        year, month, day, hour, rest = parts.groups()
        text = f"{year}-{month:0>2}-{day:0>2}" + (f"T{hour:0>2}{rest}" if hour else "")
    try:
        return _since_1970(datetime.fromisoformat(text.upper()))
    except ValueError:
        return None


def _month_first(parts: re.Match[str]) -> int | None:
    month, day, year, hour, minute, second = (int(number or 0) for number in parts.groups()[:6])
    if half := parts[7]:
        if hour > 12:
            return None
        hour = hour % 12 + (12 if half == "P" else 0)
    year = year if year > 99 else 2000 + year
    try:
        return _since_1970(datetime(year, month, day, hour, minute, second))
    except ValueError:
        return None


def _since_1970(time: datetime) -> int:
    return (time.replace(tzinfo=time.tzinfo or UTC) - _ORIGIN) // timedelta(microseconds=1)


def check_time_format(time_format: str | None) -> None:
    if time_format is None or time_format in _MICROSECONDS:
        return
    example, sound = datetime(2019, 11, 23, tzinfo=UTC), False
    with suppress(ValueError, re.error):
        read = datetime.strptime(example.strftime(time_format), time_format)
        sound = read.date() == example.date()
    if not sound:
        raise InputError(
            f"--time-format {time_format!r} does not spell a date. Give s, ms, us or ns, "
            "or a strptime pattern such as '%d/%m/%Y %H:%M:%S'."
        )


def day_number(day: date | str | None, option: str) -> int | None:
    """Days since 1970."""
    if day is None:
        return None
    try:
        return (date.fromisoformat(str(day).replace("/", "-")) - EPOCH).days
    except ValueError:
        raise InputError(f"{option} is {day!r}. Give a UTC day, as in 2024-03-31.") from None
