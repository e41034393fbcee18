"""An impression's context, from a log's columns to a part's tables: segments, page and positions.

Its segments travel through a job as one text, which Spark moves cheaply.

Only the whole log shows whether it counts positions from 0 or from 1. So a position travels as if it
counted from 0, with 0 left for "unknown", and is shifted when its impression is assembled.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from bigfair.core.metrics import LAST_POSITION, UNKNOWN_POSITION, PositionEffect, position_counts
from bigfair.core.ragged import Array, Ragged, ranges, starts_of_runs
from bigfair.inputs.rows import (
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
from bigfair.store.manifest import Part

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


def unpacked_segments(packed: pa.ChunkedArray, segments: Sequence[str]) -> pa.Table:
    """A text from a night before a segment was added has no value for it."""
    filled = pc.binary_join_element_wise(packed.fill_null(""), _SEPARATOR * len(segments), "")
    lists = pc.split_pattern(filled, _SEPARATOR)
    values = (pc.list_element(lists, place) for place in range(len(segments)))
    return pa.table([pc.if_else(pc.equal(each, ""), None, each) for each in values], segments)


def pages_of(rows: Rows) -> pa.Array:
    """The id of the article being read. It is empty on any other page, and null with no column."""
    if "page" not in rows:
        return pa.nulls(len(rows), pa.string())
    return values_of(rows, "page").fill_null("")


def position_columns(rows: Rows, matters: pa.Array, noted: Counter[str]) -> dict[str, pa.Array]:
    """None if the rows have no position."""
    if not _is_readable(rows, "position"):
        return {}
    numbers = position_numbers(rows)
    unreadable = pc.and_(names_of(rows, "position").is_valid(), numbers.is_null())
    noted[UNREADABLE_POSITIONS] = pc.and_(matters, unreadable).true_count
    shuffled = pa.repeat(False, len(rows))
    if _is_readable(rows, "shuffled"):
        shuffled = flags_of(rows, "shuffled").fill_null(False)
    return {"position": pc.add(numbers, 1).fill_null(UNKNOWN_POSITION), "shuffled": shuffled}


def _is_readable(rows: Rows, role: str) -> bool:
    return rows[role].null_count < len(rows) and not pa.types.is_nested(rows[role].type)


def position_numbers(rows: Rows) -> pa.Array:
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
    kinds = ~shuffled[labels.rows], shuffled[labels.rows]
    counts = np.array([position_counts(*(each[kind] for each in by_view)) for kind in kinds])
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
