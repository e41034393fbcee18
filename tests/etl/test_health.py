"""The health checks and stray days: on counts made up here, and through the commands."""

import csv
import os
import random
import shutil
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from bigfair.core.errors import InputError
from bigfair.etl.events.calendar import Calendar
from bigfair.etl.health import end_without_strays, findings_in
from bigfair.etl.options import EventsOptions
from bigfair.store import Dataset
from bigfair.store.manifest import EPOCH, HealthCounts, Ingestion, Part
from bigfair.store.tables import DataFile
from bigfair.train.data.samples import days_to_train_on
from bigfair.train.settings import TrainSettings
from support import ROOT, bigfair, files_below, impressions_of, real_data

FIRST = (date(2024, 1, 1) - EPOCH).days
WEEK = (1.0, 1.1, 1.05, 1.0, 0.9, 0.5, 0.55)
USUAL = {"volume": 1, "rate": 0.05, "cold": 0.15, "candidates": 0.01, "history": 0.02, "leak": 0.03}


def day_of_counts(rng, day, size, **faults):
    shares = USUAL | faults
    rows = rng.poisson(size * WEEK[day % 7] * shares["volume"] * rng.lognormal(0, 0.08))
    clicks = rng.binomial(20 * rows, shares["rate"])
    file = DataFile(path="", rows=rows, group_rows=1)
    health = HealthCounts(
        candidates=20 * rows,
        untitled_candidates=rng.binomial(20 * rows, shares["candidates"]),
        history_ids=30 * rows,
        untitled_history_ids=rng.binomial(30 * rows, shares["history"]),
        clicks_in_history=rng.binomial(clicks, shares["leak"]),
        controls=rows,
        controls_in_history=rng.binomial(rows, 0.03),
    )
    counts = {
        "labelled": rows,
        "clicks": clicks,
        "cold_impressions": rng.binomial(rows, shares["cold"]),
    }
    counts |= {"anonymous_impressions": 0, "history_clicks": 30 * rows, "health": health}
    when = EPOCH + timedelta(FIRST + day)
    return Part(day=when, split="train", impressions=file, samples=file, **counts)


def found(seed, size, days=60, faults=None):
    """`faults` has the changed shares of some days."""
    rng = np.random.default_rng(seed)
    parts = [day_of_counts(rng, day, size, **(faults or {}).get(day, {})) for day in range(days)]
    ingestion = Ingestion.model_construct(end=FIRST + days, due=FIRST + days)
    findings = findings_in([part for part in parts if part.impressions.rows], ingestion)
    return [(each.day - FIRST, each.check) for each in findings]


@pytest.mark.parametrize("size", [40, 1_000, 1_000_000])
def test_sixty_days_with_a_weekly_rhythm_raise_no_alarm(size):
    assert [found(seed, size) for seed in range(20)] == [[]] * 20


@pytest.mark.parametrize("day", [3, 12, 42, 59])
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ({"volume": 0}, "no events"),
        ({"volume": 0.15}, "volume"),
        ({"volume": 8}, "volume"),
        ({"rate": 0}, "no clicks"),
        ({"rate": 0.01}, "click rate"),
        ({"rate": 0.02}, "click rate"),
        ({"rate": 0.25}, "click rate"),
        ({"cold": 0.5}, "cold share"),
        ({"candidates": 0.3}, "untitled candidate share"),
        ({"history": 0.3}, "untitled history share"),
        ({"leak": 0.9}, "clicks in their own history"),
    ],
)
def test_a_planted_fault_is_found_on_its_day_and_nothing_else_is(fault, check, day):
    assert found(day, 1_000, faults={day: fault}) == [(day, check)]


@pytest.mark.parametrize("days_before", [[FIRST], [FIRST, 8_000], [20]])
def test_impressions_dated_long_before_the_rest_leave_no_empty_days(days_before):
    rng = np.random.default_rng(0)
    parts = [day_of_counts(rng, day, 1_000) for day in range(5)]
    ingestion = Ingestion.model_construct(end=FIRST + 5, due=FIRST + 5)
    strays = [day_of_counts(rng, -day, 30) for day in days_before]
    assert findings_in(strays + parts, ingestion) == findings_in(strays + parts, None) == []
    whole_day = day_of_counts(rng, -days_before[0], 2_000)
    assert "no events" in [each.check for each in findings_in([whole_day, *parts], ingestion)]


def test_a_lasting_rise_is_reported_once():
    assert found(0, 1_000, faults={day: {"volume": 4} for day in range(30, 60)}) == [(30, "volume")]


@pytest.mark.parametrize("fault", [{"rate": 0.02}, {"volume": 0.2}, {"cold": 0.6}])
def test_a_lasting_fault_fails_each_day_for_a_week(fault):
    days = [day for day, _ in found(0, 1_000, faults=dict.fromkeys(range(30, 60), fault))]
    assert days == list(range(30, 37))


