"""What `Recommender` lets be shown, odd arguments, variety and forks."""

import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from bigfair.core.errors import InputError
from bigfair.recommend.variety import varied_order
from popularity_oracle import all_views
from support import finish, start, without_copies

AFTER_A_FORK = """
import os, signal, sys, torch
from bigfair import Recommender
model = Recommender.load(sys.argv[1])
def work():
    torch.ones(2_000, 2_000).exp().sum()  # large enough for OpenMP's threads
    model.add_news({"new": "Pasta"})
    model.observe([{"news_id": "new", "time": "2024-03-01", "clicked": True}])
    return model.recommend(["new"], top=1)[0].news_id
expected = work()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(work() != expected)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def ids_of(ranking):
    return [each.news_id for each in ranking]


def test_filters_leave_out_what_they_say_and_keep_the_order(recommender, news, day):
    without_copies(recommender)
    now = day[-1]["time"]
    everything = ids_of(recommender.recommend(top=None, time=now))
    category = dict(zip(news["news_id"], news["category"], strict=True))
    published = dict(zip(news["news_id"], news["published"], strict=True))
    wanted = news["category"][0]

    def kept(**options):
        found = ids_of(recommender.recommend(top=None, time=now, **options))
        assert 0 < len(found) < len(everything)
        return found

    assert kept(exclude=[*everything[:5], "?"]) == everything[5:]
    assert kept(categories=[wanted.upper()]) == [e for e in everything if category[e] == wanted]
    young = [e for e in everything if published[e] and now - published[e] <= timedelta(hours=30)]
    assert kept(max_age_hours=30) == young
    assert recommender.recommend(categories=[]) == []


def test_without_a_date_an_article_is_as_old_as_its_first_view(news, dataset):
    views = all_views(dataset)
    for news_id, published in list(zip(news["news_id"], news["published"], strict=True))[::40]:
        first = min((view.time for view in views if view.news_id == news_id), default=None)
        assert published == (first and first.replace(second=0))


def test_read_candidates_stay_unless_they_are_to_be_skipped(recommender, news):
    read, other = news["news_id"][:2]
    assert sorted(ids_of(recommender.recommend([read], [read, other]))) == sorted([read, other])
    assert ids_of(recommender.recommend([read], [read, other], skip_read=True)) == [other]
    assert read in ids_of(recommender.recommend([read], top=None, skip_read=False))


@pytest.mark.filterwarnings("error")
def test_unknown_ids_are_listed_where_that_is_asked_for(recommender, news):
    known = news["news_id"][:4]
    ranking = recommender.recommend(["?", known[0]], ["!", *known, "?"], skip_unknown=True)
    assert ranking.unknown == ["?", "!"]
    assert ranking == recommender.recommend(known[:1], known)


def test_articles_are_listed_and_removed(recommender, news):
    gone, before = news["news_id"][0], datetime.now(UTC)
    recommender.add_news({"A": "Pasta", "B": "Pie"}, {"A": "food"}, published={"B": "2020-01-02"})
    recommender.remove_news([gone, "?"])
    *rest, a, b = recommender.list_news()
    assert [each.news_id for each in rest] == news["news_id"][1:]
    assert a[:3] == ("A", "Pasta", "food") and a.published >= before
    assert b == ("B", "Pie", None, datetime(2020, 1, 2, tzinfo=UTC))
    assert gone not in recommender
    assert ids_of(recommender.recommend(max_age_hours=1)) == ["A"]
    recommender.remove_news(each.news_id for each in recommender.list_news())
    assert recommender.recommend(["A"], skip_unknown=True) == []


def test_many_readers_get_what_each_gets_alone(recommender, day):
    histories, shown = [each["history"] for each in day[:20]] + [[]], day[0]["candidates"]
    for candidates in (None, shown):
        together = recommender.recommend_many(histories, candidates, top=4)
        for history, ranking in zip(histories, together, strict=True):
            alone = recommender.recommend(history, candidates, top=4)
            assert [e.score for e in ranking] == pytest.approx([e.score for e in alone], abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_ids_in_any_container_are_the_same_ids(recommender):
    recommender.add_news({7: "Pasta", 8.0: "Senator", "9": "Quarterback"})
    expected = recommender.recommend(["7", "8"], ["9", "7"])
    for form in (tuple, np.array, np.float32, torch.tensor, torch.Tensor, pd.Series, pa.array):
        assert recommender.recommend(form([7, 8]), form([9, 7])) == expected
    assert recommender.recommend(list(torch.tensor([7, 8])), [9.0, np.int64(7)]) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"history": pd.DataFrame({"news_id": ["N1"]})}, "one of its columns"),
        ({"history": pa.table({"news_id": ["N1"]})}, "one of its columns"),
        ({"history": np.array([["N1", "N2"]])}, "not an id"),
        ({"history": [b"N1"]}, "not an id"),
        ({"history": torch.tensor([123_456_789.0])}, "lost digits"),
        ({"history": pa.array([2.0**25], pa.float32())}, "lost digits"),
        ({"history": None}, "not a list"),
        ({"candidates": torch.tensor(7)}, "not a list"),
        ({"categories": "sports"}, "not a list of categories"),
        ({"top": 2.5}, "whole number"),
        ({"variety": 2}, "from 0 to 1"),
        ({"max_age_hours": float("nan")}, "max_age_hours is nan"),
        ({"time": "yesterday"}, "not a time"),
    ],
)
def test_odd_arguments_are_refused(recommender, arguments, cause):
    with pytest.raises(InputError, match=cause):
        recommender.recommend(**arguments)


def test_variety_puts_back_a_twin_and_what_is_shown_the_most():
    scores, vectors = (
        np.array([1.0, 0.9, 0.8, 0.0]),
        np.array([[1, 0], [1, 0], [-1, 1], [-1, -1.0]]),
    )
    assert varied_order(scores, vectors, np.zeros(4), 0.01, None).tolist() == [0, 1, 2, 3]
    assert varied_order(scores, vectors, np.zeros(4), 0.5, None).tolist() == [0, 2, 1, 3]
    assert varied_order(scores, vectors, np.array([99, 0, 0, 0]), 0.5, 2).tolist() == [1, 2]


def test_variety_changes_only_the_order(recommender):
    plain, varied = (recommender.recommend(top=None, variety=weight) for weight in (0, 0.7))
    assert plain != varied and sorted(plain) == sorted(varied)
    assert recommender.recommend(top=5, variety=0.7) == varied[:5]


def test_it_works_after_a_fork(model):
    finish(start(sys.executable, "-c", AFTER_A_FORK, model, OMP_NUM_THREADS="2"))
