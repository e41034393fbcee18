"""From logs that come with histories and splits ready made, as MIND's do, to a dataset."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.ragged import Ragged
from bigfair.core.spark import map_tables, persisted
from bigfair.etl.health import findings_in, sound_alarm
from bigfair.etl.job import Job
from bigfair.etl.news import index_news, unknown_ids
from bigfair.etl.parts import Impressions, write_frame
from bigfair.etl.stats import DatasetResult
from bigfair.events.articles import OTHER_TITLES, Articles, first_rows
from bigfair.inputs.rows import DUPLICATES, FORGOTTEN, refuse_malformed
from bigfair.signals.totals import MICROSECONDS_PER_HOUR
from bigfair.store.forgotten import Forgotten
from bigfair.store.manifest import Account, SourceLog
from bigfair.store.tables import REJECTED

# What a reader makes of each row. Ids stay joined by spaces (`N1 N2`, or `N1-0 N2-1` with labels)
# until they are written, since Spark moves one string far faster than a list of forty.
LOG_ROWS = pa.schema(
    {
        "split": pa.string(),
        "file": pa.string(),
        "line": pa.int64(),
        "source_row": pa.int64(),
        "impression_id": pa.string(),
        "user_id": pa.string(),
        "time": pa.int64(),
        "history": pa.string(),
        "candidates": pa.string(),
        "earlier_clicks": pa.int32(),  # those that `history` has been cut by already
        "labelled": pa.bool_(),
        "shown": pa.bool_(),
        "reason": pa.string(),
        "content": pa.string(),
        "segments": pa.string(),
        "page": pa.string(),
    }
)

NEVER_SHOWN = "impressions that nobody was shown, which count as no views"
_REMEDY = "Nothing is published. Mend the logs, or publish them as they are without --check."


@dataclass(frozen=True)
class SplitLog:
    name: str
    digest: str
    labelled: bool
    news: Articles
    read: Callable[[SparkSession], DataFrame]  # of `LOG_ROWS`

    def identity(self) -> str:
        """By content, so that the same files in another place count as the same input."""
        columns = self.news.table.select(["news_id", "title", "category"]).columns
        rows = pc.binary_join_element_wise(*columns, "\t", null_handling="replace")
        return f"log {self.digest}, news " + f"{int(hash_text(rows).sum()):016x}"[:12]


def build_from_logs(job: Job, source: str, logs: Mapping[str, SplitLog]) -> DatasetResult:
    _check_labels(logs)
    job.settle({"source": source} | {split: log.identity() for split, log in logs.items()})
    if job.previous and not job.adds_segments:
        sound_alarm(findings_in(job.earlier_parts, None), job.options.check, _REMEDY)
        return job.keep()
    rows = reduce(DataFrame.unionByName, (log.read(job.spark) for log in logs.values()))
    articles = _merged_news([log.news for log in logs.values()], job.ledger.noted)
    note("Reading the logs")
    rows = _mark_duplicates(_mark_forgotten(rows, Forgotten.read(job.location)))
    whole = _account(job, logs, rows := persisted(job.cleanup, rows))
    sound = rows.where(F.col("reason").isNull() & ~F.col("duplicate"))
    unknown = []
    for split, log in logs.items():
        own = sound.where(F.col("split") == split).select("history", "candidates", "labelled")
        unknown += unknown_ids(log.name, own, _news_ids_in, log.news)
    news = index_news(articles, unknown, None)
    if "valid" not in logs:
        sound = _hold_out_latest_tenth(sound)
        del whole["train"]
    sound = sound.drop("file", "line", "reason", "content", "duplicate")
    parts = job.writer.write(sound, partial(_indexed, news["news_id"].combine_chunks()), news)
    job.ledger.noted[NEVER_SHOWN] = sum(part.impressions.rows for part in parts if not part.shown)
    sound_alarm(findings_in(parts, None), job.options.check, _REMEDY)
    return job.publish(news, parts, whole)


def _check_labels(logs: Mapping[str, SplitLog]) -> None:
    for split, log in logs.items():
        if split != "test" and not log.labelled:
            raise InputError(
                f"{log.name} has no labels, so it cannot be --{split}. Only --test may lack them."
            )
        if split != "train" and log.digest == logs["train"].digest:
            warn(f"--{split} is the same file as --train, so its results will flatter the model.")
    if not logs["test"].labelled:
        warn(f"{logs['test'].name} has no labels: the test split can be scored but not evaluated.")


def _merged_news(files: list[Articles], noted: Counter[str]) -> Articles:
    """All articles of several files, which must agree on what their shared ids mean."""
    first, *others = {id(each): each for each in files}.values()
    merged = first.table
    for other in others:
        ids = other.table["news_id"]
        differs = pc.not_equal(first_rows(merged, ids)["title"], other.table["title"])
        changed, shared = pc.sum(differs, min_count=0).as_py(), pc.count(differs).as_py()
        if 2 * changed > shared:
            raise InputError(
                f"{other.name}: {changed / shared:.0%} of the ids that it shares with {first.name} "
                f"have another title there (such as {ids.filter(differs)[0]}).\nMIND's demo, small and "
                "large editions number their articles differently. Take all splits from one edition."
            )
        noted[OTHER_TITLES] += changed
        merged = pa.concat_tables([merged, other.table])  # in which the first row of an id holds
    return replace(first, table=merged)


def _mark_forgotten(rows: DataFrame, forgotten: Forgotten) -> DataFrame:
    def mark(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            theirs = forgotten.among(batch["user_id"]) | forgotten.named_in(batch["content"])
            reasons = pc.if_else(theirs, FORGOTTEN, batch["reason"])
            yield batch.set_column(LOG_ROWS.get_field_index("reason"), "reason", reasons)

    return map_tables(rows.select(*LOG_ROWS.names), mark, LOG_ROWS) if forgotten else rows


def _mark_duplicates(rows: DataFrame) -> DataFrame:
    content = F.xxhash64("history", "candidates")
    copies = Window.partitionBy("split", "user_id", "time", "impression_id", content)
    repeated = F.row_number().over(copies.orderBy("source_row")) > 1
    # A log without labels is a leaderboard's, which wants every row back.
    repeated &= F.col("reason").isNull() & F.col("labelled")
    ids = F.coalesce("impression_id", F.col("source_row").cast("string"))
    return rows.withColumn("duplicate", repeated).withColumn("impression_id", ids)


def _account(job: Job, logs: Mapping[str, SplitLog], rows: DataFrame) -> dict[str, SourceLog]:
    totals: Counter[str] = Counter()
    last_rows: Counter[str] = Counter()
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    groups = rows.groupBy("split", "reason", "duplicate").agg(F.count("*"), F.max("source_row"))
    for split, reason, duplicate, count, last_row in groups.collect():
        last_rows[split] = max(last_rows[split], last_row)
        if reason == FORGOTTEN:
            job.ledger.noted[FORGOTTEN] += count
            continue
        totals[split] += count
        if reason:
            reasons[split][reason] += count
        elif duplicate:
            job.ledger.noted[DUPLICATES] += count
    for split, log in logs.items():
        if reasons[split]:
            rejected = rows.where((F.col("split") == split) & (F.col("reason") != FORGOTTEN))
            rejected, order = rejected.select(*REJECTED.names), ("file", "line", "content")
            first, most = rejected.orderBy(*order).head(1)[0].asDict(), job.ledger.max_rejected
            refuse_malformed(log.name, reasons[split], totals[split], first, most)
            in_order = rejected.repartition(1).sortWithinPartitions(*order)
            files = write_frame(in_order, job.location, "rejected", REJECTED)
            job.ledger.add(Account(rejected=reasons[split], rejected_files=files))
        if reasons[split].total() == totals[split]:
            raise InputError(f"{log.name} holds no sound impression. Check that it is the log.")
    return {split: SourceLog(name=log.name, rows=last_rows[split]) for split, log in logs.items()}


def _hold_out_latest_tenth(rows: DataFrame) -> DataFrame:
    """Find the exact boundary by its hour first, so that no task sorts the whole log."""
    training = F.col("split") == "train"
    hour = F.floor(F.col("time") / MICROSECONDS_PER_HOUR)
    by_hour = sorted(rows.where(training).groupBy(hour).count().collect(), reverse=True)
    latest = np.cumsum([count for _, count in by_hour])
    if latest[-1] < 2:
        raise InputError("--train holds one impression, too few to split. Give more, or --valid.")
    held_out = max(1, int(latest[-1]) // 10)
    index = int(np.searchsorted(latest, held_out))
    order = F.struct("time", "source_row")
    last_hour = rows.where(training & (hour == by_hour[index][0])).select(order.alias("key"))
    first = last_hour.orderBy("key").offset(int(latest[index]) - held_out).head(1)[0]["key"]
    boundary = F.struct(*(F.lit(v).cast("long").alias(k) for k, v in first.asDict().items()))
    split = F.when(training & (order >= boundary), "valid").otherwise(F.col("split"))
    return rows.withColumn("split", split)


def _words(texts: pa.ChunkedArray) -> pa.ListArray:
    texts = texts.combine_chunks()
    return pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), " ")


def _candidates(rows: pa.Table) -> tuple[pa.ListArray, pa.Array]:
    """Ids and labels of rows that all come from one log, so all have labels or none does."""
    words = _words(rows["candidates"])
    if not rows["labelled"][0].as_py():
        return words, pa.nulls(len(words), pa.list_(pa.int8()))
    ids = pc.binary_slice(words.values.view(pa.binary()), 0, -2).view(pa.string())
    clicks, in_lists = pc.ends_with(words.values, "1").cast(pa.int8()), pa.ListArray.from_arrays
    return in_lists(words.offsets, ids), in_lists(words.offsets, clicks)


def _news_ids_in(rows: pa.Table) -> pa.Array:
    return pa.concat_arrays([_words(rows["history"]).values, _candidates(rows)[0].values])


def _indexed(news_ids: pa.Array, rows: pa.Table) -> Impressions:
    def look_up(ids: pa.ListArray) -> Ragged:
        lengths = pc.list_value_length(ids).fill_null(0).to_numpy()
        return Ragged(pc.index_in(ids.flatten(), news_ids).to_numpy(), lengths)

    history = look_up(_words(rows["history"]))
    (candidates, labels) = _candidates(rows)
    clicks = history.lengths + rows["earlier_clicks"].to_numpy()
    return rows.append_column("history_length", [clicks]), history, look_up(candidates), labels
