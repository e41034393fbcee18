"""The counts that an export carries from its dataset."""

import itertools
from collections.abc import Collection

import pyarrow as pa
from safetensors.numpy import save

from bigfair.core.hashing import keys_of
from bigfair.serve.ranking.given_counts import COUNT_ROLES, DETAIL_ROLES
from bigfair.signals.live.from_dataset import tallies_of
from bigfair.signals.stored import at_midnight, last_day_reached, of_everyone
from bigfair.signals.totals import CLICK, REMEMBERED_DAYS, VIEW
from bigfair.store import Dataset


def next_day(dataset: Dataset) -> int:
    return max(dataset.require_popularity().days) + 1


def midnight_counts(dataset: Dataset, ids: pa.ChunkedArray) -> pa.Table:
    """As the day after the dataset's last begins. This table is for other programs to read."""
    days = dataset.require_popularity().days
    totals = of_everyone(at_midnight(dataset.location, days, next_day(dataset)))
    usual, *short = ([each[CLICK], each[VIEW]] for each in totals.sums.T)
    figures = [ids.take(totals.keys), *usual, -totals.first_minute / 60]
    columns = dict(zip(COUNT_ROLES, figures, strict=True))
    if dataset.require_popularity().has_details:
        columns |= dict(zip(DETAIL_ROLES, itertools.chain(*short), strict=True))
    return pa.table(columns)


def counter_state(dataset: Dataset, audiences: Collection[int]) -> bytes:
    """The last day and what is still on its way by the minute, and two weeks before by the day.

    The older week is for replaying a test day, which remembers the seven before it.
    """
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    last = next_day(dataset) - 1
    by_day, by_minute = (
        range(last - 2 * REMEMBERED_DAYS, last),
        range(last, last_day_reached(dataset) + 1),
    )
    return save(tallies_of(dataset, keys, audiences, by_day, by_minute).to_arrays())