def test_many_ids_without_an_article_fail_a_first_day_or_a_week_and_not_every_day():
    untitled = {"history": 0.6}
    for days, failing in ((range(60), [0]), (range(30, 60), range(30, 37))):
        assert [day for day, _ in found(0, 1_000, faults=dict.fromkeys(days, untitled))] == [
            *failing
        ]


@pytest.mark.parametrize("fault", [{"cold": 0.5}, {"rate": 0.02}])
def test_a_weekly_rhythm_is_usual_from_its_third_week_and_excuses_no_other_day(fault):
    faults = dict.fromkeys([*range(5, 60, 7), 41], fault)
    assert [day for day, _ in found(0, 1_000, faults=faults)] == [5, 12, 41]


def young_site(seed, lost_day=None):
    """From 700 lists and 500 clicks to 1,500 lists. Each day's rate moves by up to a quarter."""
    rng, rate = np.random.default_rng(seed), 500 / 700 / 20
    faults = {}
    for day, lists in enumerate(np.linspace(700, 1_500, 10)):
        faults[day] = {"volume": lists / 700 / WEEK[day % 7], "rate": rate}
        if day + 1 != lost_day:
            rate *= rng.choice([0.75, 1, 1.25])
    if lost_day:
        faults[lost_day]["rate"] *= 0.4
    return found(seed, 700, 10, faults)


def test_a_young_site_whose_clicks_swing_by_a_quarter_raises_no_alarm():
    assert [young_site(seed) for seed in range(50)] == [[]] * 50


@pytest.mark.parametrize("day", [1, 2, 5, 9])
def test_a_day_that_lost_most_of_its_clicks_is_found_on_a_young_site(day):
    assert all((day, "click rate") in young_site(seed, day) for seed in range(20))


@pytest.mark.parametrize(
    ("later", "today", "end"),
    [
        ({}, 9_000, 10),
        ({900: 1}, 9_000, 10),
        ({900: 40, 2_000: 1}, 9_000, 10),
        ({14: 5}, 9_000, 10),
        ({11: 1}, 9_000, 12),  # too near to do harm
        ({20: 800}, 9_000, 21),  # the log goes on after an outage
        ({11: 1}, 9, 10),
        ({900: 5_000}, 9, 10),  # in the future, however many
    ],
)
def test_strays_are_told_from_a_log_that_goes_on(later, today, end):
    assert end_without_strays(dict.fromkeys(range(10), 1_000) | later, 0, today) == end


def split(days, failed=(), earlier=(), last=100, **options):
    rng, calendar = (
        np.random.default_rng(0),
        Calendar(EventsOptions("e", "n", "o", **options)),
    )
    parts = [day_of_counts(rng, day, 100 if day < days - 1 else last) for day in range(days)]
    return calendar.assign_splits(parts, {FIRST + day for day in failed}, earlier)


def spelled(parts):
    return "".join({"train": "-", "valid": "v", "test": "T", "none": "x"}[p.split] for p in parts)


@pytest.mark.parametrize("days", ["-T", "-vT", "-------vT", "-------vTT", "-" * 42 + "v" + "T" * 7])
def test_the_default_splits_fit_the_log(days):
    assert spelled(split(len(days))) == days


def test_a_last_day_that_has_hardly_begun_is_not_the_only_test_day():
    assert spelled(split(5, last=10)) == "--vTT"


def test_a_failed_day_is_in_no_split_and_one_sound_day_is_too_few():
    assert spelled(split(6, failed=[1, 4], last=200)) == "-x-vxT"
    assert spelled(split(4, failed=[3])) == "-vTx"
    with pytest.raises(InputError, match="no day to train on"):
        split(2, failed=[1])


def test_more_test_days_never_take_one_that_was_learned_from():
    first = split(6, test_days=1)
    assert spelled(split(7, earlier=first, test_days=3)) == "----vTT"
    assert spelled(split(8, earlier=first, test_days=3)) == "----vTTT"


def write_day(file, day, users="U", more=()):
    chance, start = random.Random(day), datetime(2024, 3, day)
    rows = [
        [
            f"{users}{number % 10}",
            f"N{news}",
            start + timedelta(minutes=10 * number),
            int(place == 0),
        ]
        for number in range(100)
        for place, news in enumerate(chance.sample(range(300), 4))
    ]
    file.parent.mkdir(exist_ok=True)
    with file.open("w", newline="") as text:
        csv.writer(text).writerows([["user_id", "news_id", "time", "clicked"], *rows, *more])


