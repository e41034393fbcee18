"""`bigfair serve`, as a real process on loopback."""

import resource
import shutil
import signal
import socket
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from bigfair import Recommender
from bigfair.serve import guard, messages
from bigfair.serve.app import app_of
from live_service import Service, Valkey, asked_all_along, eventually
from local_service import LocalService
from replay import events_of, replay
from support import ROOT, bigfair, finish, refused, start

STORY = {"news_id": "new/1", "title": "Pasta", "category": "breaking"}
VIEW = {"news_id": "N1", "time": "2019-11-15T12:00:00Z", "clicked": True}
OLD = ["counts_old"]  # The logs are of 2019.
ENCODING_WAITS = """
import time
from pathlib import Path
from bigfair.recommend.model import Encoders
def waiting(self, titles, *more, encode=Encoders.news):
    while len(titles) > 100 and not Path({folder!r}, "go on").exists():
        Path({folder!r}, "begun").touch()
        time.sleep(0.05)
    return encode(self, titles, *more)
Encoders.news = waiting
"""


@pytest.fixture(scope="module")
def guarded(model, tmp_path_factory):
    with Service(model, "--state", tmp_path_factory.mktemp("state"), token="sécret") as service:
        service.token = "sécret".encode().decode("latin-1")  # as http.client must be given it
        yield service.ready()


def breaking(service):
    answer = service.call("POST", "/recommend", {"history": [], "categories": ["breaking"]})
    return [each["news_id"] for each in answer["recommendations"]]


