"""`etl events` against a brute-force reading of the same logs."""

import csv
import random
from collections import namedtuple
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.core.spark import spark_session
from bigfair.store import Dataset
from grids import slow
from measure import measure
from support import BIN, bigfair, contents_of, impressions_of, refused

Event = namedtuple("Event", ["user_id", "impression_id", "time", "news_id", "clicked"])
START = datetime(2024, 3, 1, tzinfo=UTC)
IDS = ["007", "7", *(f"N{number}" for number in range(28))]
DAYS = 6


def generated(seed):
    """Shuffled events with many ties and repeats. One reader is heavy, and some are logged out."""
    chance, events = random.Random(seed), []
    for number in range(400):
        user = chance.choice(["", "guest", *["heavy"] * 8, *(f"U{n}" for n in range(12))])
        time = START + timedelta(hours=3 * chance.randrange(8 * DAYS))
        shown = chance.sample([*IDS, "GONE"], chance.randint(1, 6))
        events += [Event(user, f"I{number}", time, n, int(chance.random() < 0.3)) for n in shown]
    events += chance.sample(events, 100)
    chance.shuffle(events)
    return events


def write(file, events, columns=Event._fields):
    file.parent.mkdir(exist_ok=True)
    with file.open("w", newline="") as text:
        csv.writer(text).writerows([columns, *([getattr(e, c) for c in columns] for e in events)])
    return file


def user_of(event):
    return None if event.user_id in ("", "guest") else event.user_id


def history_before(clicks, user, time):
    earlier = sorted(
        (c.time, c.news_id) for c in clicks if user and user_of(c) == user and c.time < time
    )
    return {
        "history": [news for _, news in earlier][-50:],
        "history_length": len(earlier),
        "cold": len(earlier) <= 5,
    }


def expected_impressions(events, since=START):
    events = list(dict.fromkeys(events))
    clicks, impressions = [event for event in events if event.clicked], {}
    for event in events:
        if event.time >= since:
            user, empty = user_of(event), {"candidates": [], "labels": []}
            past = history_before(clicks, user, event.time)
            row = impressions.setdefault(event.impression_id, {"user_id": user, **past, **empty})
            row["time"] = event.time
            row["candidates"].append(event.news_id)
            row["labels"].append(event.clicked)
    return impressions


def stored_impressions(dataset):
    return {
        key: {
            name: value
            for name, value in row.items()
            if name not in ("impression_id", "source_row", "signals", "counted", "recent")
        }
        for split in ("train", "valid", "test")
        for key, row in impressions_of(dataset, split).items()
    }


@pytest.fixture(scope="module")
def build(tmp_path_factory, backbone):
    news = tmp_path_factory.mktemp("news") / "news.csv"
    news.write_text("news_id,title\n" + "".join(f"{each},Pasta {each}\n" for each in IDS))
    # Small batches, so that users and impressions straddle them.
    spark_session().conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 37)

    def run(events, out, news=news, **options):
        usual = {"test_days": 1, "anonymous": "guest", "tokenizer": [str(backbone)]}
        return api.etl_events(events, news, out, **usual | options)

    run.command = ["etl", "events", "--news", news, "--tokenizer", backbone, "--test-days", 1]
    yield run
    spark_session().conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_every_impression_equals_the_oracles(build, tmp_path, seed):
    events, since = generated(seed), START + timedelta(1)
    log = write(tmp_path / "log.csv", [*events, Event("U1", "I1", "soon", "N1", 1)])
    dataset = build(log, tmp_path / "out", since=since.date())
    assert dataset.rejected().to_table()["line"].to_pylist() == [len(events) + 2]
    expected = expected_impressions(events, since)
    assert stored_impressions(dataset) == expected
    assert max(row["history_length"] for row in expected.values()) > 100

    stats, splits = contents_of(dataset)
    days = {name: {row["time"].day for row in rows.values()} for name, rows in splits.items()}
    assert days == {"train": {2, 3, 4}, "valid": {5}, "test": {6}}
    users = [row["user_id"] for row in expected.values()]
    assert stats["all"]["anonymous_impressions"] == users.count(None) > 0
    assert stats["all"]["users"] == len(set(users)) - 1
    early = sum(event.time < since for event in events)
    assert stats["noted"]["rows before --since, which feed histories only"] == early


