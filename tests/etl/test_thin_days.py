"""A long log whose thin days share files must give all that it would give a day to a file."""

import random
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.etl.stats import dataset_stats
from bigfair.store import Dataset, tables
from bigfair.store.manifest import SPLITS
from bigfair.train.data.samples import days_to_train_on
from popularity_oracle import by_article, signals_at, views_of
from support import bigfair, contents_of, files_below, impressions_of, real_data
from traces import files_that_name, forget

START, DAYS, EMPTY_DAY, BUSY_DAY = datetime(2024, 1, 1, tzinfo=UTC), 131, 40, 90
TEST_DAYS, VALID_DAYS = 4, 3
IDS = [f"N{number}" for number in range(12)]


def generated():
    """Three impressions a day, some just before midnight, but for an empty day and a busy one."""
    chance, impressions = random.Random(0), []
    for day in range(DAYS):
        for _ in range({EMPTY_DAY: 0, BUSY_DAY: 1_024}.get(day, 3)):
            seconds = chance.choice([chance.randrange(86_400), 86_400 - chance.randrange(1, 900)])
            impressions.append(
                {
                    "impression_id": f"I{len(impressions)}",
                    "user_id": f"reader-{chance.randrange(400 if day == BUSY_DAY else 8)}",
                    "time": START + timedelta(day, seconds),
                    "device": chance.choice(["phone", "desktop"]),
                    "candidates": chance.sample(IDS, 3),
                    "labels": chance.sample([1, 0, 0], 3),
                }
            )
    return impressions


def day_of(row):
    return (row["time"] - START).days


def clicks_of(rows):
    return sorted((row["user_id"], row["candidates"][row["labels"].index(1)]) for row in rows)