def metrics_of(service):
    families = text_string_to_metric_families(service.call("GET", "/metrics"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def assert_replays_as_scored(impressions, *replicas):
    for scores, impression in zip(replay(impressions, replicas), impressions, strict=True):
        np.testing.assert_allclose(scores, impression["scores"], atol=2e-3)


def test_it_ranks_as_the_library_does_and_counts_what_it_was_asked(guarded, recommender, news):
    history, before = news["news_id"][:6], metrics_of(guarded)
    for clicks in (history, history[:5], []):
        asked = {"history": clicks, "candidates": ["?", *news["news_id"][:30]], "top": 4}
        asked |= {"exclude": history[:2], "time": "2019-11-15T03:00:00+01:00", "variety": 0.3}
        expected = recommender.recommend(**asked, skip_unknown=True)
        answer = guarded.call("POST", "/recommend", asked)
        assert answer["recommendations"] == [pytest.approx(each._asdict()) for each in expected]
        assert answer["unknown"] == ["?"]
    after = metrics_of(guarded)
    for name, more in {
        ("bigfair_recommend_requests_total", "cold"): 2,
        ("bigfair_recommend_requests_total", "heavy"): 1,
        ("bigfair_unknown_ids_total",): 3,
        ("bigfair_request_seconds_count", "/recommend", "200"): 3,
    }.items():
        assert after[name] - before.get(name, 0) == more
    assert 0 < after["bigfair_cold_share",] < 1
    assert after["bigfair_counts_age_seconds",] > 365 * 86_400


def test_without_the_token_nothing_is_read_or_changed(guarded, news):
    kept, view = news["news_id"][0], VIEW | {"impression_id": "unseen"}
    calls = [
        ("POST", "/recommend", {"history": []}),
        ("POST", "/events", {"events": [view]}),
        ("PUT", "/news", {"news": [STORY]}),
        ("DELETE", f"/news/{kept}", None),
        ("GET", "/metrics", None),
        ("GET", "/openapi.json", None),
        ("GET", "/health/../metrics", None),
    ]
    for header in ("", "Bearer ", "Bearer wrong", f"Basic {guarded.token}", guarded.token):
        for call in calls:
            assert guarded.exchange(*call, Authorization=header)[0] == 401
    assert guarded.exchange("GET", "/health", Authorization="")[1]["problems"] == OLD
    assert breaking(guarded) == []
    assert guarded.call("POST", "/recommend", {"history": [kept]})["unknown"] == []
    assert guarded.call("POST", "/events", {"events": [view]})["taken"] == 1


def test_with_no_token_only_a_local_program_gets_in(guarded, model, news, tmp_path):
    worker, path = (
        LocalService(model, tmp_path, remember=True).worker,
        f"/news/{news['news_id'][0]}",
    )
    client = TestClient(app_of(worker, {}), "http://127.0.0.1:8000")
    passed_on = [
        *({name: "192.0.2.1"} for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via")),
        *({"Host": name} for name in ("news.example", "localhost.example:8000", "localhost:443")),
        *({"Origin": name} for name in ("https://news.example", "null")),
    ]
    for headers in passed_on:
        assert client.get("/users/U1", headers=headers).status_code == 403
        answer = client.patch(path, json={"title": "Rewritten"}, headers=headers)
        assert answer.status_code == 403 and "BIGFAIR_TOKEN" in answer.json()["message"]
        assert client.get("/health", headers=headers).status_code == 200
        assert guarded.exchange("GET", path, **headers)[0] == 200  # With a token, a proxy is fine.
    for headers in ({}, {"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}):
        assert client.get(path, headers=headers).json()["title"] == news["title"][0]

    async def behind_a_bare_nginx(scope, *channels):
        await client.app(scope | {"http_version": "1.0"}, *channels)

    assert TestClient(behind_a_bare_nginx).get(path).status_code == 403
    worker.options = replace(worker.options, allow_no_token=True)
    assert TestClient(app_of(worker, {})).get(path, headers=passed_on[0]).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/events", {}, 422, "events: Field required"),
        ("/recommend", {"history": [], "topp": 3}, 422, "topp"),
        ("/recommend", {"history": [None]}, 422, "history.0: "),
        ("/recommend", {"history": [], "time": "03/04/2024"}, 422, "time: '03/04/2024' is not"),
        ("/recommend", {"history": ["N1"] * (messages.MOST_IDS + 1)}, 422, "at most 10000"),
        ("/recommend", {"history": ["\ud800"]}, 422, "history.0"),
        ("/recommend", b'{"history": [], "max_age_hours": NaN}', 422, "finite"),
        ("/recommend", b'{"history": [', 422, "not JSON"),
        ("/recommend", b"[" * 100_000, 400, "body"),
        ("/events", {"events": [VIEW] * (messages.MOST_EVENTS + 1)}, 422, "at most 10000"),
        ("/events", {"events": [VIEW | {"time": "noon"}]}, 422, "events.0.time"),
        ("/events", {"events": [VIEW | {"user_id": "\ud800"}]}, 422, "half of a character"),
        ("/events", {"events": [VIEW | {"\ud800": 1}]}, 422, "events.0"),
        ("/events", b" " * (messages.MOST_BODY_BYTES + 1), 413, "4,194,304 bytes"),
        ("/events", (b" " * messages.MOST_BODY_BYTES, b" "), 413, "4,194,304 bytes"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_its_cause(guarded, path, body, status, cause):
    got, answer = guarded.exchange("POST", path, body)
    assert got == status and cause in answer["message"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(model, tmp_path):
    with Service(model, "--state", tmp_path, "--remember", token="secret") as service:
        checks = (
            "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
        )
        command = ["schemathesis", "run", f"{service.ready().url}/openapi.json", "--checks", checks]
        command += ["--header", "Authorization: Bearer secret", "--max-examples", 25]
        command += ["--generation-deterministic", "--suppress-health-check", "all"]
        told = finish(start("env", "-C", tmp_path, *command, "--phases", "coverage,fuzzing")).out
        assert "Tested: 13" in told
        assert "Traceback" not in service.told


@pytest.mark.slow
def test_a_day_is_scored_as_offline_through_a_kill_and_promotions(
    earlier_model, model, day, news, tmp_path
):
    production, third = tmp_path / "production", len(day) // 3
    gone = next(
        n for n in news["news_id"] if all(n not in i["history"] + i["candidates"] for i in day)
    )
    other, damaged = (
        shutil.copytree(earlier_model, tmp_path / name) for name in ("other", "damaged")
    )
    for folder in (
        other,
        damaged,
    ):  # Only their identity differs, so counts must come from the state.
        record = (folder / "model.json").read_text()
        (folder / "model.json").write_text(
            record.replace('"dataset": "', f'"dataset": "{folder.name}')
        )
    bigfair("promote", earlier_model, "--to", production)
    with Service(production) as service:
        first = service.ready().model()
        service.call("PUT", "/news", {"news": [STORY]})
        assert service.call("DELETE", f"/news/{gone}") == {"removed": 1}
        assert_replays_as_scored(day[:third], service)
        service.kill()
        again = (
            service.start().ready().call("POST", "/events", {"events": events_of(day[third - 1])})
        )
        assert again["taken"] == 0 and again["reasons"]["repeated"] == again["left_out"] > 0

        with asked_all_along(service) as statuses:
            service.process.send_signal(signal.SIGSTOP)
            bigfair("promote", damaged, "--to", production)
            (damaged / "weights.safetensors").write_bytes(b"")
            service.process.send_signal(signal.SIGCONT)
            eventually(lambda: service.problems() == ["promoted_model_failed", *OLD])
            assert service.model() == first and "weights.safetensors" in service.told
            assert_replays_as_scored(day[third : 2 * third], service)
            assert bigfair("promote", "--back", "--to", production).out.strip() == str(
                earlier_model
            )
            eventually(lambda: service.problems() == OLD)
            bigfair("promote", other, "--to", production)
            eventually(lambda: service.model() != first)
            assert_replays_as_scored(day[2 * third :], service)
        assert set(statuses) == {200}
        assert breaking(service) == [STORY["news_id"]]
        assert service.call("POST", "/recommend", {"history": [gone]})["unknown"] == [gone]
        service.call("DELETE", "/news/new%2F1")
        assert breaking(service) == []
        service.process.terminate()
        assert service.process.wait(60) == 0 and "Stopped" in service.told
    alone = shutil.copy(tmp_path / "production.state.db", tmp_path / "alone.db")
    with closing(sqlite3.connect(alone)) as database:
        [last] = database.execute("SELECT content FROM entries ORDER BY number DESC").fetchone()
    assert b'"removed":{"new/1"' in last


@pytest.mark.slow
@pytest.mark.skipif(
    not Valkey.PROGRAM, reason="neither valkey-server nor redis-server is installed"
)
def test_replicas_share_a_server_and_outlast_it(earlier_model, day, tmp_path):
    half = len(day) // 2
    with (
        Valkey(tmp_path / "valkey") as valkey,
        Service(earlier_model, "--state", valkey.url) as one,
        Service(earlier_model, "--state", valkey.url) as other,
    ):
        one.ready().call("PUT", "/news", {"news": [STORY]})
        eventually(lambda: breaking(other.ready()))
        assert_replays_as_scored(day[:half], one, other)
        asked = {"history": [], "time": day[half]["time"].isoformat()}
        before = one.call("POST", "/recommend", asked)["recommendations"]
        assert other.call("POST", "/recommend", asked)["recommendations"] == before

        valkey.kill()
        for replica in (one, other):
            assert replica.exchange("POST", "/events", {"events": [VIEW]})[0] == 503
            assert replica.exchange("DELETE", "/news/new%2F1")[0] == 503
            assert replica.call("POST", "/recommend", asked)["recommendations"] == before
            assert replica.problems() == ["state_away", *OLD]
        shutil.rmtree(valkey.folder)  # It comes back empty, and the replicas fill it again.
        valkey.start()
        eventually(lambda: all(r.problems() == OLD for r in (one, other)))
        assert_replays_as_scored(day[half:], one, other)
        assert breaking(one) == breaking(other) == [STORY["news_id"]]


@pytest.mark.slow
def test_workers_share_state_and_metrics_and_follow_a_link(model, earlier_model, tmp_path):
    (link := tmp_path / "current").symlink_to(earlier_model)
    with Service(link, "--workers", 2) as service:
        service.ready().call("PUT", "/news", {"news": [STORY]})
        asked = {"history": [], "categories": ["breaking"], "time": "2019-11-15"}
        for _ in range(20):
            assert service.call("POST", "/recommend", asked)["recommendations"]
        assert metrics_of(service)["bigfair_recommend_requests_total", "cold"] == 20
        (tmp_path / "next").symlink_to(model)
        (tmp_path / "next").replace(link)
        eventually(lambda: service.model() == Recommender.load(model).record.identity)
        service.process.kill()

        def port_is_free():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", service.port)) != 0

        eventually(port_is_free)


def test_it_refuses_to_start_unsafely_or_over_another_file(model, tmp_path, monkeypatch):
    monkeypatch.delenv("BIGFAIR_TOKEN", raising=False)
    assert "Set BIGFAIR_TOKEN" in refused("serve", model, "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refused(
            "serve", model, "--port", taken.getsockname()[1]
        )
    (tmp_path / "notes.txt").write_text("My notes, which are long enough to fill a header. " * 9)
    sqlite3.connect(tmp_path / "theirs.db").execute("CREATE TABLE theirs (x)").connection.close()
    (tmp_path / "byte").write_text("\n")
    for file in (tmp_path / "notes.txt", tmp_path / "theirs.db", tmp_path / "byte"):
        before = file.read_bytes()
        assert "of a new file" in refused("serve", model, "--port", 0, "--state", file)
        assert file.read_bytes() == before
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        state = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        told = refused("serve", model, "--port", 0, "--state", state)
    assert "its server runs" in told and "hunter2" not in told


def test_only_a_model_that_answers_is_promoted_and_only_to_its_own_folder(model, tmp_path):
    production, damaged = tmp_path / "production", shutil.copytree(model, tmp_path / "damaged")
    (damaged / "news.parquet").write_bytes(b"")
    assert "damaged" in refused("promote", damaged, "--to", production)
    assert "holds other files" in refused("promote", model, "--to", damaged)
    for _ in range(2):
        bigfair("promote", model, "--to", production)
    assert "no earlier model" in refused("promote", "--back", "--to", production)
    assert Recommender.load(production).recommend() == Recommender.load(model).recommend()


@pytest.mark.parametrize("is_stamped", [True, False])
def test_another_exports_news_are_not_promoted(model, earlier_model, tmp_path, is_stamped):
    mixed, table = (
        shutil.copytree(model, tmp_path / "mixed"),
        pq.read_table(earlier_model / "news.parquet"),
    )
    if not is_stamped:
        others = table["vector"].take(np.roll(np.arange(len(table)), 1))
        table = table.set_column(3, "vector", others).replace_schema_metadata()
    pq.write_table(table, mixed / "news.parquet")
    assert "belongs to another export" in refused("promote", mixed, "--to", tmp_path / "production")


def test_times_are_read_as_the_etl_reads_them_and_a_wild_one_costs_only_its_event(guarded):
    noon = 1_573_819_200
    spellings = [noon, str(noon), noon + 0.5, 1_000 * noon, "2019-11-15 12:00:00 UTC"]
    wild = ["1601-01-01T00:00:00Z", "0001-01-01", 0, 3_600, -11_644_473_600, "9999-12-31T23:59:59Z"]
    events = [VIEW | {"time": each, "impression_id": "spelled"} for each in spellings + wild]
    reasons = guarded.call("POST", "/events", {"events": events})["reasons"]
    assert reasons == {"repeated": 4, "too_old": 5, "in_the_future": 1}


def test_a_late_event_shows_in_the_very_next_answer(model, news, tmp_path):
    asked, late = {"history": [], "candidates": news["news_id"][:1]}, time.time() - 1_800
    worker, scores = LocalService(model, tmp_path).worker, set()
    with TestClient(app_of(worker, {worker.keep_prepared: 0.02})) as client:
        for _ in range(5):
            scores.add(client.post("/recommend", json=asked).json()["recommendations"][0]["score"])
            click = {"news_id": news["news_id"][0], "time": late, "clicked": True}
            client.post("/events", json={"events": [click, click | {"clicked": False}] * 20})
    assert len(scores) == 5


def test_past_its_queue_it_refuses_and_says_when_to_try_again(guarded):
    body, callers = b'{"history": []}', 3 * guard.MOST_WAITING
    head = f"POST /recommend HTTP/1.1\r\nAuthorization: Bearer {guarded.token}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as opened:
        guarded.process.send_signal(signal.SIGSTOP)  # so that all of them wait at one moment
        try:
            address = ("127.0.0.1", guarded.port)
            lines = [
                opened.enter_context(socket.create_connection(address)) for _ in range(callers)
            ]
            for line in lines:
                line.sendall(head.encode("latin-1") + body)
        finally:
            guarded.process.send_signal(signal.SIGCONT)
        answers = [line.recv(4_096) for line in lines]
    busy = [each for each in answers if not each.startswith(b"HTTP/1.1 200")]
    assert 0 < len(busy) <= callers - guard.MOST_WAITING
    assert all(each.startswith(b"HTTP/1.1 503") and b"retry-after: 1" in each for each in busy)
    assert metrics_of(guarded)["bigfair_request_seconds_count", "/recommend", "503"] == len(busy)


def test_silent_connections_do_not_block_health(guarded):
    process = psutil.Process(guarded.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    with ExitStack() as opened:
        opened.callback(process.rlimit, resource.RLIMIT_NOFILE, limits)
        for number in range(500):
            opened.enter_context(socket.create_connection(("127.0.0.1", guarded.port)))
            if number % 100 == 99:
                assert guarded.problems() == OLD
        assert process.num_fds() < 400


@pytest.mark.slow
def test_a_silent_connection_is_closed(guarded):
    beginnings = [b"", b"GET /hea", b"POST /health HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"]
    with ExitStack() as opened:
        address, patience = ("127.0.0.1", guarded.port), 6 * guard.SECONDS_OF_SILENCE
        lines = [
            opened.enter_context(socket.create_connection(address, patience)) for _ in range(3)
        ]
        for line, beginning in zip(lines, beginnings, strict=True):
            line.sendall(beginning)
        while any(line.recv(4_096) for line in lines):
            pass
    assert guarded.problems() == OLD


@pytest.mark.slow
def test_a_bulk_put_holds_up_neither_events_nor_editors(tmp_path, news, model):
    (tmp_path / "slow.py").write_text(ENCODING_WAITS.format(folder=str(tmp_path)))
    stories = [{"news_id": f"bulk {n}", "title": "Pasta"} for n in range(1_000)]
    with Service(model, "--state", tmp_path, "--plugin", tmp_path / "slow.py") as service:
        put = ThreadPoolExecutor().submit(service.ready().call, "PUT", "/news", {"news": stories})
        eventually((tmp_path / "begun").exists)
        assert service.call("POST", "/events", {"events": [VIEW]})["taken"] == 1
        assert service.call("PATCH", f"/news/{news['news_id'][0]}", {"blocked": True})["blocked"]
        assert service.call("PUT", "/news", {"news": [STORY]}) and breaking(service)
        (tmp_path / "go on").touch()
        assert put.result() == {"added": 1_000}


@pytest.mark.slow
def test_a_workers_death_while_the_store_is_away_ends_nothing(model, valkey):
    with Service(model, "--state", valkey.url, "--workers", 2) as service:
        service.ready()
        valkey.kill()
        with socket.create_connection(("127.0.0.1", service.port)) as line:
            line.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert line.recv(4_096)
            own = line.getsockname()
            [idle] = (
                w for w in service.workers() if all(c.raddr != own for c in w.net_connections())
            )
        idle.kill()
        eventually(lambda: "keeps trying" in service.told)
        assert service.process.poll() is None and service.problems() == ["state_away", *OLD]
        assert service.call("POST", "/recommend", {"history": []})["recommendations"]
        valkey.start()
        eventually(lambda: service.problems() == OLD and len(service.workers()) == 2)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--valkey"]])
def test_one_round_of_seeded_faults_loses_nothing(flags, tmp_path):
    if flags and not Valkey.PROGRAM:
        pytest.skip("neither valkey-server nor redis-server is installed")
    script = [
        sys.executable,
        ROOT / "benchmarks/service_faults.py",
        tmp_path / "run",
        "--minutes",
        0.1,
    ]
    told = finish(start(*script, *flags)).out
    assert "Lost: 0. Health wrong: 0." in told and "Brought back: 0." in told
