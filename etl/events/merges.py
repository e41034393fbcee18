"""A visitor who logs in: their events up to that moment become their account's."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.spark import scatter
from bigfair.etl.job import Job
from bigfair.etl.writing.news import log_around
from bigfair.store import tables
from bigfair.store.location import Location, Place
from bigfair.store.manifest import Ingestion
from bigfair.store.service import ERASED, MERGES, ServiceLog

_MOVES = pa.schema(
    {"old_id": pa.string(), "after": pa.int64(), "until": pa.int64(), "new_id": pa.string()}
)


def known_merges(job: Job, before: Ingestion, events: Place | DataFrame) -> pa.Table:
    """The dataset keeps its own copy, since `forget` needs it to find a visitor's settled days."""
    found = [MERGES.empty_table(), *(tables.read_table(job.location, f) for f in before.merges)]
    if not isinstance(events, DataFrame) and (log := log_around(Location.of(events))):
        found.append(ServiceLog(log).merges())
    merges = pa.concat_tables(found).group_by(MERGES.names, use_threads=False).aggregate([])
    is_erased = job.forgotten.among(merges["user_id"]) | job.forgotten.among(merges["merged_into"])
    return merges.filter(pa.array(~is_erased)).sort_by([(n, "ascending") for n in MERGES.names])


def with_accounts(job: Job, rows: DataFrame, merges: pa.Table, since: int) -> DataFrame:
    """`rows` have a `user_id` and a `time`, and gain `until`: the time of their merge, or null."""
    # Under an erased account's hash, `forget` would not find the visitor's rows.
    merges = merges.filter(~pc.starts_with(pc.field("merged_into"), ERASED))
    merges = merges.set_column(0, "time", merges["time"].cast(pa.int64()))
    if not len(moves := _moves(merges.filter(pc.field("time") >= since))):
        return rows.withColumn("until", F.lit(None).cast("long"))
    is_moved = (F.col("user_id") == F.col("old_id")) & F.col("time").between(
        F.col("after") + 1, F.col("until")
    )
    joined = rows.join(scatter(job.spark, [moves], iter, _MOVES), is_moved, "left")
    if "impression_id" in rows.columns:  # One of `instant_ids` must not go on naming the visitor.
        at = F.col("time").cast("string")
        old, new = (F.concat(each, F.lit("@"), at) for each in ("old_id", "new_id"))
        renamed = F.when(F.col("impression_id") == old, new).otherwise(F.col("impression_id"))
        joined = joined.withColumn("impression_id", renamed)
    joined = joined.withColumn("user_id", F.coalesce("new_id", "user_id"))
    return joined.select(*rows.columns, "until")


def _moves(merges: pa.Table) -> pa.Table:
    """Where each stretch of an id's time ends up. An id may be merged again, and so may its account."""
    moves, next_move = [], dict[str, dict[str, object]]()
    for time, old_id, account in reversed(list(zip(*merges.to_pydict().values(), strict=True))):
        new_id = next_move[account]["new_id"] if account in next_move else account
        if old_id in next_move:
            next_move[old_id]["after"] = time
        next_move[old_id] = {"old_id": old_id, "after": -1, "until": time, "new_id": new_id}
        moves.append(next_move[old_id])
    return pa.Table.from_pylist(moves, _MOVES)
