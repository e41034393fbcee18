"""What the last run stored for this one, mended where format 1 stored it wrongly."""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.console import warn
from bigfair.etl.job import Job
from bigfair.etl.writing.health.days import days_of, end_without_strays
from bigfair.etl.writing.stored_frames import read_frame
from bigfair.inputs.values import WHOLE_AS_FLOAT
from bigfair.store.manifest import Ingestion, Part, day_text
from bigfair.store.tables import DataFile


def read_stored(job: Job, files: Sequence[DataFile], schema: pa.Schema) -> DataFrame:
    """What the last run kept. Format 1 kept a user 7 who was saved as 7.0 that way."""
    frame = read_frame(job.spark, job.location, files, schema)
    if not _is_of_format_1(job):
        return frame
    if "news_ids" in schema.names:
        frame = frame.withColumn(
            "news_ids", F.regexp_replace("news_ids", f"(?m){WHOLE_AS_FLOAT}", "$1")
        )
    as_float = WHOLE_AS_FLOAT.removesuffix("$") + r"(?=(@\d+)?$)"  # also in an instant's id
    ids = [name for name in ("user_id", "impression_id") if name in schema.names]
    return frame.withColumns({name: F.regexp_replace(name, as_float, "$1") for name in ids})


def stored_news(job: Job) -> pa.Table | None:
    """Likewise an article 7.0 becomes 7, at the same index, unless there is a 7 already."""
    news = job.previous.read_news() if job.previous else None
    if news is None or not _is_of_format_1(job):
        return news
    ids = news["news_id"].combine_chunks()
    whole = pc.replace_substring_regex(ids, WHOLE_AS_FLOAT, r"\1")
    return news.set_column(1, "news_id", pc.if_else(pc.is_in(whole, ids), ids, whole))


def _is_of_format_1(job: Job) -> bool:
    ingestion = job.previous.manifest.ingestion if job.previous else None
    return ingestion is not None and ingestion.due is None


def before_strays(
    before: Ingestion, parts: list[Part], present: Collection[str], today: int
) -> Ingestion:
    """Mends a dataset of format 1, which a stray moved on to its own day for good.

    The days between are open again, so the `present` files that hold any are read again.
    """
    if before.due is not None:
        return before
    volumes = {before.end - 1: 0} | {day.number: day.impressions for day in days_of(parts)}
    end = end_without_strays(volumes, 0, today)
    if end >= before.settled:
        return before
    warn(
        f"a stray event of {day_text(before.end - 1)} had moved this dataset's splits. It goes "
        f"back to {day_text(end - 1)}, and takes in the days since from the files that are given."
    )
    no_longer_late = sum(
        rows
        for key, source in before.sources.items()
        for day, rows in source.rows_by_day.items()
        if key in present and end <= day < before.settled
    )
    changes = {
        "end": end,
        "settled": end,
        "late_rows": max(before.late_rows - no_longer_late, 0),
        "current_news": {day: file for day, file in before.current_news.items() if day < end},
    }
    return before.model_copy(update=changes)
