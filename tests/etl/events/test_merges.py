"""Readers who were merged in a service: A into B, and after that the visitor V into A."""

from datetime import date

import pyarrow as pa
import pytest

from bigfair import api
from bigfair.core.spark import spark_session
from bigfair.etl.events.assembly import Merges
from bigfair.store.location import Location
from bigfair.store.service import EVENTS, MERGES, ServiceLog
from event_tasks import opened
from support import ROOT, impressions_of

START, HOUR = 1_709_251_200 * 10**6, 3_600 * 10**6
TOKENIZER = ROOT / "tests/stored/3/runs/plm-nr"


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "news.csv").write_text("news_id,title\n" + "".join(f"{n},Pasta\n" for n in "abcxy"))
    log = ServiceLog(Location.of("log"))
    for day, clicks in enumerate([{"V": "a", "A": "b"}, {}, {}, {"V": "c"}]):
        add_day(log, day, clicks)
    merge(log, 82, "A", "B")
    merge(log, 92, "V", "A")
    return log


def add_day(log, day, clicks):
    rows = [
        {"time": START + (24 * day + 5) * HOUR, "user_id": user, "impression_id": f"{user}{day}"}
        | {"news_id": news_id, "clicked": news_id == click}
        for user, click in (clicks | {"other": "x"}).items()
        for news_id in (click, "y")
    ]
    log.add_events(f"{day}-a", date(2024, 3, day + 1), pa.Table.from_pylist(rows, EVENTS))


def merge(log, hour, visitor, account):
    log.add_merges(f"{hour}-a", pa.table([[START + hour * HOUR], [visitor], [account]], MERGES))


def test_a_stored_row_follows_only_the_merges_that_are_new(log):
    _, logs, _ = opened("log/events", "news.csv", tokenizer=TOKENIZER)
    stored = Merges(logs, []).write()
    merge(log, 99, "A", "C")
    merge(log, 70, "W", "A")  # which comes late, and so leads on to B
    rows = [("W", START, True), ("A", START, True), ("A", START, False), ("V", START, False)]
    frame = spark_session().createDataFrame(rows, "user_id string, time long, stored boolean")
    moved = Merges(logs, stored).applied_to(frame, 0).select("stored", "user_id").collect()
    assert sorted(map(tuple, moved)) == [(False, "B"), (False, "C"), (True, "B"), (True, "C")]


@pytest.mark.slow
def test_a_visitors_clicks_stay_with_their_account_on_the_next_night(log):
    options = {"test_days": 1, "accept_day": "all", "tokenizer": TOKENIZER}
    api.etl_events("log/events", "news.csv", "out", **options)
    add_day(log, 4, {"A": "x", "B": "x"})
    options["time_format"] = "%d.%m.%Y"  # A stored dataset may gain a spelling.
    rows = impressions_of(api.etl_events("log/events", "news.csv", "out", **options), "test")
    assert (rows["A4"]["history"], rows["B4"]["history"]) == (["a", "c"], ["b"])
