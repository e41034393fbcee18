"""Adding up a dataset's daily totals of clicks and views."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from bigfair.core.popularity import (
    HALF_LIVES,
    KINDS,
    MINUTES_PER_DAY,
    REMEMBERED_DAYS,
    SHORT_HALF_LIVES,
    growth,
)
from bigfair.core.ragged import Array
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import PopularityDay

# The columns of a day's totals besides news_index and first_minute, by kind and then by half-life.
SUMS = pa.schema(
    (f"{kind}{half_life}", pa.float64())
    for kind in ("clicks", "views", "unlabelled_views")
    for half_life in ("", *(f"_{name}" for name in SHORT_HALF_LIVES))
)


def recent_totals(
    location: Location, days: Mapping[int, PopularityDay], day: int
) -> dict[int, pa.Table]:
    """Those that the day remembers, and its own, by how many days earlier they are."""
    agos = [ago for ago in range(REMEMBERED_DAYS + 1) if day - ago in days]
    return {ago: tables.read_table(location, days[day - ago].totals) for ago in agos}


def at_midnight(totals: Mapping[int, pa.Table], articles: int) -> tuple[Array, Array]:
    """Each article's sums as the day begins, and its first minute: negative if before that.

    The sums are [articles, kinds, half-lives]. Totals that have no short half-lives give zeros.
    """
    sums = np.zeros((articles, len(KINDS), len(HALF_LIVES)))
    first_minute = np.full(articles, MINUTES_PER_DAY)
    for days_ago in sorted(totals):
        table = totals[days_ago]
        news, first = table["news_index"].to_numpy(), table["first_minute"].to_numpy()
        first_minute[news] = first.astype(np.int64) - days_ago * MINUTES_PER_DAY
        if days_ago:
            columns = tables.conformed(table, SUMS).columns
            figures = np.column_stack([column.fill_null(0).to_numpy() for column in columns])
            fading = growth(-days_ago * MINUTES_PER_DAY)
            sums[news] += figures.reshape(-1, *sums.shape[1:]) * fading
    return sums, first_minute
