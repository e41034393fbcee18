"""What editors corrected, removed or blocked stays so: in the log, in later models, and by any path."""

import shutil
import sqlite3
import time
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from bigfair import Recommender
from bigfair.core.errors import InputError
from bigfair.events.articles import listed_articles, with_edits
from bigfair.serve.state import entries
from bigfair.store.location import Location
from bigfair.store.production import changing_production
from bigfair.store.service import ServiceLog, default_state
from live_service import Service
from local_service import LocalService
from support import ROOT, bigfair

STORED = ROOT / "tests/stored/3"
FALSE, TRUE = "The senator was arrested", "The senator was not arrested"
CORRECTED, REPLACED, DELETED, BLOCKED = IDS = ["N140", "N141", "N142", "N143"]


def put(service, **titles):
    service.call("PUT", "/news", {"news": [{"news_id": i, "title": t} for i, t in titles.items()]})


def edit(service):
    service.call("PATCH", f"/news/{CORRECTED}", {"title": TRUE})
    put(service, **{REPLACED: "Pasta"})
    service.call("DELETE", f"/news/{DELETED}")
    service.call("PATCH", f"/news/{BLOCKED}", {"blocked": True})


def titles(service):
    answer = service.call("POST", "/recommend", {"candidates": IDS, "time": time.time()})
    return {each["news_id"]: each["title"] for each in answer["recommendations"]}


AS_EDITED = {CORRECTED: TRUE, REPLACED: "Pasta"}


@pytest.mark.slow
def test_they_reach_the_dataset_and_the_next_model_and_can_be_undone_there(tmp_path):
    service, run = LocalService(STORED / "model", tmp_path), STORED / "runs/plm-nr"
    put(service, **{CORRECTED: FALSE})
    for day in range(1, 4):
        seen = {"user_id": "U", "impression_id": day, "time": f"2024-03-0{day}T12:00"}
        service.tell(*(seen | {"news_id": each, "clicked": each == DELETED} for each in IDS))
    service.logged()
    edit(service)
    service.logged()
    tables = ["--events", tmp_path / "log/events", "--news", tmp_path / "log/news"]
    bigfair(
        "etl", "events", *tables, "--test-days", 1, "--tokenizer", run, "--out", tmp_path / "data"
    )
    bigfair(
        "export", run, "--dataset", tmp_path / "data", "--out", model := tmp_path / "next/model"
    )

    recommender = Recommender.load(model)
    recommender.add_news({"new": "Rain"})
    for asked in ({"candidates": IDS, "skip_unknown": True}, {"top": None}):
        listed = {each.news_id: each.title for each in recommender.recommend(**asked)}
        assert {each: listed[each] for each in IDS if each in listed} == AS_EDITED
    indexed = pq.read_table(model / "news.parquet")["news_id"].to_pylist()
    assert DELETED not in indexed and BLOCKED not in indexed
    assert BLOCKED in recommender and DELETED not in recommender  # Only one counts in histories.

    later = LocalService(model, tmp_path / "next")  # with a new state and a new log
    assert titles(later) == AS_EDITED and later.call("GET", f"/news/{BLOCKED}")["blocked"]
    put(later, **{DELETED: "Back", BLOCKED: "Still blocked"})
    assert titles(later) == AS_EDITED | {DELETED: "Back"}
    later.call("PATCH", f"/news/{BLOCKED}", {"blocked": False})
    later.logged()
    news = listed_articles(tmp_path / "next/log/news").table.to_pylist()
    assert titles(later) == {row["news_id"]: row["title"] for row in news if row["news_id"] in IDS}
    assert len(titles(later)) == 4


def test_an_older_model_takes_them_from_the_logs_articles(tmp_path):
    edit(service := LocalService(STORED / "model", tmp_path))
    service.logged()
    asked = ["--news", tmp_path / "log/news", "--top", 999, "--json"]
    listed = bigfair("recommend", STORED / "model", *asked).json()["recommendations"]
    assert {
        each["news_id"]: each["title"] for each in listed if each["news_id"] in IDS
    } == AS_EDITED


