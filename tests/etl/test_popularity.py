"""Popularity signals against a brute-force reading of the logs, and against leaks."""

import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from bigfair import api
from bigfair.core.errors import InputError
from bigfair.etl.options import EtlOptions
from bigfair.signals.definitions import DETAILS, SIGNALS
from bigfair.store import Dataset
from popularity_oracle import (
    View,
    by_article,
    ranker_signals_at,
    recent_clicks_at,
    signals_at,
    views_of,
)
from support import bigfair, impressions_of, mind_folder, refused, tsv

START, DAYS = datetime(2024, 3, 1, tzinfo=UTC), 11
IDS = [f"N{number}" for number in range(12)]
DELAY = timedelta(minutes=10)
CUT = START + timedelta(days=9, minutes=-4)  # What happens from here on is reported after midnight.


def generated():
    """Impressions as (time, views). Many lie within minutes of a midnight, and so of each other."""
    chance = random.Random(0)
    times = [START + timedelta(days=chance.uniform(0, DAYS)) for _ in range(120)]
    times += [
        START + timedelta(days=chance.choice([1, 9]), seconds=chance.randrange(-1_500, 1_500))
        for _ in range(120)
    ]
    times += [CUT + DELAY + timedelta(seconds=each) for each in (-600, -1, 0, 1, 60)]
    impressions = []
    for time in sorted(each.replace(microsecond=0) for each in times):
        # Some articles are scrolled to later, and clicks come later still.
        waits = [0, *(chance.choice([0, 0, 90, 1_000]) for _ in range(3))]
        seen = [time + timedelta(seconds=wait) for wait in waits]
        clicks = [
            chance.random() < 0.4 and each + timedelta(seconds=chance.choice([0, 45, 2_000]))
            for each in seen
        ]
        number = len(impressions)
        device, page = ["phone", "", "desktop", "phone"][number % 4], ["", "N1"][number % 5 < 2]
        alike = [[each] * 4 for each in ((f"U{number % 3}", time.date()), device, page)]
        impressions.append((time, list(map(View, chance.sample(IDS, 4), seen, clicks, *alike))))
    return impressions


def bot_and_witness():
    """Every log has these too. Their articles are theirs alone, so no other signal changes."""

    def look(user, minutes, clicks):
        time = START + timedelta(minutes=minutes)
        alike = (user, time.date()), "phone", ""
        return [View("B0", time, clicks and time, *alike), View("B1", time, False, *alike)]

    return [*(look("bot", minute, True) for minute in range(150)), look("witness", 200, False)]


@pytest.fixture(scope="module")
def build(tmp_path_factory, backbone):
    def run(impressions, out=None, **options):
        folder = tmp_path_factory.mktemp("events")
        header = ["user_id", "impression_id", "news_id", "time"]
        rows = [(v.visit[0], f"I{n}", v) for n, (_, views) in enumerate(impressions) for v in views]
        rows += [
            (v.visit[0], f"B{n}", v) for n, views in enumerate(bot_and_witness()) for v in views
        ]
        tables = {
            "views": [
                [*header, "device", "page"],
                *([*ids, v.news_id, str(v.time), v.device, v.page] for *ids, v in rows),
            ],
            "clicks": [header, *([*i, v.news_id, str(v.clicked)] for *i, v in rows if v.clicked)],
            "news": [["news_id", "title"], *([each, "Pasta"] for each in [*IDS, "B0", "B1"])],
        }
        for name, table in tables.items():
            (folder / f"{name}.tsv").write_text(tsv(table))
        views, clicks, news = (folder / f"{name}.tsv" for name in tables)
        usual = {"clicks": clicks, "test_days": 1, "tokenizer": [str(backbone)]}
        usual |= {"segment": ["device"], "accept_day": "all"}
        return api.etl_events(views, news, out or folder / "out", **usual | options)

    return run


@pytest.fixture(scope="module")
def whole(build):
    return build(generated())


def rows_of(dataset):
    splits = [impressions_of(dataset, split) for split in ("train", "valid", "test")]
    return {key: row for split in splits for key, row in split.items() if key[0] != "B"}


def assert_signals(dataset, views, delay):
    own = by_article(views)
    for row in (rows := rows_of(dataset).values()):
        expected = [signals_at(row, news, own[news], delay) for news in row["candidates"]]
        np.testing.assert_allclose(row["signals"], expected, rtol=1e-3, atol=1e-3)
    varies = np.ptp(np.concatenate([row["signals"] for row in rows]), axis=0) > 0.5
    assert varies[:-2].all() and varies[-2:].all() == (delay < timedelta(days=1))


def test_every_signal_equals_the_oracles(whole):
    assert_signals(whole, [view for _, views in generated() for view in views], DELAY)


