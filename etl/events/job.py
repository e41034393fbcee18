"""`etl events`: read what is new, assemble impressions, add histories, and roll the splits."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.console import note, warn
from bigfair.core.ragged import Ragged
from bigfair.core.spark import persisted
from bigfair.etl.events import non_clicks
from bigfair.etl.events.assembly import (
    CLICK,
    HISTORIES,
    IMPRESSION,
    SNAPSHOT,
    Assembler,
    with_histories,
)
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.fragments import FRAGMENTS, news_ids_in
from bigfair.etl.events.intake import (
    Intake,
    files_for_a_new_segment,
    files_to_read,
    read_frame,
    rows_by_day,
    take_in,
    write_frame,
)
from bigfair.etl.events.logs import Logs, read_news
from bigfair.etl.events.merges import known_merges, with_accounts
from bigfair.etl.health import days_of, end_without_strays, simulation_caveats
from bigfair.etl.job import Job, etl_job
from bigfair.etl.options import EventsOptions
from bigfair.etl.stats import DatasetResult
from bigfair.etl.writing.context import first_position
from bigfair.etl.writing.news import index_news, unknown_ids
from bigfair.etl.writing.parts import impression_table, write_parts
from bigfair.events.impressions import LONGEST_PAUSE
from bigfair.inputs.roles import refuse_absent
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store import Dataset, migrations
from bigfair.store.manifest import Account, Ingestion, Part, day_text
from bigfair.store.tables import DataFile, write_table

_OF_POSITIONS = ("positions", "shuffled")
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
        earlier, calendar = job.previous, Calendar.of(options, job.previous)
        news, articles = read_news(options, job, known := _stored_news(job))
        all_news = index_news(articles.articles, [], known)
        logs = Logs.of(options, job, news, all_news["news_id"].combine_chunks())
        refuse_absent(options.segments, logs.events.headers(), "--segment")
        settings = calendar.settings() | logs.settings()
        inputs = {"source": "events", **settings, "seed": options.seed}
        if earlier:
            in_effect = logs.in_effect(earlier.settings) | calendar.split_sizes
            job.refuse_other_settings(inputs, in_effect)
        before = _where_it_left_off(job, logs, calendar.today)
        calendar.refuse_going_back(job.location, before.end)

        readers = logs.readers(job, calendar, before.settled)
        stamps = files_to_read(readers, before, calendar)
        if job.adds_segments:
            stamps |= files_for_a_new_segment(logs.events, before)
        is_unchanged = not (stamps or job.adds_segments) and known and all_news.equals(known)
        if earlier and is_unchanged and calendar.keeps_splits(earlier, before):
            return job.keep(earlier)
        with ExitStack() as cleanup:
            intake = take_in(job, readers, stamps, before, cleanup)
            titled = replace(articles, articles=all_news.filter(all_news["title"].is_valid()))
            # On a later night the table is known to be the right one, and may only be behind.
            fresh = intake.fresh.select("news_ids")
            unknown = unknown_ids(logs.events.name, fresh, news_ids_in, titled, strict=not earlier)
            all_news = index_news(articles.articles, unknown, known)
            days = _OpenDays(job, logs, calendar, before, options.seed, all_news)
            parts, after = days.process(intake, known_merges(job, before, options.events), cleanup)
        parts = calendar.check_and_split(parts, after, job.earlier_parts)
        if logs.clicks_only:
            job.ledger.caveats.append(non_clicks.CAVEAT)
            job.ledger.noted[non_clicks.REREADS] = sum(part.rereads for part in parts)
        if not isinstance(options.events, DataFrame):
            job.ledger.caveats += simulation_caveats(options.events)
        return job.publish(inputs, all_news, parts, after)


def _stored_news(job: Job) -> pa.Table | None:
    if not job.previous:
        return None
    stored, news = job.previous.ingestion, Dataset(job.location, job.previous).read_news()
    return migrations.news_with_whole_ids(news) if stored and stored.is_of_format_1 else news


def _where_it_left_off(job: Job, logs: Logs, today: int) -> Ingestion:
    """A dataset of format 1 that a stray event had moved on goes back to its last regular day."""
    stored = (job.previous and job.previous.ingestion) or _NOTHING_YET
    if not (job.previous and stored.is_of_format_1):
        return stored
    volumes = {day.number: day.impressions for day in days_of(job.earlier_parts)}
    if (end := end_without_strays({stored.end - 1: 0} | volumes, 0, today)) >= stored.settled:
        return stored
    warn(
        f"a stray event of {day_text(stored.end - 1)} had moved this dataset's splits. It goes "
        f"back to {day_text(end - 1)}, and takes in the days since from the files that are given."
    )
    present = [key for log in (logs.events, logs.clicks) if log for key in log.stamps()]
    return Ingestion(**migrations.ingestion_reopened(end, stored.model_dump(), present))


@dataclass(frozen=True)
class _OpenDays:
    """Works through the days from the last run's first unsettled one."""

    job: Job
    logs: Logs
    calendar: Calendar
    before: Ingestion
    seed: int
    news: pa.Table

    def process(
        self, intake: Intake, merges: pa.Table, cleanup: ExitStack
    ) -> tuple[list[Part], Ingestion]:
        job, before, kind = self.job, self.before, F.col("kind")
        volumes = rows_by_day(intake.sources)
        end = self.calendar.end(volumes, before.end)
        fragments = intake.fragments.where(F.col("time") < end * MICROSECONDS_PER_DAY)
        began = before.settled * MICROSECONDS_PER_DAY
        fragments = with_accounts(job, fragments, merges, began - LONGEST_PAUSE).drop("until")
        settled = max(end - self.calendar.late_days, before.settled)

        first = None if self.logs.clicks_only else first_position(intake.sources)
        if first == 0:
            note(f"{self.logs.events.name} counts positions from 0, so 1 is added to each.")

        note("Assembling impressions")
        assembler = Assembler(
            location=job.location,
            log_name=self.logs.events.name,
            view_gap=round(self.logs.gap * 10**6),
            longest_pause=0 if self.logs.clicks_only else LONGEST_PAUSE,
            first_day=before.settled,
            since=self.calendar.since or 0,
            first_position=first,
        )
        news_ids = self.news["news_id"].combine_chunks()
        timeline = persisted(cleanup, assembler.timeline(fragments, news_ids))
        days = self._accounts(timeline)
        current = {}
        if self.logs.clicks_only:
            clicks = timeline.where(kind == CLICK)
            current = before.current_news | non_clicks.write_current_news(clicks, job.location)

        note("Following histories")
        earlier = read_frame(job, before.histories, HISTORIES).withColumn("time", F.lit(began))
        # A stored history has no times, so a visitor's comes after their account's own.
        earlier = with_accounts(job, earlier, merges, began).withColumnRenamed("until", "id_order")
        snapshot_time = settled * MICROSECONDS_PER_DAY
        followed = persisted(cleanup, with_histories(timeline, earlier, snapshot_time))
        snapshot = followed.where(kind == SNAPSHOT)
        histories = write_frame(snapshot, job.location, "ingestion/histories", HISTORIES)

        note("Writing impressions and samples")
        parts = self._parts(followed.where(kind == IMPRESSION), current)
        still_open = fragments.where(F.col("time") >= snapshot_time - LONGEST_PAUSE)
        after = Ingestion(
            end=end,
            due=self.calendar.due(end),
            settled=settled,
            sources=intake.sources,
            days=days,
            late_rows=intake.late_rows,
            histories=histories,
            open_events=self._keep_open(still_open, has_positions=first is not None),
            current_news={
                d: f for d, f in current.items() if d >= settled - non_clicks.CURRENT_DAYS
            },
            merges=[write_table(job.location, "ingestion/merges", merges)] if len(merges) else [],
        )
        self.calendar.count_rows(job.ledger, after, volumes)
        return parts, after

    def _accounts(self, timeline: DataFrame) -> dict[int, Account]:
        fresh: dict[int, Account] = {}
        for time, text in sorted(timeline.select("time", "account").dropna().collect()):
            day = time // MICROSECONDS_PER_DAY
            fresh[day] = fresh.get(day, Account()) + Account.model_validate_json(text)
        if (account := sum(fresh.values(), Account())).rejected:
            impressions = timeline.where(F.col("kind") == IMPRESSION).count()
            total = impressions + sum(account.rejected.values())
            self.job.ledger.check_stored(self.logs.events.name, account, total)
        return {d: a for d, a in self.before.days.items() if d < self.before.settled} | fresh

    def _parts(self, impressions: DataFrame, current: Mapping[int, DataFile]) -> list[Part]:
        job, threshold = self.job, self.job.options.cold_threshold

        def as_logged(rows: pa.Table) -> pa.Table:
            history, shown = (
                Ragged.from_bytes(rows[n], np.int32) for n in ("history", "candidates")
            )
            labels = Ragged.from_bytes(rows["labels"], np.int8).to_arrow()
            lengths = rows["history_length"].to_numpy()
            table = impression_table(rows, history, lengths, shown, labels, threshold)
            for name in ("waits", *_OF_POSITIONS):
                table = table.append_column(name, rows[name])
            return table

        sampler = non_clicks.NonClickSampler(job.location, current, threshold, self.seed)
        # Every day gets samples, since today's test day is a training day next week.
        rows = impressions.withColumns(
            {"split": F.lit("train"), "shown": F.lit(True), "source_row": F.col("time")}
        )
        finish = sampler.impressions if self.logs.clicks_only else as_logged
        settled = [part for part in job.earlier_parts if part.day_number < self.before.settled]
        return settled + write_parts(rows, finish, job.location, self.news, job.segments)

    def _keep_open(self, fragments: DataFrame, has_positions: bool) -> list[DataFile]:
        """So that the next run does not depend on today's files still being there."""
        incidental = ("line", "segments", "page", *_OF_POSITIONS)
        content = [name for name in FRAGMENTS.names if name not in incidental]
        # A fragment of a file that was read again must not pile up night after night.
        again = fragments.where("superseded").alias("old")
        fresh = fragments.where("not superseded")
        same = [F.col(f"old.{name}").eqNullSafe(F.col(f"new.{name}")) for name in content]
        kept = fresh.union(again.join(fresh.alias("new"), same, "anti"))
        schema = pa.schema(f for f in FRAGMENTS if has_positions or f.name not in _OF_POSITIONS)
        return write_frame(kept, self.job.location, "ingestion/events", schema)
