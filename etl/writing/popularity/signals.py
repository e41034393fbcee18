"""Replay a day's reports minute by minute, and let each impression look."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import (
    MICROSECONDS_PER_MINUTE,
    MINUTES_PER_DAY,
    growth,
    pack_signals,
    signals_of,
)
from bigfair.core.popularity_totals import Totals
from bigfair.core.ragged import Array, Ragged
from bigfair.etl.writing.parts import sample_places
from bigfair.etl.writing.popularity.own import own_counts
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part
from bigfair.store.popularity import at_midnight


def write_signals(
    location: Location,
    part: Part,
    parts: Sequence[Part],
    reports: pa.Table,
    totals: Mapping[int, Totals],
    articles: int,
    delay: int,
) -> Part:
    """`reports` are those of the part's day, and `totals` by how many days earlier they are.

    A reader's own counts come from `parts`.
    """
    table = tables.read_table(location, part.impressions, ["time", "candidates", "labels"])
    shown = Ragged.from_arrow(table["candidates"])
    minutes = table["time"].cast(pa.int64()).to_numpy() // MICROSECONDS_PER_MINUTE % MINUTES_PER_DAY
    sums, first_minute = at_midnight(totals, articles)
    signals, details = signals_of(
        sums=_replay(reports, sums, shown, minutes),
        age_hours=(minutes[shown.rows] - first_minute[shown.values]).clip(0) / 60,
        own=own_counts(location, part, parts, shown, minutes, delay),
    )

    def write(places: Array | slice, lengths: Array, beside: tables.DataFile) -> tables.DataFile:
        columns = {"signals": signals[places], "details": details[places]}
        packed = pa.table({name: pack_signals(each, lengths) for name, each in columns.items()})
        return tables.write_table(location, f"popularity/{part.day}", packed, beside.group_rows)

    files = {"signals": write(slice(None), shown.lengths, part.impressions)}
    if part.samples:
        _, clicked, others = sample_places(table)
        places = np.insert(others.values, others.starts, clicked)
        files["sample_signals"] = write(places, others.lengths + 1, part.samples)
    return part.model_copy(update=files)


def _replay(reports: pa.Table, sums: Array, shown: Ragged, minutes: Array) -> Array:
    """[candidates, kinds, half-lives]: the sums that each found as its impression's minute began."""
    reported, news, kinds, counts = (column.to_numpy() for column in reports.columns)
    ends = np.searchsorted(reported, np.arange(MINUTES_PER_DAY + 1, dtype=reported.dtype))
    order = np.argsort(minutes)
    places = Ragged(np.arange(len(shown.values)), shown.lengths).take(order)
    bounds = np.append(places.starts, len(places.values))
    looks = bounds[np.searchsorted(minutes[order], np.arange(MINUTES_PER_DAY + 1))]
    growths = growth(np.arange(MINUTES_PER_DAY))
    found = np.zeros((len(shown.values), *sums.shape[1:]), np.float32)
    for minute, (first, last) in enumerate(itertools.pairwise(looks)):
        if first < last:
            looking = places.values[first:last]
            found[looking] = sums[shown.values[looking]] / growths[minute]
        if (told := slice(ends[minute], ends[minute + 1])).start < told.stop:
            sums[news[told], kinds[told]] += counts[told, None] * growths[minute]
    return found