@pytest.fixture(scope="module")
def build(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("thin")
    views = pd.DataFrame(generated()).explode(["candidates", "labels"])
    views = views.rename(columns={"candidates": "news_id", "labels": "clicked"})
    views.to_csv(folder / "events.csv", index=False)
    pd.DataFrame({"news_id": IDS, "title": "Pasta"}).to_csv(folder / "news.csv", index=False)

    def run(out, days=DAYS):
        return api.etl_events(
            events=folder / "events.csv",
            news=folder / "news.csv",
            out=folder / out,
            until=(START + timedelta(days)).date(),
            test_days=TEST_DAYS,
            valid_days=VALID_DAYS,
            accept_day="all",  # The busy day brings so many new readers that it would be left out.
            segment=["device"],
            tokenizer=[str(backbone)],
        )

    return run


@pytest.fixture(scope="module")
def whole(build):
    return build("whole")


def assert_packs_are_whole(dataset):
    """Or a row that the dataset has dropped would stay on disk."""
    files = {file for part in dataset.manifest.parts for file in part.files() if file.pack}
    assert files
    for pack in {file.pack for file in files}:
        stored = pq.read_metadata(dataset.location.local / pack.path).num_rows
        assert sum(file.rows for file in files if file.pack == pack) == stored


def test_thin_days_share_files_64_at_a_time_and_a_busy_day_has_its_own(whole):
    stored = [part.impressions.stored_path for part in whole.manifest.parts]
    assert sorted(map(stored.count, set(stored))) == [1, 1, 64, 64]
    assert len(files_below(whole.location.local)) < 60
    assert_packs_are_whole(whole)


def test_splits_histories_and_signals_equal_the_oracles(whole):
    logged = {row["impression_id"]: row for row in generated()}
    in_order = sorted(logged.values(), key=lambda row: row["time"])
    views = by_article(views_of(in_order))
    ends = [0, DAYS - TEST_DAYS - VALID_DAYS, DAYS - TEST_DAYS, DAYS]
    for split, first, end in zip(SPLITS, ends, ends[1:], strict=False):
        rows = impressions_of(whole, split)
        assert rows.keys() == {key for key, row in logged.items() if first <= day_of(row) < end}
        for key, row in rows.items():
            if day_of(row) == BUSY_DAY and not key.endswith("00"):
                continue
            assert all(row[name] == logged[key][name] for name in ("time", "candidates", "labels"))
            own = [each for each in in_order if each["user_id"] == row["user_id"]]
            history = [clicks_of([each])[0][1] for each in own if each["time"] < row["time"]]
            assert (row["history"], row["history_length"]) == (history[-50:], len(history))
            first_id = row["candidates"][0]
            expected = signals_at(row, first_id, views[first_id], timedelta(minutes=10))
            np.testing.assert_allclose(row["signals"][0], expected, rtol=1e-3, atol=1e-3)


def test_health_is_checked_by_the_day(whole):
    stats = dataset_stats(whole)
    volumes = {(datetime.fromisoformat(d["day"]).date(), d["impressions"]) for d in stats["days"]}
    assert volumes == set(
        pd.Series(row["time"].date() for row in generated()).value_counts().items()
    )
    odd = [each["day"] for each in stats["health"] if each["check"] == "volume"]
    assert odd == [str((START + timedelta(BUSY_DAY)).date())]


@pytest.mark.parametrize(("last_days", "refit"), [(None, False), (10, False), (70, True)])
def test_training_takes_exactly_its_days_in_few_row_groups(whole, last_days, refit):
    end = DAYS if refit else DAYS - TEST_DAYS - VALID_DAYS
    expected = [row for row in generated() if end - (last_days or end) <= day_of(row) < end]
    view = days_to_train_on(whole, SimpleNamespace(last_days=last_days, refit=refit))
    groups = [
        tables.read_beside(view.location, samples, signals, number).to_pylist()
        for samples, signals in view.samples_with_signals()
        for number in range(len(samples.group_sizes()))
    ]
    ids = whole.read_news()["news_id"].to_pylist()
    streamed = [row for group in groups for row in group]
    assert sorted((row["user_id"], ids[row["click"]]) for row in streamed) == clicks_of(expected)
    assert len(groups) <= 5 and view.samples().count_rows() == len(expected)
    by_day = (
        tables.read_beside(view.location, part.samples, part.sample_signals, 0).to_pylist()
        for part in view.parts("train")
    )
    assert streamed == [row for day in by_day for row in day]


def test_an_erased_reader_leaves_every_pack_and_all_else_stays(whole, tmp_path):
    folder = shutil.copytree(whole.location.local, tmp_path / "dataset")
    forget(["reader-3"], folder)
    after = Dataset.open(folder)
    assert files_that_name("reader-3", folder) == []
    assert_packs_are_whole(after)
    assert len(files_below(folder)) < 60
    for split in SPLITS:
        rows = impressions_of(whole, split).items()
        assert impressions_of(after, split) == {k: r for k, r in rows if r["user_id"] != "reader-3"}
        assert after.identity(split) == whole.identity(split)


@pytest.mark.slow
def test_updates_pack_their_days_and_end_with_all_that_one_build_gives(build, whole):
    """The second fills a pack, and the third replaces days in it, which were still open."""
    first = build("nightly", days=60)
    assert not any(part.impressions.pack for part in first.manifest.parts)
    published = files_below(first.location.local)
    for days in (65, 66, 129, DAYS):
        nightly = build("nightly", days)
        assert_packs_are_whole(nightly)
        assert [part.day for part in nightly.parts("test")] == [
            (START + timedelta(day)).date() for day in range(days - TEST_DAYS, days)
        ]
    now = files_below(first.location.local)
    assert [path for path in published if now[path] != published[path]] == ["manifest.json"]

    bigfair("etl", "prune", nightly.location, "--keep", 1)
    assert len(files_below(nightly.location.local)) < 60
    assert contents_of(nightly) == contents_of(whole)
    assert nightly.identity(*SPLITS) == whole.identity(*SPLITS)


@pytest.mark.slow
def test_twelve_years_of_reviews_take_few_files(backbone, tmp_path):
    folder = real_data("amazon-beauty")
    logs = ["--events", folder / "events.parquet", "--news", folder / "news.parquet"]
    days = ["--test-days", 70, "--valid-days", 60]
    bigfair("etl", "events", *logs, *days, "--tokenizer", backbone, "--out", tmp_path / "out")
    dataset = Dataset.open(tmp_path / "out")
    assert len(dataset.location.files()) <= 1_000
    assert dataset.samples().count_rows() == 161_097
    assert dataset.impressions("test").count_rows() == 19_511
