"""Two workers under steady traffic and seeded faults. It exits with 1 if a promise was broken.

python benchmarks/service_faults.py FOLDER [--valkey] [--minutes 30] [--seed 0] [--fill]

It serves the toy models of tests/stored. `--fill` fills FOLDER's disk, so give it a small one.
At the end it restores an early backup of the state, which must undo no edit and no erasure.
"""

import argparse
import http.client
import io
import itertools
import json
import os
import random
import shutil
import sqlite3
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from bigfair import api
from bigfair.core.errors import BigfairError
from bigfair.events.articles import listed_articles
from bigfair.tests.tools.live_service import Service, Valkey, eventually

MODELS = [Path(__file__).parents[1] / f"tests/stored/{version}/model" for version in (2, 3)]
EDITED = [*(f"E{number}" for number in range(190)), *(f"N{n}" for n in (2, 3, 4, 140, 141, 142))]
SECONDS_OF_A_FAULT, SECONDS_TO_NOTICE, SECONDS_BETWEEN_FAULTS = 8, 3, 15
READERS_WAITING, WAYS = 200, ["DELETE", "DELETE", "forget", "forget --state"]
BUSY = ["rdb_bgsave_in_progress", "aof_rewrite_in_progress"]


class Traffic:
    """Readers, a tracker, an editor and a privacy desk. Each write is repeated until it is acknowledged."""

    def __init__(self, service: Service, folder: Path, state: str, seed: int) -> None:
        self.statuses: Counter[tuple[str, int | None]] = Counter()
        self.batches: list[dict[str, Any]] = []
        self.articles: dict[str, str | None] = {}
        self.blocked: dict[str, bool] = {}
        self.waiting: list[dict[str, Any]] = []  # a click of each reader who will be erased
        self.erased: list[tuple[dict[str, Any], str]] = []  # those clicks, and the way of erasing
        self.returned = 0  # histories that were seen after their erasure
        self.writing = threading.Lock()
        self._folder, self._state = folder, state
        self._service, self._seed, self._enough = service, seed, threading.Event()
        self.failures = 0  # of these threads

    @contextmanager
    def flowing(self) -> Iterator[None]:
        parts = {self._ask: 0.4, self._track: 0.5, self._edit: 1, self._erase: 4}
        threads = [threading.Thread(target=self._repeat, args=each) for each in parts.items()]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._enough.set()
            for thread in threads:
                thread.join()

    def _repeat(self, act: Callable[[random.Random], None], pause: float) -> None:
        chance = random.Random(f"{self._seed} {pause}")
        while not self._enough.wait(pause):
            try:
                act(chance)
            except Exception:
                self.failures += 1
                traceback.print_exc(file=sys.stdout)

    def _send(self, method: str, path: str, body: Any = None) -> int | None:
        status = None
        with suppress(OSError, http.client.HTTPException):  # Its worker was killed.
            status, _ = self._service.exchange(method, path, body)
        self.statuses[f"{method} /{path.split('/')[1]}", status] += 1
        return status

    def write(self, method: str, path: str, body: Any = None) -> None:
        def is_taken() -> bool:
            with self.writing:
                return self._send(method, path, body) == 200

        eventually(lambda: is_taken() or time.sleep(0.3))

    def _ask(self, chance: random.Random) -> None:
        self._send("POST", "/recommend", {"user_id": chance.randrange(500)})

    def _track(self, chance: random.Random) -> None:
        shared = {"user_id": chance.randrange(500), "impression_id": len(self.batches)}
        shared["time"] = time.time() - chance.choice([0, 0, 0, 1_800])
        ids = [*chance.sample(EDITED, 18), "N1", f"unknown {chance.random()}"]
        events = [shared | {"news_id": each, "clicked": chance.random() < 0.1} for each in ids]
        self.write("POST", "/events", batch := {"events": events})
        self.batches.append(batch)

    def _edit(self, chance: random.Random) -> None:
        news_id, title = chance.choice(EDITED), f"Story {chance.randrange(10**6)}"
        if not self.articles.get(news_id):
            self.write("PUT", "/news", {"news": [{"news_id": news_id, "title": title}]})
        elif chance.random() < 0.3:
            self.write("DELETE", f"/news/{news_id}")
            title = None
        else:
            self.blocked[news_id] = blocked = chance.random() < 0.3
            self.write("PATCH", f"/news/{news_id}", {"title": title, "blocked": blocked})
        self.articles[news_id] = title

    def add_reader(self) -> None:
        reader = f"gone-{len(self.waiting) + len(self.erased)}-x"
        click = {"user_id": reader, "news_id": "N1", "time": time.time(), "clicked": True}
        self.write("POST", "/events", {"events": [click]})
        self.waiting.append(click)

    def _erase(self, chance: random.Random) -> None:
        """Readers are erased a while after their click, so that backups have them. It then comes again."""
        self.add_reader()
        click, way = self.waiting.pop(chance.randrange(len(self.waiting))), chance.choice(WAYS)
        if way == "DELETE":
            self.write("DELETE", f"/users/{click['user_id']}")
        else:
            (table := self._folder.parent / f"{self._folder.name}.txt").write_text(click["user_id"])
            state = self._state if way == "forget --state" else None
            eventually(lambda: self._forgets(table, state) or time.sleep(1))
        if way == "forget":  # The service learns of it from the log.
            eventually(lambda: self._history(click) == [] or time.sleep(0.3))
        self.erased.append((click, way))
        for again in (click, chance.choice(self.erased)[0]):
            self.write("POST", "/events", {"events": [again]})
            self.returned += bool(self._history(again))

    def _forgets(self, table: Path, state: str | None) -> bool:
        with suppress(BigfairError), self.writing, redirect_stderr(io.StringIO()):
            return bool(api.forget(self._folder / "log", table, state=state))
        return False

    def _history(self, click: dict[str, Any]) -> list[str] | None:
        with suppress(OSError, http.client.HTTPException):
            return self._service.exchange("GET", f"/users/{click['user_id']}")[1].get("history")
        return None

    def brought_back(self) -> int:
        """Erased readers who have a history, also once their click has come again."""
        self._service.call("POST", "/events", {"events": [click for click, _ in self.erased]})
        return sum(self._history(click) != [] for click, _ in self.erased)

    def wrong_in_log(self) -> int:
        """Readers whom `forget` should have removed, and articles that a night would get wrong."""
        readers = Counter(logged_events(self._folder)["user_id"].to_pylist())
        wrong = sum(readers[click["user_id"]] > (way == "DELETE") for click, way in self.erased)
        news = {
            row["news_id"]: row["title"]
            for row in listed_articles(self._folder / "log/news").table.to_pylist()
        }
        listed = {each: None if self.blocked.get(each) else t for each, t in self.articles.items()}
        return wrong + sum(news.get(news_id) != title for news_id, title in listed.items())

    def lost(self) -> int:
        """Acknowledged events that are taken anew, and articles that are not as they were left."""
        events = [event for batch in self.batches for event in batch["events"]]
        pieces = (events[first : first + 5_000] for first in range(0, len(events), 5_000))
        lost = sum(self._service.call("POST", "/events", {"events": p})["taken"] for p in pieces)
        return lost + self.edits_undone()

    def edits_undone(self) -> int:
        lost = 0
        for news_id, title in self.articles.items():
            _, shown = self._service.exchange("GET", f"/news/{news_id}")
            blocked = title and self.blocked.get(news_id, False)
            lost += (shown.get("title"), shown.get("blocked")) != (title, blocked)
        return lost


