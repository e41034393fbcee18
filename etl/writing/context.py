"""An impression's context, from a log's columns to a part's tables: segments, page and positions.

Its segments travel through a job as one text, which Spark moves cheaply.

Only the whole log shows whether it counts positions from 0 or from 1. So a position travels as if it
counted from 0, with 0 left for "unknown", and is shifted when its impression is assembled.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from bigfair.core import metrics
from bigfair.core.metrics import LAST_POSITION, UNKNOWN_POSITION, PositionEffect, position_counts
from bigfair.core.ragged import Array, Ragged, ranges, starts_of_runs
from bigfair.inputs.rows import (
    MIXED,
    Rows,
    each_distinct,
    flags_of,
    names_of,
    one_value_each,
    segment_values,
    values_of,
)
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import EventSource, Part

POSITION_ROLES = {
    "position": "each article's place in its list",
    "shuffled": "true for a list in random order",
}
UNREADABLE_POSITIONS = "rows whose position is no whole number from 0 to 9999, taken as unknown"

_AXES = ("shuffled", "clicked", "length", "position")
_SHAPE = (2, 2, LAST_POSITION, LAST_POSITION)
_SEPARATOR = "\x1f"


def packed_segments(rows: Rows, segments: Sequence[str]) -> pa.Array:
    if not segments:
        return pa.nulls(len(rows), pa.string())
    values = (segment_values(rows, name).fill_null("") for name in segments)
    cleaned = (pc.replace_substring(each, _SEPARATOR, " ") for each in values)
    return pc.binary_join_element_wise(*cleaned, _SEPARATOR)


def merged_segments(packed: pa.ChunkedArray, starts: Array) -> pa.ChunkedArray | pa.Array:
    """One text for each run of rows."""
    if np.isin(np.flatnonzero(starts_of_runs(packed)), starts).all():
        return packed.take(starts)
    count = 1 + pc.max(pc.count_substring(packed, _SEPARATOR)).as_py()
    columns = unpacked_segments(packed, [str(place) for place in range(count)]).columns
    merged = (one_value_each(values, starts).fill_null("") for values in columns)
    return pc.binary_join_element_wise(*merged, _SEPARATOR)


def are_mixed(packed: pa.ChunkedArray | pa.Array) -> Array:
    return np.asarray(pc.match_substring(packed, MIXED).fill_null(False))


def unpacked_segments(packed: pa.ChunkedArray, segments: Sequence[str]) -> pa.Table:
    """A text from a night before a segment was added has no value for it."""
    filled = pc.binary_join_element_wise(packed.fill_null(""), _SEPARATOR * len(segments), "")
    lists = pc.split_pattern(filled, _SEPARATOR)
    values = (pc.list_element(lists, place) for place in range(len(segments)))
    return pa.table([pc.if_else(pc.equal(each, ""), None, each) for each in values], segments)


def pages_of(rows: Rows) -> pa.Array:
    """The id of the article being read. It is empty on any other page, and null with no column."""
    if "page" not in rows.table.column_names:
        return pa.nulls(len(rows), pa.string())
    return values_of(rows, "page").fill_null("")


def fits_role(rows: Rows, role: str) -> bool:
    """By most of its values. One that is the same throughout a list may be the list's own place."""
    if pa.types.is_nested(rows[role].type):
        return False
    values = names_of(rows, role)
    readable = flags_of(rows, role) if role == "shuffled" else _numbers(rows)
    if 2 * (len(rows) - readable.null_count) < len(rows) - values.null_count:
        return False
    if role == "shuffled":
        return True
    keys = ["user_id", "impression_id", "time"]
    table = pa.table({name: names_of(rows, name) for name in (*keys, "news_id", role)})
    counted = [("news_id", "count_distinct"), (role, "count_distinct")]
    lists = table.filter(values.is_valid()).group_by(keys).aggregate(counted)
    articles, places = (lists[f"{name}_count_distinct"].to_numpy() for name, _ in counted)
    return bool(2 * np.sum(places > 1) >= np.sum(articles > 1))


def position_columns(rows: Rows, matters: pa.Array, noted: Counter[str]) -> dict[str, pa.Array]:
    """None if the rows have no position."""
    if not _is_readable(rows, "position"):
        return {}
    numbers = _numbers(rows)
    unreadable = pc.and_(names_of(rows, "position").is_valid(), numbers.is_null())
    if count := pc.and_(matters, unreadable).true_count:
        noted[UNREADABLE_POSITIONS] = count
    shuffled = pa.repeat(False, len(rows))
    if _is_readable(rows, "shuffled"):
        shuffled = flags_of(rows, "shuffled").fill_null(False)
    return {"position": pc.add(numbers, 1).fill_null(UNKNOWN_POSITION), "shuffled": shuffled}


def count_first_positions(positions: Array) -> Counter[int]:
    """Of travelling positions: the rows that the log puts at 0, at 1, and at 2 or later."""
    counts = np.bincount(positions.clip(max=3), minlength=4)[1:]
    return +Counter(dict(enumerate(counts.tolist())))


def first_position(sources: Mapping[str, EventSource]) -> int | None:
    """None if the log has no positions."""
    rows = sum((Counter(each.rows_by_position) for each in sources.values()), Counter[int]())
    return metrics.first_position(rows[0], rows[1]) if rows else None


def _is_readable(rows: Rows, role: str) -> bool:
    return rows[role].null_count < len(rows) and not pa.types.is_nested(rows[role].type)


def _numbers(rows: Rows) -> pa.Array:
    def number(text: str) -> int | None:
        return int(text) if text.isdecimal() and len(text) <= 4 else None

    return each_distinct(values_of(rows, "position"), number, pa.int16())


def filled_up(lists: pa.ChunkedArray, dtype: DTypeLike, lengths: Array) -> Ragged:
    """A list of nothing but zeros, such as unknown positions, travels empty."""
    given, whole = Ragged.from_bytes(lists, dtype), Ragged(np.zeros(lengths.sum(), dtype), lengths)
    whole.values[ranges(whole.starts, given.lengths)] = given.values
    return whole


def position_tables(impressions: pa.Table) -> dict[str, pa.Table]:
    """A part's, or none if no position is known."""
    if "positions" not in impressions.column_names:
        return {}
    labels = Ragged.from_arrow(impressions["labels"])
    positions = filled_up(impressions["positions"], np.int16, labels.lengths)
    if not positions.values.any():
        return {}
    shuffled = impressions["shuffled"].fill_null(False).to_numpy()
    by_view = positions.values, labels.values, labels.lengths[labels.rows]
    counts = np.array(
        [
            position_counts(*(each[shuffled[labels.rows] == was] for each in by_view))
            for was in (False, True)
        ]
    )
    cells = counts.nonzero()
    return {
        "positions": pa.table({"positions": positions.to_arrow(), "shuffled": shuffled}),
        "position_counts": pa.table([*cells, counts[cells]], [*_AXES, "count"]),
    }


def measure_positions(
    location: Location, parts: Sequence[Part]
) -> tuple[Array, PositionEffect | None]:
    """The views of each position from 1, and the effect that the shuffled lists show."""
    counts = np.zeros(_SHAPE, np.int64)
    for file in (part.position_counts for part in parts if part.position_counts):
        table = tables.read_table(location, file)
        counts[tuple(table[axis].to_numpy() for axis in _AXES)] += table["count"].to_numpy()
    return counts[:, 0].sum((0, 1)), PositionEffect.estimate(counts[1])
