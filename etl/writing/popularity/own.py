"""How often a candidate's own reader has seen it, and clicked it, in that day's earlier impressions."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.popularity import MINUTES_PER_DAY
from bigfair.core.ragged import Array, Ragged
from bigfair.etl.writing.parts import may_share_readers
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Part
from bigfair.store.popularity_reports import ARTICLE_BITS, Reports

_MINUTE_BITS = 11


def own_counts(
    location: Location, part: Part, parts: Sequence[Part], shown: Ragged, minutes: Array, delay: int
) -> Array:
    """[candidates, 2], zeros if logged out. `shown` and `minutes` are those of the part's rows."""
    readers = pc.unique(_user_ids(location, part)).drop_null()

    def pairs_in(some: Part, candidates: Ragged) -> Array:
        """A key for each candidate and its reader. It is negative for any other reader."""
        numbers = pc.index_in(_user_ids(location, some), readers).fill_null(-1).to_numpy()
        by_reader = np.repeat(numbers.astype(np.int64) << ARTICLE_BITS, candidates.lengths)
        pairs: Array = (by_reader | candidates.values) << _MINUTE_BITS
        return pairs

    views, clicks = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for other in (each for each in parts if each.shown and may_share_readers(part, each)):
        reports = Reports.read(location, other, part.day_number, delay)
        pairs = pairs_in(other, reports.shown)
        views.append(_stamped(pairs, reports.view_minutes))
        clicks.append(_stamped(pairs[reports.clicked], reports.click_minutes))
    asked = pairs_in(part, shown) | np.repeat(minutes, shown.lengths)
    return np.column_stack([_earlier(np.concatenate(each), asked) for each in (views, clicks)])


def _user_ids(location: Location, part: Part) -> pa.ChunkedArray:
    return tables.read_table(location, part.impressions, ["user_id"])["user_id"]


def _stamped(pairs: Array, minutes: Array) -> Array:
    stamped: Array = (pairs | minutes)[(pairs >= 0) & (minutes < MINUTES_PER_DAY)]
    return stamped


def _earlier(reported: Array, asked: Array) -> Array:
    """For each asked key, how many reported ones have its pair and an earlier minute."""
    reported = np.sort(np.append(np.iinfo(np.int64).min, reported))
    ends = np.searchsorted(reported, asked)
    # Most candidates are new to their reader, and need no second search.
    known = np.flatnonzero(reported[ends - 1] >> _MINUTE_BITS == asked >> _MINUTE_BITS)
    starts = np.searchsorted(reported, asked[known] >> _MINUTE_BITS << _MINUTE_BITS)
    counts = np.zeros(len(asked), np.float32)
    counts[known] = ends[known] - starts
    return counts
