"""Live counts against the ETL's, and against brute force."""

import random
import tracemalloc
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bigfair import Recommender
from bigfair.core.errors import InputError
from bigfair.core.hashing import keys_of
from bigfair.core.metrics import PositionEffect
from bigfair.events.times import time_of
from bigfair.recommend.arguments import microseconds_now
from bigfair.signals.live import limits, observations
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.live.events import Event
from bigfair.signals.live.observations import Observations
from bigfair.signals.live.tallies import Tallies
from bigfair.signals.totals import CLICK, MOST_VALUES, VIEW
from popularity_oracle import View, signals_at
from replay import events_of
from support import ROOT

START = datetime(2024, 3, 1, tzinfo=UTC)
NOON = {"news_id": "N1", "time": "2024-03-01T12:00:00Z", "clicked": False, "impression_id": "I"}


def scores_for(recommender, impression):
    asked = {name: impression[name] for name in ("history", "candidates", "user_id", "time")}
    return recommender.score(**asked)


@pytest.mark.parametrize("export", ["earlier_model", "model"])
def test_a_replayed_day_gets_the_scores_that_score_gave(export, day, request):
    """The second export has counted that day already, and nothing may count twice."""
    recommender = Recommender.load(request.getfixturevalue(export))
    for impression in day:
        np.testing.assert_allclose(
            scores_for(recommender, impression), impression["scores"], atol=2e-3
        )
        recommender.observe(events_of(impression))


def test_events_of_later_minutes_change_no_score_and_missing_ones_do(earlier_model, day):
    recommender = Recommender.load(earlier_model)
    assert np.abs(scores_for(recommender, day[-1]) - day[-1]["scores"]).max() > 0.1
    recommender.observe([event for impression in day[::-1] for event in events_of(impression)])
    for impression in day[::-7]:
        np.testing.assert_allclose(
            scores_for(recommender, impression), impression["scores"], atol=2e-3
        )


@pytest.mark.parametrize(("delay", "looks"), [(0, None), (90, (2, 0.75, 0.25)), (3_600, None)])
def test_any_order_of_arrival_gives_the_signals_of_brute_force(delay, looks):
    """Over twelve days, with late and repeated events, and now and then a restart."""
    chance, ids = random.Random(delay), [f"N{n}" for n in range(5)]
    weights = looks and PositionEffect(looks=looks, source="given")
    weight_at = {1: 2, 2: 0.75, 3: 0.25, 500: 0.25} if looks else {}
    counter, views, sent = PopularityCounter(Tallies(), delay, Observations(), weights), [], []
    for number in range(300):
        now = START + timedelta(minutes=58 * number, seconds=chance.randrange(60))
        time = now - timedelta(seconds=chance.choice([0, 100, 5_000, 80_000]))
        news_id, user, clicked = chance.choice(ids), chance.choice("AB"), chance.random() < 0.3
        position = chance.choice([None, 1, 2, 3, 500])
        visit, weight = (user, time.date()), weight_at.get(position, 1)
        views.append(View(news_id, time, clicked and time, visit, weight=weight))
        sent.append(Event(news_id, time_of(time), clicked, user, str(number), position=position))
        counter.observe([sent[-1], chance.choice(sent[-5:])], microseconds_now())
        if number % 97 == 0:
            restored = Observations.from_arrays(counter.observed.to_arrays())
            counter = PopularityCounter(Tallies(), delay, restored, weights)
        asked = now - timedelta(minutes=chance.choice([0, 0, 45]))
        minute = time_of(asked) // 60_000_000
        own = counter.observed.visit("A", time_of(asked)).figures_of(keys_of(ids))
        table = counter.counts_at(minute)
        ours = table.mix_inputs(table.past(keys_of(ids), own))[:, :-1]
        if number % 5 == 0:
            row = {"time": asked, "user_id": "A"}
            expected = [signals_at(row, each, views, timedelta(seconds=delay)) for each in ids]
            np.testing.assert_allclose(ours, expected, atol=4e-3)


