"""`export --news`: a model with no run."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from bigfair import Recommender, api
from live_service import Service, eventually
from support import bigfair, files_below, generated_backbone, refused

NOON = datetime(2024, 3, 5, 12, tzinfo=UTC)
TITLES = {
    "game": "Quarterback wins the playoff game",
    "pasta": "Best pasta recipe says chef",
    "bill": "Senator says no new bill",
    "coupe": "Classic coupe",
    "rematch": "Playoff quarterback",
    "workout": "Morning workout",
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file = tmp_path_factory.mktemp("starter") / "news.csv"
    published = [NOON - timedelta(hours=9 - number) for number in range(len(TITLES))]
    rows = {"news_id": list(TITLES), "headline": list(TITLES.values()), "published": published}
    pd.DataFrame(rows).to_csv(file, index=False)
    return file


@pytest.fixture(scope="module")
def command(table, backbone):
    return ["export", "--news", table, "--column", "title=headline", "--backbone", backbone]


@pytest.fixture(scope="module")
def starter(table, command):
    assert "is not trained" in bigfair(*command, "--out", table.parent / "model").out
    return table.parent / "model"


def ids(ranking):
    return [each.news_id for each in ranking]


def views(news_id, count, clicks):
    when = NOON - timedelta(minutes=11)
    return [{"news_id": news_id, "time": when, "clicked": n < clicks} for n in range(count)]


def test_with_no_history_and_no_counts_the_newest_come_first(starter):
    best = Recommender.load(starter).recommend()
    assert ids(best) == list(TITLES)[::-1]
    assert best.counts_as_of is None
    assert "was not trained" in (starter / "README.md").read_text()


def test_one_click_brings_the_like_story_to_the_top(starter):
    assert ids(Recommender.load(starter).recommend(["game"], top=1)) == ["rematch"]


def test_what_is_clicked_rises_and_what_is_passed_over_sinks(starter):
    recommender = Recommender.load(starter)
    recommender.observe(views("pasta", 40, 12) + views("workout", 200, 0))
    best = ids(recommender.recommend(time=NOON))
    assert (best[0], best[-1]) == ("pasta", "workout")


def test_its_scores_are_those_of_its_card_by_transformers_own_states(starter, backbone):
    from transformers import AutoModel, BertTokenizer

    model, words = AutoModel.from_pretrained(backbone), BertTokenizer.from_pretrained(backbone)
    states = [model(**words(title, return_tensors="pt"))[0][0] for title in TITLES.values()]
    vectors = np.array([each.mean(0).detach().numpy() for each in states])
    vectors -= vectors.sum(0) / (len(vectors) + 1)
    vectors /= np.sqrt((vectors**2).sum(1).mean())
    expected = 8 * 2 / (2 + 3) * vectors @ vectors[:2].mean(0)
    expected[2] += math.log((1 + 12) / (1 + 40 / 25))
    recommender = Recommender.load(starter)
    recommender.observe(views("bill", 40, 12))
    scores = recommender.score(["game", "pasta"], TITLES, time=NOON)
    np.testing.assert_allclose(scores, expected, atol=0.01)


def test_exporting_again_mends_it_and_other_news_are_refused(starter, command, backbone, tmp_path):
    before = files_below(starter)
    (starter / "news.parquet").write_bytes(b"cut")
    bigfair(*command, "--out", starter)
    assert files_below(starter) == before
    (other := tmp_path / "other.csv").write_text("news_id,title\n1,Pasta\n1,Senator\n")
    assert "other settings" in refused(
        "export", "--news", other, "--backbone", backbone, "--out", starter
    )
    assert files_below(starter) == before
    lone = api.export(news=other, backbone=backbone, out=tmp_path / "lone")
    promoted = api.promote(lone, to=tmp_path / "production")
    assert [each.title for each in api.recommend(promoted)] == ["Pasta"]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ("news_id,title\n", [], "news.csv"),
        ("news_id,title\n1,\n", [], "no article with a title"),
        ("news_id,name\n1,Pasta\n", [], "title"),
        ("news_id,title\n1,Pasta\n", ["--backbone", "./absent"], "no such folder"),
        ("news_id,title\n1,Pasta\n", ["--checkpoint", 3], "--checkpoint needs a RUN"),
        ("news_id,title\n1,Pasta\n", ["a-run"], "--news is for a starter"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(rows, flags, cause, backbone, tmp_path):
    (table := tmp_path / "news.csv").write_text(rows)
    given = ["--news", table, "--backbone", backbone, *flags]
    assert cause in refused("export", *given, "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_a_backbone_of_another_family_serves_too(table, backbone, tmp_path):
    generated_backbone(tmp_path / "llama", "llama", backbone / "vocab.txt")
    given = {"column": {"title": "headline"}, "backbone": tmp_path / "llama"}
    best = api.recommend(api.export(news=table, out=tmp_path / "model", **given), history=["game"])
    assert len({each.score for each in best}) == len(TITLES) - 1


@pytest.mark.slow
def test_the_service_ranks_it_by_the_events_that_it_is_sent(starter, tmp_path):
    bigfair("promote", starter, "--to", tmp_path / "production")
    earlier = (datetime.now(UTC) - timedelta(minutes=12)).isoformat()
    with Service(tmp_path / "production") as service:
        service.ready().call(
            "PUT", "/news", {"news": [{"news_id": "new", "title": "Pickup truck"}]}
        )

        def first():
            return service.call("POST", "/recommend", {"history": []})["recommendations"][0]

        assert first()["news_id"] == "new"
        events = [event | {"time": earlier} for event in views("pasta", 40, 12)]
        service.call("POST", "/events", {"events": events})
        eventually(lambda: first()["news_id"] == "pasta")