@pytest.mark.slow
def test_a_bad_night_publishes_nothing_and_a_stray_moves_no_split(tmp_path, backbone):
    logs, out = tmp_path / "logs", tmp_path / "out"
    (tmp_path / "news.csv").write_text(
        "news_id,title\n" + "".join(f"N{n},Pasta\n" for n in range(300))
    )
    etl = ["etl", "events", "--events", logs, "--news", tmp_path / "news.csv", "--out", out]
    etl += ["--test-days", 1, "--tokenizer", backbone]
    for day in range(1, 6):
        write_day(logs / f"{day}.csv", day, more=[["U1", "N1", "2025-09-09", 1]] * (day == 3))
    assert "1 rows are dated long after the rest" in bigfair(*etl, "--check").err
    assert [part.day.day for part in Dataset.open(out).parts("test")] == [5]
    assert "nothing to do" in bigfair(*etl, "--check").err

    night, published = [*etl, "--until", "2024-03-07"], files_below(out)
    assert "2024-03-06: no events" in bigfair(*night, "--check", status=3).err
    write_day(
        logs / "6.csv",
        6,
        users="renamed-",
        more=[[f"X{n}", "N1", "2024-03-06", 0] for n in range(60)],
    )
    assert "are cold users', up from 0%" in bigfair(*night, "--check", status=3).err
    assert published.items() <= files_below(out).items()
    assert Dataset.open(out).manifest.version == 1

    def splits():
        return [day["splits"] for day in bigfair("stats", out, "--json").json()["days"][3:]]

    write_day(logs / "7.csv", 7)
    night = [*etl, "--until", "2024-03-08", "--check"]
    assert "in no split: 1, the latest 2024-03-06" in bigfair(*night).err
    assert splits() == [["train"], ["valid"], [], ["test"]]
    assert "nothing to do" in bigfair(*night).err
    refit = days_to_train_on(Dataset.open(out), TrainSettings(refit=True))
    assert [part.day.day for part in refit.parts("train")] == [1, 2, 3, 4, 5, 7]
    assert "warning: 2024" not in bigfair(*night, "--accept-day", "2024-03-06").err
    assert splits() == [["train"], ["train"], ["valid"], ["test"]]
    stats = bigfair("stats", out, "--json").json()
    assert [(each["day"], each["check"]) for each in stats["health"]] == [
        ("2024-03-06", "cold share")
    ]
    assert [day["failed_checks"] for day in stats["days"]] == [*[[]] * 5, ["cold share"], []]

    dataset, last = Dataset.open(out), stats["days"][-1]
    rows = impressions_of(dataset, "test").values()
    own = [row["candidates"][row["labels"].index(1)] in row["history"] for row in rows]
    assert (last["click_rate"], last["clicks_in_history_share"]) == (0.25, np.mean(own))


@pytest.mark.slow
def test_a_dataset_that_a_stray_had_stuck_goes_on(tmp_path, monkeypatch):
    """The first release took in four days and a stray, and then found the fifth day late.

    Its logs have users as pandas saves them, as in 7.0.
    """
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests/stored/1-stuck", tmp_path / "stuck"))
    # As if the logs lay where they did, and had not been touched since.
    manifest = folder / "dataset/manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/stored/1-stuck", str(folder)))
    for key, source in Dataset.open("dataset").manifest.ingestion.sources.items():
        os.utime(key.removeprefix("events "), ns=(int(source.stamp.split()[1]),) * 2)
    etl = ["etl", "events", "--events", "logs", "--news", "news.csv", "--test-days", 1]
    etl += ["--tokenizer", ROOT / "tests/stored/1/runs/plm-nr"]
    assert "goes back to 2024-03-04" in bigfair(*etl, "--out", "dataset").err
    tested = impressions_of(Dataset.open("dataset"), "test")
    assert {row["time"].day for row in tested.values()} == {5}
    bigfair(*etl, "--out", "fresh")
    assert tested == impressions_of(Dataset.open("fresh"), "test")
    assert Dataset.open("dataset").manifest.ingestion.late_rows == 0
    assert "nothing to do" in bigfair(*etl, "--out", "dataset").err


@pytest.mark.slow
def test_movielens_raises_no_alarm(tmp_path, backbone):
    films = real_data("ml-100k")
    tables = ["--events", films / "ml-100k.inter", "--news", films / "ml-100k.item"]
    names = ["news_id=item_id", "time=timestamp", "title=movie_title"]
    columns = [word for pair in names for word in ("--column", pair)]
    bigfair(
        "etl", "events", *tables, *columns, "--tokenizer", backbone, "--out", tmp_path, "--check"
    )
    assert len(bigfair("stats", tmp_path, "--json", "--check").json()["days"]) == 213


@pytest.mark.slow
def test_sixty_days_of_the_simulator_raise_no_alarm(tmp_path, backbone):
    bigfair(
        "simulate", "--out", tmp_path / "logs", "--users", 3_000, "--format", "events", "--days", 60
    )
    tables = ["--events", tmp_path / "logs/events", "--news", tmp_path / "logs/news.parquet"]
    bigfair("etl", "events", *tables, "--tokenizer", backbone, "--out", tmp_path / "out", "--check")
    assert len(bigfair("stats", tmp_path / "out", "--json", "--check").json()["days"]) > 60