def test_models_that_share_observations_each_weigh_positions_in_their_own_way():
    time, observed = time_of(START), Observations()
    events = [Event("N1", time, False, position=position) for position in (1, 2, 2, None)]
    PopularityCounter(Tallies(), 0, observed).observe(events, microseconds_now())
    for looks, views in (((), 4), ((3, 0.25), 4.5), ((1, 0.5), 3)):
        weights = PositionEffect(looks=looks, source="given") if looks else None
        table = PopularityCounter(Tallies(), 0, observed, weights).counts_at(time // 60_000_000 + 1)
        assert table.keys.tolist() == keys_of(["N1"]).tolist()
        assert table.views(table.keys) == pytest.approx([views], rel=2e-3)


def test_a_model_with_another_delay_counts_nothing_twice():
    times = [time_of(START + timedelta(minutes=7 * number)) for number in range(200)]
    counters = [PopularityCounter(Tallies(), delay, Observations()) for delay in (600, 300)]
    for counter in counters:
        counter.observe([Event("N1", time, False) for time in times], microseconds_now())
    served, exported = counters
    swapped = PopularityCounter(exported.observed.tallies, 300, served.observed)
    minute = times[-1] // 60_000_000
    np.testing.assert_allclose(swapped.counts_at(minute).sums, exported.counts_at(minute).sums)


def test_one_reader_adds_ten_clicks_and_a_hundred_views_a_day_also_to_a_released_model():
    def scores(*batches):
        recommender = Recommender.load(ROOT / "tests/stored/2/model")
        for clicks, views in batches:
            event = {"news_id": "N2", "time": "2024-03-05T12:00", "user_id": "bot"}
            recommender.observe(
                event | {"clicked": n < clicks, "impression_id": f"{views} {n}"}
                for n in range(clicks + views)
            )
        return recommender.score([], ["N2"], time="2024-03-05T13:00")[0]

    assert scores((100, 0), (400, 400)) == scores((10, 90))
    assert len({scores((10, 90)), scores((9, 91)), scores((10, 89))}) == 3


def test_each_event_is_taken_or_counted_by_its_reason(recommender):
    def outcome(*events):
        receipt = recommender.observe(events)
        return receipt.taken, {reason: n for reason, n in receipt.left_out.items() if n}

    assert outcome(NOON, NOON, NOON | {"user_id": "other"}) == (2, {"repeated": 1})
    assert outcome(NOON | {"clicked": True}, NOON | {"clicked": True}) == (1, {"repeated": 1})
    assert outcome(*[NOON | {"impression_id": None}] * 2) == (2, {})
    assert outcome(NOON | {"time": "2024-03-01T18:01:00Z"}) == (1, {})
    assert outcome(NOON | {"time": "2199-01-01"}) == (0, {"in_the_future": 1})
    assert outcome(*(NOON | {"time": f"2024-03-0{day}T12:00"} for day in (2, 3, 4))) == (3, {})
    assert outcome(NOON | {"news_id": "N2"}) == (0, {"too_old": 1})


def test_ids_and_times_are_read_as_in_a_file(recommender):
    recommender.add_news({"7.0": "Pasta"}, published={7: "1701011200000"})
    assert recommender.list_news(["7"]) == [
        ("7", "Pasta", None, datetime(2023, 11, 26, 15, 6, 40, tzinfo=UTC))
    ]
    view = NOON | {"news_id": "7", "user_id": "5"}
    alike = view | {"news_id": "7.0", "user_id": "5.0", "time": "1709294400000"}
    assert recommender.observe([view, alike]).left_out["repeated"] == 1
    recommender.observe([view | {"user_id": "null"}])
    own, nobody, null = (
        recommender.score([], ["7.0"], user_id=user, time=1_709_298_000)
        for user in (5.0, None, "null")
    )
    assert own != nobody == null


def test_a_view_that_comes_again_as_a_click_is_one_view(model):
    twice, once = Recommender.load(model), Recommender.load(model)
    twice.observe([NOON])
    for each in (twice, once):
        each.observe([NOON | {"clicked": True}])
    assert twice.recommend(time="2024-03-01T13:00") == once.recommend(time="2024-03-01T13:00")


def test_tables_of_events_count_as_lists_do(model, news):
    time, ids = START + timedelta(hours=1), news["news_id"][:3]
    rows = [{"news_id": each, "time": START, "clicked": 1, "user_id": None} for each in ids[:2]]
    scores = []
    for events in (rows, pd.DataFrame(rows), pa.Table.from_pylist(rows)):
        recommender = Recommender.load(model)
        assert recommender.observe(events).taken == 2
        scores.append(recommender.score([], ids, time=time).tolist())
    assert (
        scores[0]
        == scores[1]
        == scores[2]
        != Recommender.load(model).score([], ids, time=time).tolist()
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (NOON | {"time": "03/04/2024"}, "event 1: '03/04/2024' is not a time"),
        (NOON | {"time": 45_352}, "is not a time"),
        (NOON | {"user_id": "1.23457E+11"}, "a spreadsheet has rounded"),
        (NOON | {"news_id": "null"}, "stands for a missing value"),
        (NOON | {"clicked": np.ones(2)}, "clicked is array"),
        (NOON | {"clicked": "maybe"}, "clicked is 'maybe'"),
        ({"time": START, "clicked": True}, "has no news_id"),
        (("N1", START, True), "Give each as"),
    ],
)
def test_one_bad_event_is_named_and_none_is_taken(recommender, bad, cause):
    with pytest.raises(InputError, match=cause):
        recommender.observe([NOON, bad])
    assert recommender.observe([NOON]).taken == 1


def test_an_export_of_the_first_release_goes_on_from_its_midnight():
    recommender = Recommender.load(ROOT / "tests/stored/1/model")
    midnight = datetime.fromisoformat(str(recommender.record.popularity_day))
    ids = [each.news_id for each in recommender.list_news()]
    stored = recommender.score([], ids)
    np.testing.assert_allclose(recommender.score([], ids, time=midnight), stored, atol=1e-5)
    recommender.observe([{"news_id": ids[0], "time": midnight, "clicked": True}] * 50)
    assert recommender.score([], ids, time=midnight + timedelta(minutes=11))[0] > stored[0] + 1


