"""The front page of a made-up site: its replay, its gate, and what it may and may not show."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

import newsroom
from bigfair import Recommender
from bigfair.core.errors import InputError
from bigfair.recommend.ranker import growing
from bigfair.recommend.ranker.columns import pool_columns_of
from bigfair.recommend.ranker.growing import pool_sample
from bigfair.recommend.ranker.impressions import ListReader
from bigfair.recommend.ranker.pool import ArticleIndex
from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from live_service import Service
from replay import events_of, first_test_day, without_the_test
from support import ROOT, bigfair, refused

NOON = datetime(2024, 3, 5, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def replayed(ranked, site):
    """The stored front pages, with news ids."""
    bigfair("score", ranked, "--front-page")
    run, dataset = Run.open(ranked), Dataset.open(site)
    ids = np.array(dataset.read_news(["news_id"])["news_id"].to_pylist())
    rows = run.front_pages(dataset.identity("test"), default_step(run)).read().to_pylist()
    return [
        row | {n: ids[row[n]].tolist() for n in ("clicked", "listed", "most_read")} for row in rows
    ]


@pytest.fixture(scope="module")
def model(ranked):
    bigfair("export", ranked, "--out", ranked.parent / "whole")
    return ranked.parent / "whole"


@pytest.fixture
def recommender(model):
    return Recommender.load(model)


def ids_of(ranking):
    return [each.news_id for each in ranking]


def test_the_stored_lists_are_those_that_a_recommender_gives(ranked, site, replayed, tmp_path):
    earlier = without_the_test(Dataset.open(site), tmp_path / "dataset")
    bigfair("export", ranked, "--dataset", earlier, "--out", tmp_path / "model")
    stored, same = {row["impression_id"]: row for row in replayed}, []
    recommender = Recommender.load(tmp_path / "model")
    for impression in first_test_day(Run.open(ranked)):
        asked = {name: impression[name] for name in ("user_id", "time", "page", "context")}
        ours = ids_of(recommender.recommend(impression["history"], **asked))
        # Not all, since a replay hears others' lists late, and a recommender at once.
        same.append(np.isin(ours, stored[impression["impression_id"]]["listed"]).mean())
        recommender.observe(events_of(impression))
    assert len(same) == len(replayed) and np.mean(same) > 0.97


def test_a_replay_lists_nothing_before_its_time_and_most_read_equals_a_plain_loops(replayed):
    published, views = newsroom.news().set_index("news_id")["published"], newsroom.events()
    clicks = views[views["clicked"]]
    reported = (clicks["time"] + timedelta(minutes=10)).dt.floor("min")
    for row in replayed[::9]:
        assert len(row["listed"]) == 10 and published[row["listed"]].max() <= row["time"]
        own = clicks[(clicks["user_id"] == row["user_id"]) & (clicks["time"] < row["time"])]
        read, minute = set(own["news_id"][-50:]), row["time"].replace(second=0)
        for hours in (1, 2, 4, 8, 16, 32, 64):
            recent = (reported < minute) & (reported >= minute - timedelta(hours=hours))
            counts = Counter(each for each in clicks["news_id"][recent] if each not in read)
            if len(counts) >= 10:
                break
        assert [counts[each] for each in row["most_read"]] == sorted(counts.values())[::-1][:10]
        assert not read & set(row["listed"])


def test_the_hit_rate_is_reported_and_gated(ranked, replayed, tmp_path):
    outcome = bigfair("evaluate", ranked, "--front-page", "--json", "--out", tmp_path).json()
    page = outcome["runs"][0]["front_page"]
    for bucket, rows in (
        ("overall", replayed),
        ("cold", [r for r in replayed if r["history_length"] <= 5]),
        ("on_article_pages", [r for r in replayed if not r["impression_id"].endswith("-0")]),
    ):
        ours, theirs = (
            np.mean([r["clicked"] in r[n] for r in rows]) for n in ("listed", "most_read")
        )
        figures = [page[bucket][name] for name in ("hit_rate", "most_read", "gain")]
        assert figures == pytest.approx([ours, theirs, ours - theirs])
    places = Counter(news_id for row in replayed for news_id in row["listed"])
    assert page["concentration"] == pytest.approx(
        sum(n for _, n in places.most_common(10)) / places.total()
    )
    assert page["overall"]["interval"][0] > 0.05 and page["top"] == 10
    assert "rewards copying the site" in (tmp_path / "report.html").read_text()
    assert "beats most read" in bigfair("evaluate", ranked, "--min-front-page-gain", 0.05).out
    assert "Hold" in bigfair("evaluate", ranked, "--min-front-page-gain", 0.9, status=3).out


def test_a_model_without_a_ranker_is_measured_too(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "stored")
    run, dataset = stored / "runs/plm-nr", ["--dataset", stored / "dataset"]
    bigfair("score", run, "--front-page", *dataset)
    page = bigfair("evaluate", run, "--front-page", "--json", *dataset).json()["runs"][0][
        "front_page"
    ]
    assert page["overall"]["clicks"] and page["in_pool"]


def test_with_old_counts_the_command_and_the_service_agree_and_say_so(model, tmp_path):
    told = bigfair("recommend", model, "--history", "N140", "--json")
    with Service(model, "--state", tmp_path / "state.db") as service:
        answer = service.ready().call("POST", "/recommend", {"history": ["N140"]})
        page = service.call("GET", "/")
        for minutes_ago, as_of in ((0, answer["counts_as_of"]), (12, None)):  # The delay is ten.
            time = (datetime.now(UTC) - timedelta(minutes=minutes_ago)).isoformat()
            service.call(
                "POST", "/events", {"events": [{"news_id": "N1", "time": time, "clicked": 1}]}
            )
            assert service.call("POST", "/recommend", {"history": []})["counts_as_of"] == as_of
    assert answer["recommendations"] == [
        pytest.approx(e, abs=1e-5) for e in told.json()["recommendations"]
    ]
    assert answer["counts_as_of"] == told.json()["counts_as_of"]
    for text in (answer["counts_as_of"], told.err, service.told, page):
        assert "2024-03-05" in text
    assert f"curl {service.url}/recommend" in page
    assert all(int(each["news_id"][1:]) >= 135 for each in answer["recommendations"])


def test_top_is_met_from_beyond_the_pool(recommender):
    recommender.add_news(
        {f"old{n}": f"archive{n}" for n in range(400)},
        {"old7": "rare"},
        None,
        {f"old{n}": "2001-01-01" for n in range(400)},
    )
    assert len(recommender.recommend(top=500)) == 500
    assert len(recommender.recommend(top=None)) == recommender.count_news() == 580
    assert ids_of(recommender.recommend(categories=["rare"])) == ["old7"]
    kept = recommender.recommend(top=None, exclude_categories=["Sports", "food", "politics"])
    assert len(kept) == 400


@pytest.mark.parametrize("folder", [None, "1", "2"])
def test_nothing_is_recommended_unasked_before_its_time_or_without_a_title(model, folder):
    recommender = Recommender.load(ROOT / f"tests/stored/{folder}/model" if folder else model)
    titles = {"later": "Secret merger", "blank": " ", "undated": "Plain story"}
    recommender.add_news(titles, published={"later": "2199-01-01"})
    recommender.add_news({"later": "Secret merger, amended"})
    for options in ({}, {"time": NOON}, {"similar_to": "undated"}):
        listed = ids_of(recommender.recommend(top=None, **options))
        assert not {"later", "blank"} & set(listed)
        assert "undated" in listed or "similar_to" in options
    assert "later" in ids_of(recommender.recommend(top=None, time="2199-01-01"))
    assert len(recommender.recommend([], list(titles))) == 3 and "blank" in recommender


def test_an_exports_dates_are_embargoes_only_if_the_publisher_gave_them(recommender):
    before = set(ids_of(recommender.recommend(top=None, time=newsroom.START)))
    assert before == {f"N{n}" for n in range(31)}
    first_seen = Recommender.load(ROOT / "tests/stored/2/served/model")
    assert all(each.published for each in first_seen.list_news())
    assert len(first_seen.recommend(top=None, time="2001-01-01")) == len(
        first_seen.recommend(top=None)
    )


def test_similar_stories_are_live_related_and_personal(recommender):
    [story] = recommender.list_news(["N150"])
    recommender.add_news(
        {"twin": story.title}, {"twin": story.category}, published={"twin": story.published}
    )
    related = recommender.recommend(similar_to="N150", explain=True)
    assert len(related) == 10 and not {"N150", "twin"} & set(ids_of(related))
    assert sum(related.explanations[0].groups.values()) == pytest.approx(related[0].score, abs=1e-4)
    news = {each.news_id: each.title for each in recommender.list_news()}
    vectors = recommender.embed_news(list(news.values()))
    centred = vectors - vectors.mean(0)
    cosines = dict(zip(news, cosine_similarity(centred)[list(news).index("N150")], strict=True))
    front_page = ids_of(recommender.recommend())
    assert (
        np.mean([cosines[e] for e in ids_of(related)])
        > np.mean([cosines[e] for e in front_page]) + 0.2
    )
    assert all(int(each[1:]) >= 90 for each in ids_of(related))  # of the last three days
    assert ids_of(
        recommender.recommend([f"N{n}" for n in range(1, 30, 3)], similar_to="N150")
    ) != ids_of(related)
    with pytest.raises(InputError, match="similar_to is 'gone'"):
        recommender.recommend(similar_to="gone")
    assert recommender.recommend(similar_to="gone", skip_unknown=True).unknown == ["gone"]


def test_the_command_has_the_options_of_the_service(model, recommender):
    flags = [
        "--exclude",
        "N150,N153",
        "--categories",
        "sports,food",
        "--exclude-categories",
        "food",
    ]
    flags += ["--max-age-hours", 20, "--time", NOON.isoformat(), "--variety", 0.3, "--no-skip-read"]
    flags += ["--history", "N156", "--similar-to", "N159", "--user-id", "U1", "--page", "N159"]
    options = {
        "exclude": ["N150", "N153"],
        "categories": ["sports"],
        "max_age_hours": 20,
        "time": NOON,
    }
    options |= {
        "variety": 0.3,
        "skip_read": False,
        "similar_to": "N159",
        "user_id": "U1",
        "page": "N159",
    }
    told = bigfair("recommend", model, "--json", *flags).json()["recommendations"]
    assert (
        [each["news_id"] for each in told]
        == ids_of(recommender.recommend(["N156"], **options))
        != []
    )
    assert "is not a time" in refused("recommend", model, "--time", "soon")


def test_the_trees_find_a_click_anywhere_in_its_list(ranked, site):
    """LightGBM breaks ties by position. With every click first, one tree would look the best."""
    dataset, vocabulary = Dataset.open(site), Run.open(ranked).forests().vocabulary
    sample = pool_sample(dataset, "valid", 200, vocabulary)
    examples = growing._examples(
        sample, ListReader(dataset, vocabulary), pool_columns_of(vocabulary)
    )
    labels = examples.clicks.labels
    assert len(labels) > 100 and labels.values.sum() == len(labels)
    assert labels.values[labels.starts].mean() < 0.1


def test_an_empty_catalogue_gives_an_empty_list(recommender):
    recommender.observe([{"news_id": "N1", "time": NOON, "clicked": True, "user_id": "U"}])
    recommender.remove_news(each.news_id for each in recommender.list_news())
    assert recommender.recommend(user_id="U", time=NOON + timedelta(minutes=1)) == []


def test_the_command_keeps_the_embargo_of_a_new_article(model, tmp_path):
    rows = "news_id,title,category,published\nsoon,Merger,late,2099-01-01\nout,Storm,late,\n"
    (tmp_path / "news.csv").write_text(rows)
    told = bigfair(
        "recommend", model, "--news", tmp_path / "news.csv", "--categories", "late", "--json"
    )
    assert [each["news_id"] for each in told.json()["recommendations"]] == ["out"]
    (tmp_path / "news.csv").write_text(rows.replace("2099-01-01", "01/02/2099"))
    told = bigfair("recommend", model, "--news", tmp_path / "news.csv", status=2)
    assert "may be an embargo" in told.err


def test_a_column_that_only_has_a_roles_name_costs_no_event(recommender):
    event = {
        "news_id": "N1",
        "time": NOON,
        "clicked": True,
        "context": "home",
        "page": {"url": "/"},
    }
    assert recommender.observe([event]).taken == 1


def test_threads_may_ask_at_once_just_after_the_catalogue_has_changed():
    article_index = ArticleIndex(np.arange(300_000)[::-1].copy(), *np.zeros((2, 300_000)))
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(article_index.find, [np.array([299_999, -5])] * 8))
    assert all(each.tolist() == [0, -1] for each in found)
