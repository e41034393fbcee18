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
from bigfair.etl.events.fragments import news_ids_in
from bigfair.etl.events.logs import Logs, read_news
from bigfair.etl.job import Job
from bigfair.etl.options import EventsOptions
from bigfair.etl.writing.context import first_position
from bigfair.etl.writing.news import index_news
from bigfair.etl.writing.rejects import Ledger
from bigfair.events.impressions import LONGEST_PAUSE
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Account, EventSource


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
    """The articles, the logs and their readers. It writes rejected rows to ./out."""
    options = EventsOptions(events, news, "out", column=shlex.split(column), **options)
    out = Location.of("out")
    job = Job(out, options, None, None, Ledger(out, options.max_rejected))
    source, articles = read_news(options, job, None)
    logs = Logs.of(options, job, source, articles.ids)
    return job, articles, logs, logs.readers(job, Calendar.of(options), 0)


def assembled(events, news="news.csv", column="", **options):
    job, articles, logs, readers = opened(events, news, column, **options)
    read = pa.concat_tables(t for table, reader in readers for t in reader.read(0, table.batches()))
    sources = [EventSource.model_validate_json(r) for r in read["account"].drop_null().to_pylist()]
    read = read.filter(read["account"].is_null())
    catalogue = index_news(articles.articles, news_ids_in(read).to_pylist())
    ids = catalogue["news_id"].combine_chunks()

    read = read.append_column("superseded", pa.repeat(False, len(read)))
    strangers = pc.if_else(read["user_id"].is_null(), read["impression_id"], None)
    order = [(name, "ascending") for name in ("user_id", "stranger", "time", "line")]
    patience, first = (
        0 if logs.clicks_only else LONGEST_PAUSE,
        first_position(dict(enumerate(sources))),
    )
    assembler = Assembler(job.location, "log", round(logs.gap * 10**6), patience, 0, 0, first)
    arranged = read.append_column("stranger", strangers).sort_by(order)
    timeline = pa.concat_tables(assembler.assemble([arranged], ids))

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
