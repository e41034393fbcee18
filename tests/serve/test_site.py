"""`examples/site` and the editors' page in a real browser, and a proxy that adds no header."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from urllib.error import HTTPError

import pytest
import uvicorn
from playwright.sync_api import expect

from bigfair import api
from bigfair.serve.app import app_of
from bigfair.serve.guard import Connection
from grids import slow
from live_service import eventually
from local_service import LocalService
from support import ROOT

TOKEN = "the-secret-token"
HOSTILE = "pasta <img src=x onerror=document.title=1> <script> pasta"
SUBJECTS = ["pasta", "senator", "quarterback", "surgeon"]
WORDS = "explains defends questions reveals praises doubts week time new best morning after".split()  # noqa: SIM905
FORWARDING = """
import socket, sys
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    with server.accept()[0] as caller, socket.create_connection(("127.0.0.1", sys.argv[1])) as line:
        line.sendall(caller.recv(9_999))
        while piece := line.recv(9_999):
            caller.sendall(piece)
"""


@contextmanager
def listening(worker):
    app = app_of(worker, {worker.keep_prepared: 0.02})
    server = uvicorn.Server(
        uvicorn.Config(app, http=Connection, loop="asyncio", ws="none", log_level="error")
    )
    with socket.create_server(("127.0.0.1", 0)) as bound:
        (thread := threading.Thread(target=server.run, args=[[bound]])).start()
        try:
            yield f"http://127.0.0.1:{bound.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def first_line_of(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def service(tmp_path, backbone):
    titles = [f"{subject} {word} {subject}" for word in WORDS for subject in SUBJECTS] + [HOSTILE]
    rows = [{"news_id": f"S/{n}", "title": title} for n, title in enumerate(titles)]
    (file := tmp_path / "news.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = api.export(news=file, backbone=backbone, out=tmp_path / "model")
    service = LocalService(model.folder, tmp_path, remember=True)
    hostile = {"pin": 2, "data": {"link": "javascript:document.title=1"}}
    service.call("PATCH", f"/news/S/{len(titles) - 1}", hostile)
    service.ids = {row["title"]: row["news_id"] for row in rows}
    return service


@pytest.fixture
def addresses(service, monkeypatch):
    """The site's, and that of the service, which needs the token there."""
    monkeypatch.setenv("BIGFAIR_TOKEN", TOKEN)
    backend = [sys.executable, ROOT / "examples/site/backend.py", "--port", "0", "--service"]
    with listening(service.worker) as address, first_line_of(*backend, address) as told:
        yield told.split()[-1], address


def titles_on(page):
    return page.locator("#list li").all_inner_texts()


def on_screen(page):
    return page.locator("#list li").evaluate_all(
        """items => items.filter(item => {
            const { top, bottom } = item.getBoundingClientRect();
            return 0 <= (top + bottom) / 2 && (top + bottom) / 2 <= innerHeight;
        }).map(item => item.innerText)"""
    )


def submit(page, form, text):
    """Returns the answer that the page's new list came from."""
    page.fill(f"#{form} input", text)
    with page.expect_response("**/api/recommend") as answer:
        page.press(f"#{form} input", "Enter")
    listed = answer.value.json()
    expect(page.locator("#list li")).to_have_text([e["title"] for e in listed["recommendations"]])
    return listed


