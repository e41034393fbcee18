"""The third step: give each impression its user's clicks from strictly before it.

All of a user's clicks and impressions are sorted into one timeline, and read as a stream. Only
the latest 50 clicks pass from one batch to the next, so a bot costs no more than many readers.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.histories import HISTORY_LIMIT
from bigfair.core.ragged import Ragged, ranges, starts_of_runs
from bigfair.core.spark import map_tables, table_of

# At one instant, rows sort in this order. That is what keeps a click out of its own impression.
IMPRESSION, SNAPSHOT, CLICK, REPORT = range(4)

TIMELINE = pa.schema(
    {
        "user_id": pa.string(),
        "time": pa.int64(),
        "kind": pa.int8(),
        "id_order": pa.int64(),
        # What a click adds to a history, or what an impression or a snapshot finds in it.
        "history": pa.binary(),
        "history_length": pa.int64(),
        "impression_id": pa.string(),
        "candidates": pa.binary(),
        "labels": pa.binary(),
        "waits": pa.binary(),
        "segments": pa.string(),
        "page": pa.string(),
        "positions": pa.binary(),
        "shuffled": pa.bool_(),
        "report": pa.string(),
    }
)
HISTORIES = pa.schema([TIMELINE.field(n) for n in ("user_id", "history", "history_length")])


def with_histories(timeline: DataFrame, earlier: DataFrame, snapshot_time: int) -> DataFrame:
    """The impressions with their histories, and each user's history as of `snapshot_time`.

    `earlier` is the last run's snapshot. It stands for all clicks before this timeline.
    """
    kind = F.col("kind")
    past = earlier.withColumns({"time": F.lit(-1), "kind": F.lit(CLICK)})
    is_click = (kind == CLICK) & F.col("user_id").isNotNull()
    rows = timeline.where(is_click | (kind == IMPRESSION))
    rows = rows.unionByName(past, allowMissingColumns=True)
    users = rows.where((kind == CLICK) & (F.col("time") < snapshot_time))
    users = users.select("user_id").distinct()
    snapshots = users.withColumns({"time": F.lit(snapshot_time), "kind": F.lit(SNAPSHOT)})
    arranged = (
        rows.unionByName(snapshots, allowMissingColumns=True)
        .repartition(F.coalesce("user_id", "impression_id"))
        .sortWithinPartitions("user_id", "time", "kind", "id_order")
    )
    return map_tables(arranged, _follow_users, TIMELINE)


def _follow_users(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    carried = TIMELINE.empty_table()
    for batch in batches:
        rows = pa.concat_tables([carried, batch.cast(TIMELINE)])
        added = Ragged.from_bytes(rows["history"], np.int32)
        clicks = rows["history_length"].fill_null(0).to_numpy()
        new_user = starts_of_runs(rows["user_id"])
        first = np.flatnonzero(new_user)[np.cumsum(new_user) - 1]
        ends, counted = np.cumsum(added.lengths), np.cumsum(clicks)
        kept = np.minimum(ends - added.starts[first], HISTORY_LIMIT)

        # The last row's history goes on to the next batch, as one click that holds it all.
        chosen = np.append(np.flatnonzero(rows["kind"].to_numpy() != CLICK), len(rows) - 1)
        history = Ragged(added.values[ranges((ends - kept)[chosen], kept[chosen])], kept[chosen])
        found = {name: rows[name].take(chosen) for name in TIMELINE.names} | {
            "history": history.to_bytes(np.int32),
            "history_length": (counted - (counted - clicks)[first])[chosen],
        }
        answers = table_of(TIMELINE, **found)
        yield answers[:-1]
        last = {name: answers[name][-1:] for name in HISTORIES.names}
        carried = table_of(TIMELINE, kind=[CLICK], **last)
