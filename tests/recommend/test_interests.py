"""Subjects that a reader names. The backbone is random, so only a shared word makes titles alike."""

from datetime import UTC, datetime, timedelta

import pytest

from bigfair import Recommender, api
from bigfair.core.errors import InputError

NOON = datetime(2024, 3, 5, 12, tzinfo=UTC)
SUBJECTS = ["pasta", "senator", "quarterback", "surgeon", "airline", "singer"]
WORDS = ["explains", "defends", "questions", "reveals", "praises", "doubts", "week", "time", "new"]


@pytest.fixture(scope="module")
def starter(tmp_path_factory, backbone):
    folder, rows = tmp_path_factory.mktemp("interests"), ["news_id,title,category,published"]
    for number in range(16 * len(SUBJECTS)):
        n, subject = divmod(number, len(SUBJECTS))
        title = f"{SUBJECTS[subject]} {WORDS[n % 9]} {SUBJECTS[subject]} {'the' * (n // 9)}"
        rows.append(
            f"{SUBJECTS[subject]} {n},{title},{SUBJECTS[subject]},{NOON - timedelta(hours=n + 1)}"
        )
    (folder / "news.csv").write_text("\n".join(rows))
    return api.export(news=folder / "news.csv", backbone=backbone, out=folder / "model")


@pytest.fixture
def recommender(starter):
    return Recommender.load(starter)


def subjects_in(ranking):
    return [each.news_id.split()[0] for each in ranking]


def test_they_fill_a_newcomers_page_and_share_it(recommender):
    assert subjects_in(recommender.recommend(time=NOON)).count("pasta") <= 2
    assert subjects_in(recommender.recommend(time=NOON, interests=["pasta"])).count("pasta") >= 7
    both = subjects_in(recommender.recommend(time=NOON, interests=["pasta", "singer"]))
    assert min(map(both.count, ["pasta", "singer"])) >= 3
    assert recommender.recommend(time=NOON, interests=[" "]) == recommender.recommend(time=NOON)


def test_stale_matches_get_their_places_but_not_the_first(recommender):
    fresh = {"fresh": "senator doubts the senator", "fresher": "airline praises the airline"}
    recommender.add_news(fresh, published=dict.fromkeys(fresh, later := NOON + timedelta(days=2)))
    listed = subjects_in(recommender.recommend(time=later, interests=["pasta"]))
    assert set(listed[:2]) == set(fresh) and listed.count("pasta") >= 7


def test_clicks_outweigh_them(recommender):
    history = [f"singer {n}" for n in range(8, 16)]
    listed = subjects_in(recommender.recommend(history, time=NOON, interests=["pasta"], top=5))
    assert listed.count("singer") >= 4


def test_so_do_skips(recommender):
    def added():
        ranking = recommender.recommend(
            [], ["pasta 0"], user_id="U", interests=["pasta"], explain=True
        )
        return ranking.explanations[0].groups["interests"]

    before, view = added(), {"user_id": "U", "time": NOON, "clicked": False, "position": 1}
    recommender.observe(view | {"news_id": f"pasta {n % 16}"} for n in range(80))
    assert 0 < added() < before / 2


@pytest.mark.parametrize("candidates", [None, ["senator 0", "pasta 9", "singer 1"]])
def test_they_are_explained_and_order_candidates_too(recommender, candidates):
    best = recommender.recommend([], candidates, time=NOON, interests=["pasta"], explain=True)
    sums = [sum(each.groups.values()) for each in best.explanations]
    assert sums == pytest.approx([each.score for each in best], abs=1e-3)
    assert subjects_in(best)[0] == "pasta"


def test_filters_come_first(recommender):
    ranking = recommender.recommend(time=NOON, interests=["pasta"], exclude_categories=["pasta"])
    assert len(ranking) == 10 and "pasta" not in subjects_in(ranking)
    recommender.remove_news(each.news_id for each in recommender.list_news())
    assert recommender.recommend(interests=["pasta"]) == []


@pytest.mark.parametrize("interests", ["pasta", ["x"] * 11, ["x" * 257]])
def test_too_many_or_no_list_is_refused(recommender, interests):
    with pytest.raises(InputError, match="interests"):
        recommender.recommend(interests=interests)