def test_every_signal_of_the_ranker_equals_the_oracles(whole):
    impressions, rows = generated(), rows_of(whole)
    views = [view for _, shown in impressions for view in shown]
    own = by_article(views)
    for number, (_, [first, *_]) in enumerate(impressions):
        row = rows[f"I{number}"] | {"device": first.device, "page": first.page}
        for place, news_id in enumerate(row["candidates"]):
            expected = ranker_signals_at(row, news_id, own[news_id])
            assert expected.keys() == row["counted"].keys()
            ours = [row["counted"][name][place] for name in expected]
            np.testing.assert_allclose(
                np.array(ours, float),
                np.array(list(expected.values()), float),
                rtol=1e-3,
                atol=1e-3,
            )
        assert sorted(row["recent"]) == recent_clicks_at(row, views)
    for name in rows["I0"]["counted"]:
        assert len({value for row in rows.values() for value in row["counted"][name]}) > 2
    assert {*rows["I0"]["counted"], *SIGNALS, *DETAILS} == set(whole.manifest.popularity.signals)


def test_one_reader_adds_ten_clicks_and_a_hundred_views_a_day_to_an_article(whole):
    row = impressions_of(whole, "train")["B150"]
    counted = [view for views in bot_and_witness()[:100] for view in views]
    counted = [v._replace(clicked=False) if n >= 20 else v for n, v in enumerate(counted)]
    expected = [signals_at(row, news_id, counted, DELAY) for news_id in row["candidates"]]
    np.testing.assert_allclose(row["signals"], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_no_label_at_or_after_an_impressions_time_less_the_delay_reaches_it(build, whole):
    """Every click from the cut on is taken back, and each view from then on that had none gets one."""

    def changed(view):
        if view.clicked:
            return view._replace(clicked=view.clicked < CUT and view.clicked)
        return view._replace(clicked=max(view.time, CUT) if view.time > CUT - DELAY else False)

    before = rows_of(whole)
    after = rows_of(build([(time, list(map(changed, views))) for time, views in generated()]))
    differs = {
        row["time"] for key, row in before.items() if row["signals"] != after[key]["signals"]
    }
    assert CUT + DELAY in {row["time"] for row in before.values()}
    assert min(differs) == CUT + DELAY + timedelta(minutes=1)


@pytest.mark.slow
def test_no_view_at_or_after_that_time_reaches_it_either(build, whole):
    """From the cut on, each impression has a twin. That would raise all counts, the reader's own too."""
    twins = [each for each in generated() if each[0] >= CUT]
    before, after = rows_of(whole), rows_of(build(generated() + twins))
    changes = {
        row["time"]: np.not_equal(row["signals"], after[key]["signals"]).any(0)
        for key, row in before.items()
    }
    assert min(time for time, row in changes.items() if row.any()) == CUT + DELAY + timedelta(
        minutes=1
    )
    changed = np.any(list(changes.values()), axis=0)
    assert changed.tolist() == [name != "age" for name in (*SIGNALS, *DETAILS)]


@pytest.mark.slow
def test_day_by_day_gives_the_signals_of_one_run_and_then_of_another_delay(build, whole, tmp_path):
    for until in ("2024-03-09", "2024-03-10", None):
        nightly = build(generated(), tmp_path / "out", until=until)
    assert rows_of(nightly) == rows_of(whole)
    first = Dataset.open(tmp_path / "out", 1).manifest.parts[0]
    assert nightly.manifest.parts[0].signals == first.signals

    with pytest.raises(InputError, match="delay in seconds: was 600, now 3600"):
        build(generated(), tmp_path / "out", popularity_delay="1h")
    bigfair("etl", "popularity", tmp_path / "out", "--popularity-delay", "1d 90s")
    views = [view for _, views in generated() for view in views]
    assert_signals(Dataset.open(tmp_path / "out"), views, timedelta(days=1, seconds=90))


@pytest.mark.slow
def test_an_unlabelled_split_adds_to_exposure_but_not_to_click_rates(backbone, tmp_path):
    def logs(name, impressions, label):
        rows = [
            [f"{name}{n}", "U", time.isoformat(), "", " ".join(v.news_id + label(v) for v in views)]
            for n, (time, views) in enumerate(impressions)
        ]
        return mind_folder(tmp_path / name, rows, [[each, "a", "b", "Pasta"] for each in IDS])

    train = logs("1", generated()[:170], lambda view: "-1" if view.clicked else "-0")
    splits = ["--train", train, "--test", logs("2", generated()[170:], lambda _: "")]
    flags = ["--tokenizer", backbone, "--popularity-delay", 0]
    bigfair("etl", "mind", *splits, *flags, "--out", tmp_path / "out")
    dataset = Dataset.open(tmp_path / "out")
    assert_signals(dataset, views_of(rows_of(dataset).values()), timedelta(0))
    assert "has no labels" in dataset.popularity_caveat("test")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10m", 600), ("10 Min", 600), ("1.5h", 5_400), ("1h30m", 5_400), ("2 days", 172_800)],
)
def test_a_delay_is_read_as_people_type_it(text, seconds):
    assert EtlOptions(popularity_delay=text).delay_seconds(None) == seconds


@pytest.mark.parametrize("text", ["10", "-5m", "soon", "", "1,5h", "10ms", "8d"])
def test_an_unclear_delay_is_refused_before_any_work(logs, tmp_path, text):
    command = ["etl", "mind", "--train", logs, "--test", logs, "--out", tmp_path / "out"]
    assert refused(*command, f"--popularity-delay={text}").startswith("--popularity-delay is")
    assert not (tmp_path / "out").exists()