def test_a_cleared_date_does_not_return_from_the_publishers_table(tmp_path):
    service = LocalService(STORED / "model", tmp_path)
    service.call("PATCH", f"/news/{CORRECTED}", {"published": None})
    service.logged()
    service = LocalService(STORED / "model", tmp_path, state=str(tmp_path / "new.db"))
    put(service, **{CORRECTED: TRUE})
    service.call("PATCH", f"/news/{BLOCKED}", {"blocked": True})
    service.logged()
    rows = "".join(f"{each},Own,2001-09-01\n" for each in IDS)
    (own := tmp_path / "own.csv").write_text(f"news_id,title,published\n{rows}")
    news = with_edits(listed_articles(own), ServiceLog(Location.of(tmp_path / "log"))).table
    assert [row["news_id"] for row in news.to_pylist() if not row["published"]] == [CORRECTED]


def test_no_number_of_later_articles_evicts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MOST_ADDED", 3)
    service = LocalService(STORED / "model", tmp_path)
    put(service, **{CORRECTED: FALSE})
    edit(service)
    for number in range(5):
        put(service, **{f"S{number}": "Rain"})
        service.call("PATCH", f"/news/S{number}", {"title": "Sun", "blocked": True})
        service.call("DELETE", f"/news/S{number}")
    assert list(service.worker.replica.state.edits.added) == ["S2", "S3", "S4"]
    assert titles(service) == titles(LocalService(STORED / "model", tmp_path)) == AS_EDITED


def test_a_restored_backup_takes_them_from_the_log_and_undoes_none_there(tmp_path):
    service, backup = LocalService(STORED / "model", tmp_path), str(tmp_path / "backup.db")
    put(service, **{CORRECTED: FALSE})
    with (
        closing(sqlite3.connect(tmp_path / "state.db")) as one,
        closing(sqlite3.connect(backup)) as other,
    ):
        one.backup(other)
    edit(service)
    rows = service.logged("news")
    for state in (backup, str(tmp_path / "new.db")):
        restored = LocalService(STORED / "model", tmp_path, state=state)
        assert titles(restored) == AS_EDITED
        restored.tell({"news_id": "N1"})
        assert restored.logged("news") == rows


def test_an_article_that_is_sent_again_unchanged_is_not_logged_again(tmp_path):
    service, counts = LocalService(STORED / "model", tmp_path), []
    for title in ("Rain", "Rain", "Sun"):
        put(service, new=title)
        counts.append(sum(row["news_id"] == "new" for row in service.logged("news")))
    assert counts == [1, 1, 2]


def test_those_that_release_0_3_kept_only_in_its_state_reach_its_log(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/4", tmp_path / "stored")
    service = LocalService(STORED / "model", stored)
    service.logged()
    logged = {
        row["news_id"]: row["title"]
        for row in listed_articles(stored / "log/news").table.to_pylist()
    }
    kept, answers = service.worker.replica.state.edits, {}
    for news_id in kept.ids():
        status, shown = service.exchange("GET", f"/news/{news_id}")
        answers[news_id] = shown["title"] if status == 200 and not shown["blocked"] else None
    assert None in answers.values() and answers == {each: logged.get(each) for each in answers}


@pytest.mark.slow
def test_the_guides_way_from_a_model_to_production_keeps_them(tmp_path):
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    with Service(model) as service:
        edit(service.ready())
    bigfair("promote", model, "--to", tmp_path / "production")
    with Service(tmp_path / "production") as service:
        assert titles(service.ready()) == AS_EDITED


def test_a_service_has_one_state_by_whatever_path_its_model_is_served(tmp_path):
    def state_of(place):
        return default_state(Location.of(place)).resolve()

    def promote(model, place):
        with changing_production(Location.of(tmp_path / place)) as production:
            production.promote(Location.of(model))

    model = shutil.copytree(STORED / "model", tmp_path / "out/model")
    (first := state_of(model)).touch()
    assert first == tmp_path / "out/model.state.db"
    (tmp_path / "link").symlink_to(model)
    for place in ("out/production", "store/production"):
        promote(model, place)
    newer = shutil.copytree(ROOT / "tests/stored/2/model", tmp_path / "out/newer")
    with pytest.raises(InputError, match=r"out/model.state.db.*\nGive --state"):
        state_of(newer)  # It may be another site's.
    promote(newer, "out/production")
    places = ["out/production", "store/production", "link", "out/newer"]
    assert {state_of(tmp_path / each) for each in places} == {first}
    assert state_of(shutil.copytree(model, tmp_path / "out/copy")) == first
