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
)
from bigfair.core.popularity_totals import Totals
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


def totals_table(reports: pa.Table) -> pa.Table:
    """What later days need of one day's reports: each article's first minute, and its sums."""
    totals = Totals.of(*(column.to_numpy() for column in reports.columns))
    keys = [totals.articles.astype(np.int64), totals.first_minute.astype(np.int16)]
    sums = totals.sums.reshape(-1, len(SUMS))
    return pa.table([*keys, *sums.T], ["news_index", "first_minute", *SUMS.names])


def read_totals(location: Location, day: PopularityDay) -> Totals:
    """Those that were stored without the short half-lives have zeros there."""
    table = tables.read_table(location, day.totals)
    columns = [each.fill_null(0).to_numpy() for each in tables.conformed(table, SUMS).columns]
    return Totals(
        articles=table["news_index"].to_numpy(),
        first_minute=table["first_minute"].to_numpy().astype(np.int64),
        sums=np.column_stack(columns).reshape(-1, len(KINDS), len(HALF_LIVES)),
    )


def recent_totals(
    location: Location, days: Mapping[int, PopularityDay], day: int
) -> dict[int, Totals]:
    """Those that the day remembers, and its own, by how many days earlier they are."""
    agos = [ago for ago in range(REMEMBERED_DAYS + 1) if day - ago in days]
    return {ago: read_totals(location, days[day - ago]) for ago in agos}


def at_midnight(totals: Mapping[int, Totals], articles: int) -> tuple[Array, Array]:
    """Each article's sums as the day begins, and its first minute: negative if before that.

    The sums are [articles, kinds, half-lives].
    """
    sums = np.zeros((articles, len(KINDS), len(HALF_LIVES)))
    first_minute = np.full(articles, MINUTES_PER_DAY)
    for days_ago in sorted(totals):
        faded = totals[days_ago].days_later(days_ago)
        first_minute[faded.articles] = faded.first_minute
        if days_ago:
            sums[faded.articles] += faded.sums
    return sums, first_minute
