"""What the ETL's tasks make of a log, in this process. Spark only sorts and moves their rows."""

import shlex
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Ragged
from bigfair.etl.events.assembly import IMPRESSION, Assembler
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.events.intake import FragmentReader, news_ids_in
from bigfair.etl.events.logs import Logs
from bigfair.etl.job import Job
from bigfair.etl.news import index_news
from bigfair.etl.options import EventsOptions
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource, Ingestion


@dataclass
class Assembled:
    logs: Logs
    news: pa.Table
    impressions: list  # in the order of time
    noted: Counter
    rejected: list

    @property
    def clicks(self):
        return sum(sum(row["labels"]) for row in self.impressions)

    @property
    def users(self):
        return {row["user_id"] for row in self.impressions}


def opened(events, news, column="", **options):
    """The job, the logs and their readers. It writes rejected rows to ./out."""
    options = EventsOptions(events, news, "out", column=shlex.split(column), **options)
    job = Job(Location.of("out"), options, None, None)
    logs, calendar = Logs(options, job, None), Calendar(options)
    logs.refuse_if_hopeless(job.ledger.max_rejected)
    readers = [(table, FragmentReader(logs, rules, calendar, 0)) for table, rules in logs.tables()]
    return job, logs, readers


def assembled(events, news="news.csv", column="", **options):
    job, logs, readers = opened(events, news, column, **options)
    read = pa.concat_tables(t for table, reader in readers for t in reader.read(0, table.batches()))
    sources = [EventSource.model_validate_json(r) for r in read["account"].drop_null().to_pylist()]
    read = read.filter(read["account"].is_null())
    catalogue = logs.news = index_news(logs.articles, news_ids_in(read).to_pylist(), None)
    ids = catalogue["news_id"].combine_chunks()

    read = read.append_column("superseded", pa.repeat(False, len(read)))
    strangers = pc.if_else(read["user_id"].is_null(), read["impression_id"], None)
    order = [(name, "ascending") for name in ("user_id", "stranger", "time", "line")]
    before = Ingestion.model_construct(settled=0, sources=dict(enumerate(sources)))
    arranged = read.append_column("stranger", strangers).sort_by(order)
    timeline = pa.concat_tables(Assembler(logs, before, 0).assemble([arranged]))

    days = map(Account.model_validate_json, timeline["account"].drop_null().to_pylist())
    for account in (*(each.account for each in sources), *days):
        job.ledger.add(account)
    rows = timeline.filter(pc.field("kind") == IMPRESSION).sort_by("time")
    impressions = rows.select(["user_id", "impression_id", "time", "page"]).to_pylist()
    for name, kind in (("candidates", np.int32), ("labels", np.int8), ("positions", np.int16)):
        for row, values in zip(impressions, Ragged.from_bytes(rows[name], kind), strict=True):
            row[name] = ids.take(values).to_pylist() if name == "candidates" else values.tolist()
    files = (tables.read_table(job.location, file) for file in job.ledger.files)
    rejected = [row for file in files for row in file.to_pylist()]
    return Assembled(logs, catalogue, impressions, +job.ledger.noted, rejected)