def test_memory_stops_growing_after_ten_days(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 50_000)
    monkeypatch.setattr(limits, "MOST_FIRST_VIEWS", 200)
    counter, used = PopularityCounter(Tallies(), 600, Observations()), {}
    tracemalloc.start()
    for day in range(36):
        for hour in range(0, 24, 12):
            time = time_of(START + timedelta(day, hours=hour))
            ids = [f"{day}-{hour}-{number}" for number in range(50)]
            counter.observe(
                [Event(each, time, True, each, each) for each in ids], microseconds_now()
            )
            counter.counts_at(time // 60_000_000)
        observations.key_of_article.cache_clear()  # which has a fixed size, too large to fill here
        used[day] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used[35] < 1.1 * used[14]


def counted(*batches):
    """N1's views and clicks. Each event is (minutes after midnight, clicked, impression id)."""
    counter = PopularityCounter(Tallies(), 0, Observations())
    for batch in batches:
        times = [time_of(START + timedelta(minutes=each[0])) for each in batch]
        events = [Event("N1", t, c, "U", i) for t, (_, c, i) in zip(times, batch, strict=True)]
        counter.observe(events, microseconds_now())
    arrays = counter.observed.tallies.to_arrays()
    return tuple(arrays["open/counts"][arrays["open/cells"] % 3 == k].sum() for k in (VIEW, CLICK))


@pytest.mark.parametrize(
    ("batches", "views", "clicks"),
    [
        ([[(0, False, "I")], [(1, True, None)]], 1, 1),
        ([[(0, False, None)], [(0, True, None)]], 1, 1),
        ([[(1, True, None), (0, False, None)]], 1, 1),
        ([[(-5, False, None)], [(5, True, None)]], 1, 1),
        ([[(0, False, None)], [(1, True, None)], [(2, True, None)]], 1, 1),
        ([[(0, False, None)], [(361, True, None)]], 2, 1),
        ([[(0, True, None)], [(1, True, None)]], 2, 2),
        ([[(0, False, "I")], [(1, True, "J")]], 2, 1),
        ([[(0, False, "I")], [(540, True, "I")]], 1, 1),
        ([[(540, False, "I")], [(0, False, "I")], [(540, False, "I")]], 2, 0),
    ],
)
def test_a_lone_click_joins_its_readers_latest_view_of_six_hours(batches, views, clicks):
    assert counted(*batches) == (views, clicks)


def test_a_view_dated_days_early_is_left_out_and_changes_no_age(recommender):
    recommender.observe([NOON])
    before = recommender.score([], ["N1", "N2"], time="2024-03-01T13:00")
    for time in ("2024-02-28T12:00", "1601-01-01"):
        assert recommender.observe([NOON | {"time": time}]).left_out["too_old"] == 1
    assert (recommender.score([], ["N1", "N2"], time="2024-03-01T13:00") == before).all()
    together = [NOON | {"news_id": "N3", "time": each} for each in ("2024-02-28", "2024-03-01")]
    assert recommender.observe(together).left_out["too_old"] == 1


def test_a_lone_click_counts_for_the_page_and_context_of_its_view():
    def sums(*events):
        counter = PopularityCounter(Tallies(), 0, Observations())
        counter.observe(events, microseconds_now())
        return counter.counts_at(view.microseconds // 60_000_000 + 5).sums

    view = Event("N1", time_of(START), False, "U", "I", "N2", (("device", "phone"),))
    click = view._replace(microseconds=view.microseconds + 10**8, clicked=True)
    lone = click._replace(impression_id=None, page=None, context=())
    np.testing.assert_array_equal(sums(view, lone), sums(view, click))


def test_unknown_ids_take_bounded_room_and_count_once_their_articles_come(model, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 400_000)
    early, late = Recommender.load(model), Recommender.load(model)
    clicks = [NOON | {"news_id": "new", "clicked": True, "impression_id": n} for n in range(30)]
    early.add_news({"new": "Pasta"})
    for each in (early, late):
        each.observe([NOON | {"news_id": f"junk {n}"} for n in range(5_000)])
        assert each.observe(clicks).taken == 30
    late.add_news({"new": "Pasta"})
    scores = [each.score([], ["new", "N1"], time="2024-03-01T13:00") for each in (early, late)]
    np.testing.assert_array_equal(*scores)
    assert len(late.counter.observed.waiting.keys()) < 600
    assert len(late.counter.counts_at(time_of(START) // 60_000_000 + 800).keys) == 2


def test_a_context_that_never_repeats_is_counted_apart_only_so_often(recommender):
    recommender.observe(NOON | {"impression_id": n, "context": {"visit": n}} for n in range(900))
    counts = recommender.counter.counts_at(time_of(START) // 60_000_000 + 800)
    assert len(counts.keys) == 1 + MOST_VALUES
