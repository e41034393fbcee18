"""What `GET /`, `/health` and `/metrics` say of today. `test_site.py` looks at it in a browser."""

import re
import time

import pytest
from starlette.testclient import TestClient

from bigfair.serve.app import app_of
from bigfair.serve.status import editors_page
from bigfair.signals.live.observations import Observations
from local_service import LocalService
from support import ROOT

pytestmark = pytest.mark.usefixtures("without_background_tasks")

MODEL, DAY = ROOT / "tests/stored/2/served/model", 86_400


def text_of(service):
    page = editors_page(service.worker, "http://localhost/")
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def show(service, history, clicks, when):
    """Each view, and then its click, and then both again."""
    answer = service.ask("U" * (1 + len(history)), history=history, top=4)
    own = {"impression_id": answer["request_id"], "time": when, "user_id": "U" * (1 + len(history))}
    views = [own | {"news_id": each["news_id"]} for each in answer["recommendations"]]
    for _ in range(2):
        service.tell(*views)
        service.tell(*(each | {"clicked": True} for each in views[:clicks]))


def test_the_click_rates_are_those_of_each_hour_and_bucket(tmp_path):
    service, now = LocalService(MODEL, tmp_path), time.time()
    show(service, [], 2, now - DAY)
    show(service, [], 1, now)
    show(service, ["?"] * 6, 3, now)
    service.tell({"user_id": "somebody", "news_id": "?"})
    row = "25.0% 1 of 4 50.0% 2 of 4 75.0% 3 of 4 –"
    text = text_of(LocalService(MODEL, tmp_path))  # another worker
    assert f"{time.gmtime(now).tm_hour:02}:00 {row}" in text and f"Last 24 hours {row}" in text
    counted = re.findall(
        r'bigfair_(views|clicks)_total\{bucket="(\w+)"\} (\d+)', service.call("GET", "/metrics")
    )
    assert [" ".join(each) for each in counted] == [
        *("views cold 8", "views heavy 4", "views unknown 1"),
        *("clicks cold 3", "clicks heavy 3", "clicks unknown 0"),
    ]
    observed = service.worker.replica.state.observations
    restored = Observations.from_arrays(observed.to_arrays())
    assert restored.hourly.at().tolist() == [[8, 3], [4, 3], [1, 0]]


def test_without_a_request_id_a_remembered_history_tells_the_bucket(tmp_path):
    service = LocalService(MODEL, tmp_path, remember=True)
    service.call("PUT", "/users/heavy", {"history": list("abcdef")})
    service.tell(*({"user_id": each, "news_id": "a"} for each in ("heavy", "new", None)))
    assert service.worker.replica.state.observations.hourly.at()[:, 0].tolist() == [2, 1, 0]


def test_counts_that_are_days_old_are_a_problem_until_an_event_comes(tmp_path):
    service = LocalService(MODEL, tmp_path)
    for age, problems in ((2 * DAY, ["counts_old"]), (DAY / 2, [])):
        show(service, [], 1, time.time() - age)
        health = service.call("GET", "/health")
        assert (health["problems"], health["status"] == "ok") == (problems, not problems)
        assert ("for over a day" in text_of(service)) == bool(problems)


def test_it_gives_each_story_a_reason_and_lists_the_rules(tmp_path):
    service = LocalService(MODEL, tmp_path)
    news = [
        {"news_id": each, "title": f"The {each} one"} for each in ("liked", "new", "held", "gone")
    ]
    service.call("PUT", "/news", {"news": news})
    service.call("PATCH", "/news/held", {"pin": 2, "pin_until": "2199-01-01"})
    service.call("PATCH", "/news/gone", {"blocked": True})
    service.tell(*({"user_id": n, "news_id": "liked", "clicked": True} for n in range(9)))
    text = text_of(service)
    assert re.search(
        r"The liked one It appeared just now, and is clicked \d\.\d times as often", text
    )
    assert "The held one An editor pinned it." in text
    assert "held is pinned at place 2 until 2199-01-01 00:00 UTC." in text
    assert text.count("The gone one") == text.count("gone is blocked.") == 1
    assert '{"user_id": "U1", "top": 5}' in text


def test_the_token_as_a_password_opens_only_the_pages_that_read(tmp_path, monkeypatch):
    monkeypatch.setenv("BIGFAIR_TOKEN", "sé:cret")
    client = TestClient(app_of(LocalService(MODEL, tmp_path).worker, {}))
    for wrong in (None, ("editor", "secret"), ("sé:cret", "")):
        answer = client.get("/", auth=wrong)
        assert answer.status_code == 401 and answer.headers["WWW-Authenticate"].startswith("Basic")
    assert client.get("/", headers={"Authorization": "Basic !"}).status_code == 401
    client.auth = ("editor", "sé:cret")
    assert "cret" not in client.get("/").text
    assert {client.get(path).status_code for path in ("/", "/metrics", "/openapi.json")} == {200}
    for method, path in (("GET", "/users/U1"), ("DELETE", "/news/N1"), ("POST", "/recommend")):
        assert client.request(method, path).status_code == 401