def logged_events(folder: Path) -> pa.Table:
    return ds.dataset(list(map(str, folder.glob("log/events/*/*.parquet")))).to_table(["user_id"])


class Line:
    """One connection, and so one worker."""

    def __init__(self, service: Service) -> None:
        self._http = http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)
        self.is_degraded()
        own = self._http.sock.getsockname()
        [self.worker] = (
            worker
            for worker in service.workers()
            if any(each.raddr == own for each in worker.net_connections())
        )

    def send(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        self._http.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
        answer = self._http.getresponse()
        return answer.status, json.load(answer)

    def is_degraded(self) -> bool:
        return "state_away" in self.send("GET", "/health")[1]["problems"]

    def can_write(self) -> bool:
        return self.send("DELETE", "/news/nothing")[0] == 200


def lines_to(service: Service, workers: int = 2) -> list[Line]:
    lines: dict[int, Line] = {}

    def has_all() -> bool:
        line = Line(service)
        lines[line.worker.pid] = line
        return len(lines) >= workers

    eventually(lambda: has_all() or time.sleep(0.1))
    return list(lines.values())


def age_order(worker: Any) -> tuple[float, int]:
    """Two may start within one tick of the clock, and process ids wrap around."""
    return worker.create_time(), worker.pid


class Faults:
    """Each holds for the length of its `with`, and says whether writes must fail, if it can tell."""

    def __init__(self, service: Service, traffic: Traffic, folder: Path, servers: list[Valkey]):
        self._service, self._traffic, self._folder = service, traffic, folder
        self._servers, self._models = servers, itertools.cycle(MODELS[::-1])  # the primary first
        self.workers, self._backup = 2, folder / "backup"
        self._backup.mkdir()
        if servers:
            servers[0].command("CONFIG", "SET", "save", "")  # so that it is not saving just now
            eventually(lambda: not any(map(servers[0].command("INFO").get, BUSY)))
            servers[0].command("SAVE")
            servers[0].command("CONFIG", "SET", "save", "3600 1")
            shutil.copy(servers[0].folder / "dump.rdb", self._backup / "appendonly.aof")
        else:
            with (
                closing(sqlite3.connect(folder / "state.db")) as state,
                closing(sqlite3.connect(self._backup / "state.db")) as copy,
            ):
                state.backup(copy)

    def restore_backup(self) -> None:
        if self._servers:
            for server in self._servers:
                server.kill()
                shutil.rmtree(server.folder)
                shutil.copytree(self._backup, server.folder)
                server.start()
            self._servers[1].follow(self._servers[0])
        else:
            for file in self._folder.glob("state.db*"):
                file.unlink()
            shutil.copy(self._backup / "state.db", self._folder)

    def _kill_a_worker(self) -> None:
        """Never the oldest, whose memory is watched."""
        max(self._service.workers(), key=age_order).kill()
        self.workers = 1

    @contextmanager
    def killed_worker(self) -> Iterator[bool | None]:
        self._kill_a_worker()
        yield False

    @contextmanager
    def bulk_put(self) -> Iterator[bool | None]:
        news = [{"news_id": f"B{n}", "title": f"Bulk {n} {time.time()}"} for n in range(1_000)]
        self._traffic.write("PUT", "/news", {"news": news})
        yield False

    @contextmanager
    def other_model(self) -> Iterator[bool | None]:
        identity = api.promote(next(self._models), to=self._folder / "production").identity
        yield False
        for line in lines_to(self._service):
            eventually(lambda line=line: line.send("GET", "/health")[1]["model"] == identity)

    @contextmanager
    def deleted_file(self) -> Iterator[bool | None]:
        (self._folder / "state.db").unlink()
        yield False

    @contextmanager
    def full_disk(self) -> Iterator[bool | None]:
        with suppress(OSError), open(ballast := self._folder / "ballast", "wb", 0) as file:
            while True:
                file.write(bytes(2**20))
        news = [{"news_id": f"B{n}", "title": "Long", "abstract": 3_000 * "x"} for n in range(999)]
        for _ in range(9):  # SQLite first uses up the room within its files.
            self._service.exchange("PUT", "/news", {"news": news})
        yield None
        ballast.unlink()

    @contextmanager
    def full_server(self) -> Iterator[bool | None]:
        self._servers[0].command("CONFIG", "SET", "maxmemory", 1)
        yield True
        self._servers[0].command("CONFIG", "SET", "maxmemory", 0)

    @contextmanager
    def absent_server(self) -> Iterator[bool | None]:
        self._servers[0].kill()
        yield True
        self._servers[0].start()
        self._servers[1].follow(self._servers[0])

    @contextmanager
    def absent_server_and_killed_worker(self) -> Iterator[bool | None]:
        with self.absent_server():
            self._kill_a_worker()
            yield True

    @contextmanager
    def older_dump(self) -> Iterator[bool | None]:
        """Both workers have all writes by then. A server that loses its data may lose one that they lack."""
        with self._traffic.writing:
            time.sleep(3)
            self.restore_backup()
            time.sleep(2)
        yield False

    @contextmanager
    def failover(self) -> Iterator[bool | None]:
        self._servers[0].command("FAILOVER")
        eventually(lambda: self._servers[1].command("INFO")["role"] == "master")
        self._servers.reverse()
        yield False


def is_health_right(line: Line, must_fail: bool | None) -> bool:
    before, can_write, after = line.is_degraded(), line.can_write(), line.is_degraded()
    if must_fail is None:
        return not before if can_write else after
    return before == after == must_fail != can_write


def suffer(service: Service, faults: Faults, names: list[str], options: Any) -> int:
    """How often /health was wrong."""
    chance, began, wrong = random.Random(options.seed), time.monotonic(), 0
    oldest = min(service.workers(), key=age_order)
    while (minutes := (time.monotonic() - began) / 60) < options.minutes:
        for name in chance.sample(names, len(names)):
            with getattr(faults, name)() as must_fail:
                time.sleep(SECONDS_TO_NOTICE)
                lines = lines_to(service, faults.workers)
                is_right = all(is_health_right(line, must_fail) for line in lines)
                seen = [line.is_degraded() for line in lines]
                time.sleep(SECONDS_OF_A_FAULT - SECONDS_TO_NOTICE)
            time.sleep(SECONDS_TO_NOTICE)
            faults.workers = 2
            is_right &= all(is_health_right(line, False) for line in lines_to(service))
            wrong += not is_right
            megabytes, minutes = oldest.memory_info().rss // 10**6, (time.monotonic() - began) / 60
            verdict = f"health {'right' if is_right else 'WRONG'}, degraded {seen}"
            print(f"{minutes:4.1f} min: {name}; {verdict}; {megabytes} MB", flush=True)
            time.sleep(chance.uniform(0, 2 * SECONDS_BETWEEN_FAULTS))
    return wrong


def are_equal(service: Service) -> bool:
    """Both workers, and those that start anew from the store after a kill."""
    asked = {"history": EDITED[:5], "user_id": 1, "time": time.time() + 900, "top": 2_000}
    answers = [line.send("POST", "/recommend", asked)[1] for line in lines_to(service)]
    service.kill()
    answers.append(service.start().ready().call("POST", "/recommend", asked))
    first, *others = ({e["news_id"]: e["score"] for e in a["recommendations"]} for a in answers)
    return all(each == pytest.approx(first, abs=1e-4) for each in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--valkey", action="store_true")
    parser.add_argument("--fill", action="store_true")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder, names = options.folder, ["killed_worker", "bulk_put", "other_model"]
    os.environ["XDG_STATE_HOME"] = str(folder / "home")
    api.promote(MODELS[0], to=folder / "production")
    with ExitStack() as running:
        servers = [running.enter_context(Valkey(folder / n)) for n in "ab" if options.valkey]
        if servers:
            servers[1].follow(servers[0])
            names += ["full_server", "absent_server", "absent_server_and_killed_worker"]
            names += ["older_dump", "failover"]
        else:
            names += ["deleted_file", *(["full_disk"] if options.fill else [])]
        state = servers[0].url if servers else folder / "state.db"
        keeping = ["--remember", "--log", folder / "log"]
        service = Service(folder / "production", "--state", state, "--workers", 2, *keeping)
        lines_to(running.enter_context(service).ready())
        traffic = Traffic(service, folder, str(state), options.seed)
        for _ in range(READERS_WAITING):
            traffic.add_reader()
        faults = Faults(service, traffic, folder, servers)
        with traffic.flowing():
            wrong = suffer(service, faults, names, options)
        tracebacks, equal = service.told.count("Traceback") + traffic.failures, are_equal(service)
        lost, back = traffic.lost(), traffic.returned + traffic.brought_back()
        service.process.terminate()
        service.process.wait()
        back += traffic.wrong_in_log()
        logged = sum(
            not each.startswith("gone") for each in logged_events(folder)["user_id"].to_pylist()
        )
        faults.restore_backup()
        lines_to(service.start().ready())
        back += traffic.brought_back() + traffic.edits_undone()
    sent = sum(len(batch["events"]) for batch in traffic.batches)
    print(f"Erased by {dict(Counter(way for _, way in traffic.erased))}. Brought back: {back}.")
    print(f"The log has {logged:,} of {sent:,} events.")
    for (route, status), count in sorted(traffic.statuses.items(), key=str):
        print(f"{route}: {count:,} × {status or 'no answer'}")
    print(f"Lost: {lost}. Health wrong: {wrong}. Tracebacks: {tracebacks}. Equal: {equal}.")
    sys.exit(bool(logged != sent or lost or back or wrong or tracebacks or not equal))


if __name__ == "__main__":
    main()