def is_too_wide(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize(("width", "height"), [slow(1280, 500), (390, 560)])
def test_a_visitor_names_an_interest_clicks_and_logs_in(browser, service, addresses, width, height):
    size = {"width": width, "height": height}
    page, heard = browser.new_context(viewport=size).new_page(), []
    page.on("requestfinished", lambda request: heard.append(request.response()))
    page.clock.install()  # A story needs a second on screen, so the test says when one has passed.
    page.clock.pause_at(time.time() + 60)
    page.goto(addresses[0])
    expect(page.locator("#list li")).to_have_count(10)
    request_id = submit(page, "interests", "pasta")["request_id"]
    listed = titles_on(page)
    assert sum("pasta" in title for title in listed) >= 7 and not is_too_wide(page)
    assert listed[1] == HOSTILE and page.locator("#list img").count() == 0
    assert page.locator("#list a").nth(1).get_attribute("href").startswith("/?story=")

    def logged(clicked):
        rows = [row for row in service.logged() if row["impression_id"] == request_id]
        return {(row["news_id"], row["position"]) for row in rows if row["clicked"] == clicked}

    seen = set()
    for scroll in ("0", "document.body.scrollHeight"):
        page.evaluate(f"scrollTo(0, {scroll})")
        seen |= {(service.ids[title], listed.index(title) + 1) for title in on_screen(page)}
        eventually(lambda seen=seen: page.clock.run_for(1_000) or logged(False) >= seen, 60)
    assert logged(False) == seen and len(seen) < len(listed)
    assert len(heard) > 3
    assert all(TOKEN not in each.text() + str(each.all_headers()) for each in heard[:])

    page.locator("#list a").last.click()
    expect(page.locator("#story")).to_have_text(listed[-1])
    expect(page.locator("#heading")).to_have_text("Read next")
    assert eventually(lambda: logged(True), 60) == {(service.ids[listed[-1]], 10)}
    visitor = service.logged()[-1]["user_id"]
    eventually(lambda: service.call("GET", f"/users/{visitor}")["history"])

    page.goto(addresses[0])
    expect(page.locator("#list li")).to_have_count(10)
    before = titles_on(page)
    assert listed[-1] not in before and before != listed
    assert submit(page, "login", "Ann B")["is_logged_in"] and titles_on(page) == before
    assert service.worker.histories.of("Ann B").before(None)[0] == [service.ids[listed[-1]]]
    assert page.evaluate("document.cookie") == "" and page.title() == "The Example Times"
    assert TOKEN not in str(page.context.cookies())
    page.close()

    password = {"username": "editor", "password": TOKEN}
    editors = browser.new_context(viewport=size, http_credentials=password).new_page()
    editors.goto(addresses[1])
    expect(editors.locator("#hours tbody tr").first).to_contain_text(f"1 of {len(seen)}")
    expect(editors.locator("#stories li").nth(1)).to_contain_text(HOSTILE)
    assert editors.title() == "bigfair" and not is_too_wide(editors)
    assert TOKEN not in editors.content()
    editors.close()


def exchange(address, body=None, **headers):
    request = urllib.request.Request(address, body and json.dumps(body).encode(), headers)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except HTTPError as error:
        return error


def test_the_backend_alone_says_who_the_reader_is(service, addresses):
    sent = {"events": [{"news_id": "S/0", "clicked": True, "impression_id": "I", "user_id": "ann"}]}
    cookie = exchange(addresses[0]).headers["Set-Cookie"].partition(";")[0]
    for each, status in (("", 400), ("reader=ann.0", 400), (cookie, 200)):
        assert exchange(f"{addresses[0]}/api/events", sent, Cookie=each).status == status
    [row] = service.logged()
    assert cookie.startswith(f"reader={row['user_id']}.") and row["user_id"].startswith("visitor-")
    for login in ({"nom": "ann"}, {"name": "visitor-0"}):
        assert exchange(f"{addresses[0]}/api/login", login, Cookie=cookie).status == 400


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whose a connection is")
@pytest.mark.parametrize(("program", "status"), [("nginx", 403), ("mine", 200)])
def test_with_no_token_a_proxy_is_known_by_its_program(tmp_path, program, status):
    (python := tmp_path / program).symlink_to(sys.executable)
    service = LocalService(ROOT / "tests/stored/1/model", tmp_path)
    with (
        listening(service.worker) as address,
        first_line_of(python, "-c", FORWARDING, address.rpartition(":")[2]) as port,
    ):
        assert exchange(f"{address}/metrics").status == 200
        host = address.removeprefix("http://")
        assert exchange(f"http://127.0.0.1:{port}/metrics", Host=host).status == status
