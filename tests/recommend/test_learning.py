"""What a front page learns from its readers, with a stored model that has no ranker and one that has."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from bigfair import Recommender
from bigfair.core.hashing import reader_key
from bigfair.signals.live.observations import Observations
from support import ROOT

NOON = datetime(2024, 3, 5, 12, tzinfo=UTC)
USUAL_RATE = 0.08
STORIES = [f"S{number}" for number in range(40)]


def with_fresh_stories(folder):
    recommender = Recommender.load(ROOT / f"tests/stored/{folder}/model")
    recommender.remove_news(each.news_id for each in recommender.list_news())
    recommender.add_news(
        {each: f"story {each}" for each in STORIES},
        {each: "sport" if number % 4 else "food" for number, each in enumerate(STORIES)},
        published={each: NOON - timedelta(minutes=60 + n) for n, each in enumerate(STORIES)},
    )
    return recommender


@pytest.fixture(params=["1", "3"])
def recommender(request):
    return with_fresh_stories(request.param)


def page(recommender, user_id=None, **options):
    ranking = recommender.recommend(user_id=user_id, time=NOON, **options)
    return [each.news_id for each in ranking]


def views(news_id, count, clicks=0, **fields):
    event = {"news_id": news_id, "time": NOON, **fields}
    return [event | {"clicked": number < clicks} for number in range(count)]


def visit(recommender, lists, rates=(), own_ids=False):
    """New readers, who look less at each later place. Returns their pages."""
    chance, rates, pages = np.random.default_rng(0), dict(rates), []
    for number in range(lists):
        ranking = recommender.recommend(user_id=f"R{number}", time=NOON)
        impression = f"I{number}" if own_ids else ranking.request_id
        pages.append([each.news_id for each in ranking])
        recommender.observe(
            {"news_id": each, "time": NOON, "user_id": f"R{number}", "impression_id": impression}
            | {"position": place, "clicked": chance.random() < rates.get(each, USUAL_RATE) * look}
            for place, each in enumerate(pages[-1], 1)
            for look in [2 * place**-0.5]
        )
    return pages


@pytest.mark.parametrize("own_ids", [False, True])
def test_a_story_that_nobody_clicks_sinks_and_a_good_one_rises_and_each_gets_a_trial(
    recommender, own_ids
):
    first, *_, last = page(recommender, top=None)
    pages = visit(recommender, 400, {first: 0, last: 5 * USUAL_RATE}, own_ids)
    assert {each for own in pages for each in own} == set(STORIES)
    assert sum(first in own for own in pages) < 150 and first not in page(recommender)
    assert last in page(recommender, top=3)


@pytest.mark.parametrize("fields", [{}, {"impression_id": "an editor's"}])
def test_clicks_count_at_once(recommender, fields):
    usual = [event for each in STORIES for event in views(each, 25, 2)]
    recommender.observe(np.random.default_rng(0).permutation(usual))
    last = page(recommender, top=None)[-1]
    burst = enumerate(views(last, 200, 100, **fields))
    recommender.observe(each | {"user_id": f"R{number}"} for number, each in burst)
    assert page(recommender)[0] == last


def test_being_shown_by_us_earns_a_story_nothing(recommender):
    visit(recommender, 50)
    later = NOON + timedelta(minutes=30)

    def score():
        listed = recommender.recommend(top=None, time=later)
        return next(each.score for each in listed if each.news_id == "S39") - listed[20].score

    before = score()
    recommender.observe(views("S39", 100))
    assert score() < before - 0.5


def test_a_story_gets_no_credit_for_its_place():
    recommender, chance = with_fresh_stories("1"), np.random.default_rng(0)
    events = [
        {"news_id": each, "time": NOON, "position": place, "clicked": chance.random() < 0.4 / place}
        for _ in range(300)
        for place, each in enumerate(chance.permutation(STORIES[2:])[:10].tolist(), 1)
    ]
    # The first has twice the clicks, and in that place should have had eight times as many.
    recommender.observe(events)
    recommender.observe(views("S0", 200, 40, position=1) + views("S1", 200, 20, position=8))
    order = page(recommender, top=None)
    assert order.index("S1") < 5 and order.index("S0") > 30


def test_a_readers_skips_teach_until_the_reader_is_erased(recommender):
    visit(recommender, 200)
    sport = [each for number, each in enumerate(STORIES) if number % 4]
    yesterday = {"user_id": "U", "time": NOON - timedelta(hours=13)}
    recommender.observe(event for each in sport for event in views(each, 1, **yesterday))
    assert not set(page(recommender, "U", top=5)) & set(sport)
    assert set(page(recommender, "V", top=5)) & set(sport)
    recommender.counter.observed.forget([reader_key("U")])
    assert page(recommender, "U") == page(recommender, "V")


def test_a_history_counts_without_its_events(recommender):
    visit(recommender, 200)
    assert set(page(recommender, history=STORIES[:20:4], top=5)) == set(STORIES[20::4])


@pytest.mark.parametrize(
    "burst",
    [
        views("S39", 500, 500),
        [each | {"impression_id": f"I{n}"} for n, each in enumerate(views("S39", 500, 500))],
        views("S39", 500, 500, user_id="robot", position=1),
    ],
)
def test_a_burst_of_clicks_counts_as_a_few(burst):
    recommender = with_fresh_stories("1")
    usual = (views(each, 100, 30 - number // 2) for number, each in enumerate(STORIES))
    recommender.observe(np.random.default_rng(0).permutation([e for own in usual for e in own]))
    assert recommender.observe(burst).taken == 500
    assert page(recommender, top=None).index("S39") > 20


@pytest.mark.parametrize("at_once", [10, 2_000])
def test_a_flood_of_logged_out_skips_counts_as_a_few_lists(at_once):
    recommender = with_fresh_stories("1")
    usual = (views(each, 50, 25 if each == "S0" else 2) for each in STORIES)
    recommender.observe(np.random.default_rng(0).permutation([e for own in usual for e in own]))
    for _ in range(2_000 // at_once):
        assert recommender.observe(views("S0", at_once)).taken == at_once
    assert "S0" in page(recommender)


def test_a_site_that_reports_clicks_alone_keeps_them_all_despite_a_stray_view():
    recommender, early = with_fresh_stories("1"), NOON - timedelta(minutes=30)
    clicks = [
        e for n, each in enumerate(STORIES[::-1]) for e in views(each, 40 - n, 40, time=early)
    ]
    recommender.observe(views("S0", 1, time=early))
    recommender.observe(np.random.default_rng(0).permutation(clicks))
    assert set(page(recommender, top=5)) <= set(STORIES[20:])


@pytest.mark.parametrize("shown", [slice(10), slice(1, 10), slice(30)])
def test_a_recommender_knows_its_lists_and_their_places_under_any_id(shown):
    recommender = with_fresh_stories("1")
    listed = page(recommender, "U", top=30)
    for each in listed[shown]:
        recommender.observe(views(each, 1, user_id="U", impression_id="mine"))
    seen = recommender.counter.observed.seen_by("U")
    assert seen["place"].tolist() == list(range(1, 31))[shown]


def test_new_stories_are_ordered_by_age_although_the_counts_are_old():
    recommender, now = Recommender.load(ROOT / "tests/stored/2/served/model"), datetime.now(UTC)
    ages = {"month": 30, "day": 1, "week": 7}
    published = {each: now - timedelta(days) for each, days in ages.items()}
    recommender.add_news(dict.fromkeys(ages, "pasta"), published=published)
    listed = [each.news_id for each in recommender.recommend(top=None) if each.news_id in ages]
    assert listed == ["day", "week", "month"]


def test_a_snapshot_gives_the_same_pages_and_goes_on_alike(recommender, request):
    visit(recommender, 100)
    restored = with_fresh_stories(request.node.callspec.params["recommender"])
    restored.use_observations(Observations.from_arrays(recommender.counter.observed.to_arrays()))
    assert visit(restored, 30) == visit(recommender, 30)


def test_an_explanation_adds_up_while_the_page_still_follows_other_lists(recommender):
    visit(recommender, 25)
    best = recommender.recommend(["S1"], user_id="R3", time=NOON, page="S2", explain=True)
    sums = [sum(each.groups.values()) for each in best.explanations]
    assert sums == pytest.approx([each.score for each in best], abs=1e-3)
