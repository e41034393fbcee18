"""Tags and data, from a table or a request to an answer, the log and the next model."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import Recommender, api
from bigfair.core.errors import InputError
from bigfair.events.articles import listed_articles
from local_service import LocalService
from support import ROOT, bigfair

MODEL = ROOT / "tests/stored/2/model"
DATA = {"link": "/é?a=1&b", "picture": {"width": 300}}
NEWS = [
    {"news_id": "free", "title": "Pasta", "tags": ["North East"], "data": DATA},
    {"news_id": "paid", "title": "Senator", "tags": ["Premium", "North East"]},
    {"news_id": "south", "title": "Quarterback", "tags": ["south", "premium"]},
]


def ids_in(answer):
    return {each["news_id"] for each in answer["recommendations"]}


@pytest.fixture
def service(tmp_path):
    service = LocalService(MODEL, tmp_path)
    service.call("PUT", "/news", {"news": NEWS})
    return service


@pytest.mark.parametrize(
    "source", [{}, {"candidates": ["free", "paid", "south"]}, {"similar_to": "N1"}]
)
def test_filters_hold_in_every_kind_of_list_and_against_a_pin(service, source):
    service.call("PATCH", "/news/paid", {"pin": 1})
    assert ids_in(service.ask(**source, tags=["north east", "SOUTH"])) == {"free", "paid", "south"}
    assert ids_in(service.ask(**source, tags=["north east"], exclude_tags=["premium"])) == {"free"}
    assert ids_in(service.ask(**source, tags=[])) == set()
    assert not {"paid", "south"} & ids_in(service.ask(**source, exclude_tags=["premium"], top=999))


def test_a_name_that_no_article_has_is_named(service):
    asked = {
        "exclude_categories": ["sprot"],
        "tags": ["south", "west"],
        "exclude_tags": ["PREMIUM"],
    }
    assert service.ask(**asked)["unknown_filters"] == {
        "exclude_categories": ["sprot"],
        "tags": ["west"],
    }
    service.call("DELETE", "/news/south")
    assert service.ask(tags=["south"])["unknown_filters"] == {"tags": ["south"]}
    with pytest.warns(UserWarning, match="exclude_categories: no article has sprot"):
        Recommender.load(MODEL).recommend(exclude_categories=["sprot"])
    known = Recommender.load(MODEL).list_news()[0].category
    told = bigfair("recommend", MODEL, "--exclude-categories", f"{known},sprot").err
    assert "--exclude-categories: no article has sprot." in told


def test_an_edit_changes_only_its_field_and_reaches_the_next_model(service, backbone, tmp_path):
    assert service.ask(candidates=["free"])["recommendations"][0]["data"] == DATA
    assert service.call("PATCH", "/news/free", {"tags": ["premium"]})["data"] == DATA
    assert service.call("PATCH", "/news/paid", {"data": {"link": "/p"}})["tags"] == NEWS[1]["tags"]
    assert service.call("PATCH", "/news/south", {"tags": None})["tags"] == []
    service.call("PATCH", "/news/N1", {"tags": ["premium"]})  # one of the export's own
    service.logged()
    model = api.export(news=service.log / "news", backbone=backbone, out=tmp_path / "next")
    (anew := tmp_path / "anew").mkdir()
    restored = LocalService(MODEL, anew, log=str(service.log))
    for each in (service, restored, LocalService(model.folder, tmp_path / "next", log=None)):
        found = {e["news_id"]: e.get("data") for e in each.ask(tags=["premium"])["recommendations"]}
        assert found == {"free": DATA, "paid": {"link": "/p"}, "N1": None}


def test_a_story_that_was_sent_without_tags_keeps_its_exports_until_they_are_cleared(
    backbone, tmp_path
):
    (file := tmp_path / "news.csv").write_text(
        "news_id,title,tags\npaid,Pasta,premium\nfree,Senator,"
    )
    model = api.export(news=file, backbone=backbone, out=tmp_path / "model")
    service = LocalService(model.folder, tmp_path)
    service.call("PUT", "/news", {"news": [{"news_id": "paid", "title": "The best pasta"}]})
    assert ids_in(service.ask(exclude_tags=["premium"])) == {"free"}
    service.call("PATCH", "/news/paid", {"tags": None})
    assert ids_in(service.ask(exclude_tags=["premium"])) == {"free", "paid"}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    "fields",
    [
        {"tags": "premium"},
        {"tags": ["x"] * 101},
        {"data": "/a"},
        {"data": {"x": "x" * 2_048}},
        {"data": nested(300)},
    ],
)
def test_what_an_answer_could_not_hold_is_refused(service, fields):
    status, answer = service.exchange("PATCH", "/news/free", fields)
    assert status == 422 and answer["message"].startswith(*fields)


def test_the_deepest_data_that_is_taken_comes_back(service):
    taken = (
        d
        for d in range(260, 0, -1)
        if service.exchange("PATCH", "/news/free", {"data": nested(d)})[0] == 200
    )
    deepest = nested(next(taken))
    assert service.ask(candidates=["free"])["recommendations"][0]["data"] == deepest


@pytest.mark.parametrize(
    "cell",
    [
        "North East, premium",
        "North East|premium",
        '["North East", "premium"]',
        "['North East', 'premium']",
        '{"North East",premium}',
    ],
)
def test_a_tables_tags_are_read_however_they_are_listed(tmp_path, cell):
    quoted = [each.replace('"', '""') for each in (cell, json.dumps(DATA))]
    rows = [
        "news_id,title,Tags,data",
        'a,Pasta,"{}","{}"'.format(*quoted),
        "b,Pie,,2024-03-05",
        "c,Pear,NULL,",
    ]
    (file := tmp_path / "news.csv").write_text("\n".join(rows))
    read = listed_articles(file).table.to_pydict()
    assert read["tags"] == [["North East", "premium"], None, None]
    assert [each and json.loads(each) for each in read["data"]] == [DATA, None, None]


def test_typed_columns_and_a_named_field_are_read_too(tmp_path):
    row = {"news_id": "a", "title": "Pasta", "terms": [{"name": "x"}, {"name": "y"}], "meta": DATA}
    pq.write_table(pa.Table.from_pylist([row]), file := tmp_path / "news.parquet")
    [read] = listed_articles(file, {"tags": "terms.name", "data": "meta"}).table.to_pylist()
    assert (read["tags"], json.loads(read["data"])) == (["x", "y"], DATA)


def test_a_recommender_takes_them_too():
    recommender = Recommender.load(MODEL)
    recommender.add_news({"a": "Pasta", "b": "Pie"}, tags={"a": ("x", "y")}, data={"a": DATA})
    ranking = recommender.recommend(tags=["Y"])
    assert [news_id for news_id, _, _ in ranking] == ["a"] and ranking.data == [DATA]
    with pytest.raises(InputError, match="not a list of tags"):
        recommender.add_news({"a": "Pasta"}, tags={"a": "premium"})


@pytest.mark.slow
def test_they_pass_through_a_night(service, backbone, tiny, tmp_path):
    views = [
        {"news_id": each["news_id"], "time": 1_709_251_200 + n * 9_000, "user_id": f"U{n % 5}"}
        | {"impression_id": f"I{n}", "clicked": place == n % 3}
        for n in range(40)
        for place, each in enumerate(NEWS)
    ]
    service.tell(*views)
    service.logged()
    tables = {"events": service.log / "events", "news": service.log / "news"}
    api.etl_events(**tables, out=(dataset := tmp_path / "dataset"), tokenizer=backbone)
    bigfair("train", dataset, "--out", tmp_path / "run", *tiny, "--max-steps", 2)
    recommender = Recommender.load(api.export(tmp_path / "run", tmp_path / "model"))
    ranking = recommender.recommend(tags=["north east"], exclude_tags=["premium"])
    assert [each.news_id for each in ranking] == ["free"] and ranking.data == [DATA]
