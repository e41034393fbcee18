"""What the service takes for an id, a time and an article, and what a bad row costs."""

import json
import shutil
import time
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.core.hashing import reader_key
from bigfair.serve.events import request_id
from bigfair.serve.state.entries import Edits, Entry, StoryFields
from bigfair.signals.live.events import Event
from local_service import LocalService
from support import ROOT

pytestmark = pytest.mark.usefixtures("without_background_tasks")

MODEL, CASES = ROOT / "tests/stored/2/model", ROOT / "tests/cases"
HOUR = 3_600


@pytest.fixture
def service(tmp_path):
    return LocalService(MODEL, tmp_path, remember=True, anonymous=["guest", "-1"])


def answers_to(case, service):
    requests = (CASES / case / "requests.json").read_text().replace('"NOW"', str(time.time()))
    return [service.call(e["method"], e["path"], e["body"]) for e in json.loads(requests)]


def ids_in(answer):
    return [each["news_id"] for each in answer["recommendations"]]


def history_of(service, user):
    return service.call("GET", f"/users/{quote(user)}")["history"]


def test_visitors_who_are_sent_as_null_share_no_history(service):
    assert sorted(ids_in(answers_to("placeholder-reader", service)[-1])) == ["g1a", "g1b"]


@pytest.mark.parametrize("user", ["undefined", "guest", -1.0])
def test_a_logged_out_reader_is_neither_remembered_nor_logged_by_an_id(service, user):
    service.tell({"user_id": user, "news_id": "N1", "clicked": True})
    assert "N1" in ids_in(service.ask(user)) and history_of(service, str(user)) == []
    assert service.exchange("PUT", f"/users/{user}", {"history": ["N1"]})[0] == 422
    assert [row["user_id"] for row in service.logged()] == [None]