@pytest.mark.slow
def test_day_by_day_runs_equal_one_run_and_take_in_late_events(build, tmp_path):
    events, logs = generated(1), tmp_path / "logs"
    # Some events come two nights late, and some are delivered again.
    arrivals = [(e.time.day + 2 * (e.impression_id.endswith("7")), e) for e in events]
    arrivals += [(e.time.day + 1, e) for e in events[:50]]
    arrivals = [(min(max(night, 4), DAYS), event) for night, event in arrivals]
    versions = []
    for night in range(4, DAYS + 1):
        file = write(logs / f"{night}.csv", [event for n, event in arrivals if n == night])
        # On the last night, the earlier files are out of reach.
        given = file if night == DAYS else logs
        versions.append(build(given, tmp_path / "nightly", until=date(2024, 3, night + 1)))
    whole = build(logs, tmp_path / "whole")
    assert contents_of(versions[-1]) == contents_of(whole)
    assert contents_of(whole)[0]["noted"]["exact duplicates, counted once"] == 150

    first, last = versions[0], versions[-1]
    assert first.news().to_table() == last.news().to_table()
    assert last.manifest.parts[0].impressions == first.manifest.parts[0].impressions
    assert {row["time"].day for row in impressions_of(first, "test").values()} == {4}
    assert build(logs / f"{DAYS}.csv", tmp_path / "nightly").manifest.version == 3

    write(logs / "stale.csv", [Event("U1", "X", START, "N1", 1)])
    stats, splits = contents_of(build(logs, tmp_path / "nightly"))
    assert splits == contents_of(whole)[1]
    assert stats["noted"]["rows that came after their day was settled, left out"] == 1

    assert "Removed 2 versions" in bigfair("etl", "prune", tmp_path / "nightly", "--keep", 2).out
    assert contents_of(Dataset.open(tmp_path / "nightly", 3)) == contents_of(whole)
    assert not (first.location / first.parts("test")[0].impressions.path).is_file()


@pytest.mark.slow
def test_a_growing_file_and_new_articles_keep_the_indexes(build, tmp_path):
    events = generated(2)
    events.append(Event("U1", "late", START + timedelta(DAYS - 1), "000-sorts-first", 1))
    log, news = tmp_path / "log.csv", tmp_path / "news.jsonl"
    before = build(write(log, [e for e in events if e.time.day < DAYS]), tmp_path / "out")
    news.write_text('{"news_id": "GONE", "title": "Back"}\n')
    after = build(write(log, events), tmp_path / "out", news=news)
    assert stored_impressions(after) == expected_impressions(events)
    assert after.manifest.noted["exact duplicates, counted once"] == 100
    old, new = (each.news().to_table().to_pydict() for each in (before, after))
    assert new["news_id"] == [*old["news_id"], "000-sorts-first"]
    assert new["title"] == [*(title or "Back" for title in old["title"]), None]


@pytest.mark.slow
def test_dataframes_with_a_click_log_and_no_impression_ids(build, tmp_path):
    """Clicks come a minute after their views, and `when` is a real timestamp."""
    shown = {(user_of(e), e.time, e.news_id): e for e in generated(3) if user_of(e)}
    views = [
        e._replace(impression_id=f"{e.user_id}@{e.time.timestamp():.0f}000000")
        for e in shown.values()
    ]
    clicks = [e._replace(time=e.time + timedelta(minutes=1)) for e in views if e.clicked]
    clicks.append(Event("U1", "", START + timedelta(hours=1), "PUSHED", 1))
    spark = spark_session()
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        frames = [
            spark.createDataFrame(
                [(e.user_id, e.time, e.news_id) for e in rows],
                "uid string, when timestamp, news_id string",
            )
            for rows in (views, clicks)
        ]
        news = spark.createDataFrame([(each, "Pasta") for each in IDS], ["news_id", "title"])
        columns = {"user_id": "uid", "time": "when"}
        dataset = build(frames[0], tmp_path / "out", news, clicks=frames[1], column=columns)
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    expected = expected_impressions(views)
    for row in expected.values():
        row.update(history_before(clicks, row["user_id"], row["time"]))
    assert stored_impressions(dataset) == expected
    assert (
        dataset.manifest.noted["clicks on nothing that was shown, which feed histories only"] == 1
    )


@pytest.mark.slow
def test_one_typed_log_equals_a_log_of_views_and_one_of_clicks(build, tmp_path):
    """It is a DataFrame with a nested field, and has other events, some about no article."""
    views = [e._replace(impression_id="") for e in dict.fromkeys(generated(5)) if user_of(e)]
    clicks = [e._replace(time=e.time + timedelta(minutes=1)) for e in views if e.clicked]
    others = [e._replace(news_id=None) for e in views[:7]]
    typed = {"Shown": views + others, "tap": clicks, "scroll": views[:9]}
    rows = [(e.user_id, e.time, (e.news_id,), kind) for kind, some in typed.items() for e in some]
    schema = "user_id string, time timestamp, page struct<id: string>, event string"
    frame = spark_session().createDataFrame(sorted(rows, key=lambda row: row[:2]), schema)
    meaning = {"view_event": "shown", "click_event": "TAP", "column": {"news_id": "page.id"}}
    one = build(frame, tmp_path / "one", **meaning)

    columns = ["user_id", "news_id", "time"]
    logs = [write(tmp_path / name, some, columns) for name, some in (("v", views), ("c", clicks))]
    assert stored_impressions(one) == stored_impressions(
        build(logs[0], tmp_path / "two", clicks=logs[1])
    )
    assert one.manifest.noted["events of another type (scroll), left out"] == 9
    assert one.manifest.noted["events about no article, left out"] == 7


