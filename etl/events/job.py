"""`etl events`: read what is new, assemble impressions, add histories, and roll the splits."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.console import note, warn
from bigfair.core.ragged import Ragged
from bigfair.core.spark import persisted
from bigfair.etl.events import clicks_only, intake
from bigfair.etl.events.assembly import (
    CLICK,
    HISTORIES,
    IMPRESSION,
    SNAPSHOT,
    Assembler,
    Merges,
    with_histories,
)
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.logs import Logs
from bigfair.etl.health import days_of, end_without_strays, simulation_caveats
from bigfair.etl.job import Job, etl_job
from bigfair.etl.news import index_news, unknown_ids
from bigfair.etl.options import EventsOptions
from bigfair.etl.parts import Impressions, Unpack, write_frame
from bigfair.etl.stats import DatasetResult
from bigfair.events.impressions import LONGEST_PAUSE
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import Dataset, migrations
from bigfair.store.manifest import Account, Ingestion, Part, day_text

_NOTHING_YET = Ingestion(
    end=0,
    settled=0,
    sources={},
    days={},
    late_rows=0,
    histories=[],
    open_events=[],
    current_news={},
)


def ingest_events(options: EventsOptions) -> DatasetResult:
    """Build the dataset, or bring it up to date."""
    tables = options.events, options.clicks, options.news
    paths = [each for each in tables if not isinstance(each, DataFrame)]
    with etl_job(options.out, options, paths) as job:
        earlier, calendar = job.previous, Calendar(options, job.previous)
        logs = Logs(options, job, known := _stored_news(job))
        inputs = {"source": "events", **calendar.settings, **logs.settings(), "seed": options.seed}
        in_effect = logs.in_effect(earlier.settings) if earlier else {}
        job.settle(inputs, **in_effect, **calendar.split_sizes)
        before = _where_it_left_off(logs, calendar.today)
        calendar.refuse_going_back(job.location, before.end)
        logs.refuse_if_hopeless(job.ledger.max_rejected)

        stamps = intake.files_to_read(logs, calendar, before)
        is_unchanged = not (stamps or job.adds_segments) and known and logs.news.equals(known)
        if earlier and is_unchanged and calendar.keeps_splits(earlier, before):
            return job.keep()
        fragments, read = intake.take_in(logs, calendar, before, stamps)
        titled = replace(logs.articles, table=logs.news.filter(logs.news["title"].is_valid()))
        fresh = fragments.where("not stored").select("news_ids")
        # On a later night the table is known to be the right one, and may only be behind.
        unknown = unknown_ids(logs.events.name, fresh, intake.news_ids_in, titled, not earlier)
        logs.news = index_news(logs.articles, unknown, known)

        parts, after = _rebuild_open_days(logs, calendar, read, fragments, options.seed)
        calendar.count_rows(job.ledger, after)
        parts = calendar.check_and_split(parts, after, job.earlier_parts)
        if logs.clicks_only:
            job.ledger.caveats.append(clicks_only.CAVEAT)
            job.ledger.noted[clicks_only.REREADS] = sum(part.rereads for part in parts)
        if not isinstance(options.events, DataFrame):
            job.ledger.caveats += simulation_caveats(options.events)
        return job.publish(logs.news, parts, after)


def _stored_news(job: Job) -> pa.Table | None:
    if not job.previous:
        return None
    stored, news = job.previous.ingestion, Dataset(job.location, job.previous).read_news()
    return migrations.news_with_whole_ids(news) if stored and stored.is_of_format_1 else news


def _where_it_left_off(logs: Logs, today: int) -> Ingestion:
    """A dataset of format 1 that a stray event had moved on goes back to its last regular day."""
    if not (stored := logs.job.previous and logs.job.previous.ingestion):
        return _NOTHING_YET
    if not stored.is_of_format_1:
        return stored
    volumes = {day.number: day.impressions for day in days_of(logs.job.earlier_parts)}
    if (end := end_without_strays({stored.end - 1: 0} | volumes, 0, today)) >= stored.settled:
        return stored
    warn(
        f"a stray event of {day_text(stored.end - 1)} had moved this dataset's splits. It goes "
        f"back to {day_text(end - 1)}, and takes in the days since from the files that are given."
    )
    return Ingestion(**migrations.ingestion_reopened(end, stored.model_dump(), logs.stamps()))


def _rebuild_open_days(
    logs: Logs, calendar: Calendar, before: Ingestion, fragments: DataFrame, seed: int
) -> tuple[list[Part], Ingestion]:
    """Those from the last run's first unsettled one. `before` has tonight's sources already."""
    job = logs.job
    kind = F.col("kind")
    end = calendar.end(before)
    settled = max(end - calendar.late_days, before.settled)
    began, settled_at = (day * MICROSECONDS_PER_DAY for day in (before.settled, settled))
    merges = Merges(logs, before.merges)
    fragments = fragments.where(F.col("time") < end * MICROSECONDS_PER_DAY)
    fragments = merges.applied_to(fragments, began - LONGEST_PAUSE).drop("until")

    timeline = persisted(job.cleanup, Assembler(logs, before, calendar.since).timeline(fragments))
    accounts = _accounts(job, logs.events.name, timeline)
    current = {}
    unpack: Unpack = _as_logged
    if logs.clicks_only:
        clicks = timeline.where(kind == CLICK)
        current = before.current_news | clicks_only.write_current_news(clicks, job.location)
        unpack = clicks_only.NonClickSampler(job.location, current, seed).impressions

    note("Following histories")
    earlier = intake.read_stored(job, before.histories, HISTORIES).withColumn("time", F.lit(began))
    # A stored history has no times, so a visitor's comes after their account's own.
    earlier = merges.applied_to(earlier, began).withColumnRenamed("until", "id_order")
    followed = persisted(job.cleanup, with_histories(timeline, earlier, settled_at))
    snapshot = followed.where(kind == SNAPSHOT)
    histories = write_frame(snapshot, job.location, "ingestion/histories", HISTORIES)

    # Every day gets samples, since today's test day is a training day next week.
    impressions = followed.where(kind == IMPRESSION).withColumns(
        {"split": F.lit("train"), "shown": F.lit(True), "source_row": F.col("time")}
    )
    parts = [part for part in job.earlier_parts if part.day_number < before.settled]
    parts += job.writer.write(impressions, unpack, logs.news)
    still_open = fragments.where(F.col("time") >= settled_at - LONGEST_PAUSE)
    return parts, Ingestion(
        end=end,
        due=calendar.due(end),
        settled=settled,
        sources=before.sources,
        days={day: own for day, own in before.days.items() if day < before.settled} | accounts,
        late_rows=before.late_rows,
        histories=histories,
        open_events=intake.keep_open(still_open, job.location),
        current_news={d: f for d, f in current.items() if d >= settled - clicks_only.CURRENT_DAYS},
        merges=merges.write(),
    )


def _accounts(job: Job, log_name: str, timeline: DataFrame) -> dict[int, Account]:
    accounts: dict[int, Account] = defaultdict(Account)
    for time, text in sorted(timeline.select("time", "account").dropna().collect()):
        accounts[time // MICROSECONDS_PER_DAY] += Account.model_validate_json(text)
    if (whole := sum(accounts.values(), Account())).rejected:
        job.ledger.check(log_name, whole, timeline.where(F.col("kind") == IMPRESSION).count())
    return dict(accounts)


def _as_logged(rows: pa.Table) -> Impressions:
    history, shown = (Ragged.from_bytes(rows[n], np.int32) for n in ("history", "candidates"))
    return rows, history, shown, Ragged.from_bytes(rows["labels"], np.int8).to_arrow()