def test_events_wait_only_for_an_id_that_no_model_has(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    untitled = pq.read_table(model / "news.parquet")[:1].to_pylist()[0]
    schema = pq.read_schema(model / "untitled.parquet")
    table = pa.Table.from_pylist([untitled | {"news_id": "untitled", "title": None}], schema)
    pq.write_table(table, model / "untitled.parquet")
    assert LocalService(model, tmp_path).worker.unknown(["N1", "untitled", "new"]) == ["new"]


def test_it_takes_every_id_that_it_gives_out(backbone, tmp_path):
    model = api.export(news=CASES / "long-id/articles.csv", backbone=backbone, out=tmp_path / "m")
    service = LocalService(model.folder, tmp_path)
    listed, counted, blocked = answers_to("long-id", service)
    assert len(blocked["news_id"]) == 310 and blocked["news_id"] in ids_in(listed)
    assert counted["taken"] == 2 and ids_in(service.ask()) == ["short"]


def test_a_whole_number_is_one_id_however_it_is_spelled(service):
    service.call("PUT", "/news", {"news": [{"news_id": "5.0", "title": "Pasta"}]})
    service.tell({"user_id": "7.0", "news_id": 5.0, "clicked": True})
    assert history_of(service, "7") == ["5"]
    assert ids_in(service.ask(candidates=["5.0", 5, "5"])) == ["5"]
    assert service.call("PATCH", "/news/5.0", {"blocked": True})["news_id"] == "5"
    assert ids_in(service.ask(candidates=[5])) == []
    assert service.call("DELETE", "/users/7") == {"removed": 1}
    assert history_of(service, "7.0") == [] and service.logged() == []


def test_ids_that_an_earlier_release_stored_as_written_are_still_reached(service):
    story = StoryFields(title="Pasta", abstract=None, category=None, published=None, is_dated=False)
    ids, now = ["5.0", "NA", "a\nb"], int(time.time() * 10**6)
    service.worker.write(Entry(received=now, edits=Edits(added=dict.fromkeys(ids, story))))
    service.worker.apply_edits()
    assert sorted(ids_in(service.ask(candidates=ids))) == ids
    assert service.tell({"news_id": "5.0"}, {"news_id": "NA"})["taken"] == 2
    for news_id in ids:
        assert service.call("DELETE", f"/news/{quote(news_id)}") == {"removed": 1}

    users = ["7.0", "8.0", "null", "1.23457E+11"]
    service.worker.histories.add(Event("N1", now - 10**6, True, user) for user in users)
    service.tell({"user_id": "7.0", "news_id": "N2", "clicked": True})
    assert (history_of(service, "7"), history_of(service, "8")) == (["N1", "N2"], ["N1"])
    for user in ("7", "8", *users[2:]):
        assert service.call("DELETE", f"/users/{quote(user)}") == {"removed": 1}
    assert not any(service.worker.replica.log.reader(reader_key(user)) for user in users)


def test_a_bad_row_costs_that_row_and_is_named(service):
    view = {"news_id": "N1", "user_id": "U"}
    answer = service.tell(view | {"user_id": "1.23457E+11"}, view, view | {"time": "noon"})
    assert (answer["taken"], answer["left_out"], answer["reasons"]["malformed"]) == (1, 2, 2)
    assert answer["faults"][0].startswith(
        "events.0.user_id: 1.23457E+11 is a long id that a spread"
    )
    assert answer["faults"][1].startswith("events.2.time: 'noon' is not a time")
    assert 'bigfair_events_total{outcome="malformed"} 2.0' in service.call("GET", "/metrics")
    assert [row["user_id"] for row in service.logged()] == ["U"]

    stories = [{"news_id": "null", "title": "Pasta"}, "S1", {"news_id": "S2", "title": "Pasta"}]
    answer = service.call("PUT", "/news", {"news": stories})
    assert answer["added"] == 1 and [each[:6] for each in answer["faults"]] == ["news.0", "news.1"]
    status, answer = service.exchange("PUT", "/news", {"news": stories[:2]})
    assert status == 422 and "'null' stands for a missing value" in answer["message"]


@pytest.mark.parametrize("hours", [30, 24 * 9])
def test_a_backlog_is_logged_once_and_remembered_but_changes_no_count(service, hours):
    now, view = time.time(), {"news_id": "N1", "user_id": "U", "impression_id": "front"}
    service.tell(view, *({"news_id": "N2", "time": now - 24 * HOUR * day} for day in range(5)))
    before, then = service.ask(time=now + HOUR)["recommendations"], now - hours * HOUR
    click = view | {"time": then + 9, "clicked": True, "impression_id": None}
    for expected in ({"too_old": 2}, {"repeated": 2}):
        reasons = service.tell(view | {"time": then}, click)["reasons"]
        assert {reason: count for reason, count in reasons.items() if count} == expected
    assert history_of(service, "U") == ["N1"]
    own = [(row["clicked"], row["click_alone"]) for row in service.logged() if row["user_id"]]
    assert own == [(False, False), (True, True), (False, False)]
    assert service.ask(time=now + HOUR)["recommendations"] == before


def test_only_a_request_id_of_its_own_state_is_believed(service, tmp_path):
    served = service.served(answer := service.ask("U"))
    claims = served._replace(arm="mine", arm_share=7, experiment="z")
    service.call("DELETE", "/users/someone")  # which leaves only a snapshot
    restarted = LocalService(MODEL, tmp_path)
    names = [answer["request_id"], request_id(claims, ["N1"], b"")]
    restarted.tell(*({"news_id": "N1", "user_id": "U", "impression_id": each} for each in names))
    logged = [(row["model"], row["arm"]) for row in restarted.logged()]
    assert logged == [(served.model, None), (None, None)]


def test_a_title_is_taken_as_a_reader_sees_it(service):
    story = {"news_id": "S", "title": "<em>Pasta</em> &#8216;n&#8217; AT&T"}
    service.call("PUT", "/news", {"news": [story]})
    assert service.call("GET", "/news/S")["title"] == "Pasta ‘n’ AT&T"
    assert service.call("PATCH", "/news/S", {"title": "R&amp;D"})["title"] == "R&D"