@pytest.mark.slow
def test_a_log_of_clicks_gets_non_clicks_that_were_current(build, tmp_path):
    clicks = [e._replace(impression_id="") for e in generated(4) if e.clicked and user_of(e)]
    clicks.append(Event("U1", "", START - timedelta(9), "FADED", 1))
    clicks.append(Event("U1", "", START + timedelta(DAYS, hours=-1), "FUTURE", 1))
    log = write(tmp_path / "log.csv", clicks, ["user_id", "news_id", "time"])
    dataset = build(log, tmp_path / "whole")
    rows, clicks = list(stored_impressions(dataset).values()), set(clicks)
    assert clicks == {
        Event(r["user_id"], "", r["time"], r["candidates"][r["labels"].index(1)], 1) for r in rows
    }
    assert len(rows) == len(clicks)
    for row in rows:
        user, time = row["user_id"], row["time"]
        assert history_before(clicks, user, time).items() <= row.items()
        drawn = [
            news for news, label in zip(row["candidates"], row["labels"], strict=True) if not label
        ]
        current = {c.news_id for c in clicks if c.time < time} - {"FADED"}
        own = {c.news_id for c in clicks if (c.user_id, c.time) == (user, time)}
        assert len(set(drawn)) == len(drawn) == len(row["labels"]) - 1
        assert set(drawn) <= current - own - set(row["history"])
    assert len({row["labels"].index(1) for row in rows}) == 21
    assert "sampled" in bigfair("stats", tmp_path / "whole").out
    # No drawn non-click is one of the reader's own clicks, so counting those would give labels away.
    signals = [s for row in contents_of(dataset)[1]["train"].values() for s in row["signals"]]
    assert [any(column) for column in zip(*signals, strict=True)] == [True] * 7 + [False] * 2

    build(log, tmp_path / "nightly", until="2024-03-05")
    assert contents_of(build(log, tmp_path / "nightly")) == contents_of(dataset)


@pytest.mark.parametrize(
    ("header", "time", "flags", "cause"),
    [
        ("uid,news_id,time,clicked", "2024-03-01", [], "--column user_id=NAME"),
        ("user_id,news_id,time,is_click", "2024-03-01", [], "--column clicked=is_click"),
        (
            "user_id,news_id,time,y",
            "2024-03-01",
            ["--column", "clicked=z"],
            "has a column z",
        ),
        ("user_id,news_id,time,clicked", "01/03/2024 10:00", [], "--time-format"),
        ("user_id,news_id,time,clicked", "2024-03-01", ["--column", "user=x"], "The roles are"),
        ("user_id,news_id,time,clicked", "2024-03-01", ["--time-format", "dd/MM"], "strptime"),
        ("user_id,news_id,time,clicked", "2024-03-01", ["--until", "1.3.24"], "Give a UTC day"),
        ("user_id,news_id,time,clicked", "2024-03-01", ["--until", "2024-02-01"], "no event lies"),
        slow("user_id,news_id,time,clicked", "2024-03-01", [], "no day to train on"),
    ],
)
def test_a_wrong_table_or_option_is_named(build, tmp_path, header, time, flags, cause):
    (tmp_path / "log.csv").write_text(f"{header}\n" + f"U1,N1,{time},1\nU1,N2,{time},0\n" * 50)
    command = [*build.command, "--events", tmp_path / "log.csv", "--out", tmp_path / "out"]
    assert cause in refused(*command, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_bot_with_a_million_clicks_is_one_more_reader(backbone, tmp_path):
    clicks, shown = 1_000_000, 10
    impression, place = np.divmod(np.arange(clicks * shown), shown)
    columns = {"user_id": np.zeros_like(place), "news_id": (impression + place) % 1000}
    columns |= {"time": int(START.timestamp()) * 1000 + 259 * impression, "clicked": place == 0}
    pq.write_table(pa.table(columns), tmp_path / "bot.parquet")
    pq.write_table(
        pa.table({"news_id": range(1000), "title": ["Pasta"] * 1000}), tmp_path / "news.parquet"
    )
    tables = ["--events", tmp_path / "bot.parquet", "--news", tmp_path / "news.parquet"]
    flags = ["--test-days", 1, "--tokenizer", backbone, "--out", tmp_path / "out"]
    cost = measure(BIN / "bigfair", "etl", "events", *tables, *flags)
    print(cost)
    assert cost.all_gb < 4
    dataset = Dataset.open(tmp_path / "out")
    [last] = dataset.impressions("test").to_table().sort_by("time")[-1:].to_pylist()
    ids = dataset.news().to_table()["news_id"].to_pylist()
    assert last["history_length"] == clicks - 1
    assert [ids[index] for index in last["history"]] == [str(n) for n in range(949, 999)]
