"""Adding up a dataset's daily totals of clicks and views."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import KINDS, MINUTES_PER_DAY, REMEMBERED_DAYS, growth
from bigfair.core.ragged import Array
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import PopularityDay


def recent_totals(
    location: Location, days: Mapping[int, PopularityDay], day: int
) -> dict[int, pa.Table]:
    """Those that the day remembers, and its own, by how many days earlier they are."""
    agos = [ago for ago in range(REMEMBERED_DAYS + 1) if day - ago in days]
    return {ago: tables.read_table(location, days[day - ago].totals) for ago in agos}


def at_midnight(totals: Mapping[int, pa.Table], articles: int) -> tuple[Array, Array]:
    """Each article's sums as the day begins, and its first minute: negative if before that."""
    sums, first_minute = np.zeros((articles, len(KINDS))), np.full(articles, MINUTES_PER_DAY)
    for days_ago in sorted(totals):
        news, first, *kinds = (column.to_numpy() for column in totals[days_ago].columns)
        first_minute[news] = first.astype(np.int64) - days_ago * MINUTES_PER_DAY
        if days_ago:
            sums[news] += np.column_stack(kinds) * growth(-days_ago * MINUTES_PER_DAY)
    return sums, first_minute
