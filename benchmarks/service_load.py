"""One worker on one core under load, beside the bare library call. It needs a second core.

python benchmarks/service_load.py MODEL FOLDER

Each request ranks 100 candidates for a known reader with a history of 50, while 2,000 events a
second come in, 100 at a time. At a fixed rate, a request's time runs from when it was due, so a
stall counts against all that it holds up.
"""

import asyncio
import json
import os
import random
import sys
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bigfair import Recommender
from bigfair.core.console import print_table
from bigfair.tests.tools.live_service import Service

SECONDS = 20
READERS = 2_000
CURRENT_ARTICLES = 3_000
EVENTS_A_SECOND = 2_000
EVENTS_AT_ONCE = 100
CONNECTIONS = 64


class Traffic:
    def __init__(self, recommender: Recommender) -> None:
        self._chance = random.Random(0)
        self._ids = [each.news_id for each in recommender.list_news()]
        self._current = self._ids[-CURRENT_ARTICLES:]

    def question(self) -> dict[str, Any]:
        return {
            "history": self._chance.sample(self._ids, 50),
            "candidates": self._chance.sample(self._current, 100),
            "user_id": f"U{self._chance.randrange(READERS)}",
        }

    def events(self, minutes_ago: float = 0) -> list[dict[str, Any]]:
        """Impressions of ten."""
        when, events = (datetime.now(UTC) - timedelta(minutes=minutes_ago)).isoformat(), []
        for _ in range(EVENTS_AT_ONCE // 10):
            shared = {"user_id": f"U{self._chance.randrange(READERS)}", "time": when}
            shared["impression_id"] = uuid.uuid4().hex
            shown = self._chance.sample(self._current, 10)
            events += [shared | {"news_id": each, "clicked": each == shown[0]} for each in shown]
        return events


class Client:
    """As plain as HTTP allows, so that its own core is never the limit."""

    def __init__(self, may_be_refused: bool = False) -> None:
        self._may_be_refused = may_be_refused
        self._idle: asyncio.Queue[Any] = asyncio.Queue()

    async def connect(self, port: int, connections: int = CONNECTIONS) -> "Client":
        for _ in range(connections):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            self._idle.put_nowait((reader, writer))
        # A connection that has never spoken would be closed.
        await asyncio.gather(*(self.send("/health", {}, 0, "GET") for _ in range(connections)))
        return self

    async def send(self, path: str, body: Any, due: float, method: str = "POST") -> float:
        """The seconds since it was due. They are negative if the service was too busy."""
        reader, writer = await self._idle.get()
        content = json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        answer = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
        is_refused = b" 503 " in answer[:16] and (self._may_be_refused or method == "GET")
        if b" 200 " not in answer[:16] and not is_refused:
            raise RuntimeError(answer)
        self._idle.put_nowait((reader, writer))
        return (time.perf_counter() - due) * (-1 if is_refused else 1)

    async def at_rate(self, rate: float, path: str, body: Callable[[], Any]) -> list[float]:
        began, calls = time.perf_counter(), []
        for number in range(int(rate * SECONDS)):
            await asyncio.sleep((due := began + number / rate) - time.perf_counter())
            calls.append(asyncio.create_task(self.send(path, body(), due)))
        return await asyncio.gather(*calls)

    async def in_turn(
        self, path: str, body: Callable[[], Any], method: str = "POST"
    ) -> list[float]:
        end, times = time.perf_counter() + SECONDS, []
        while time.perf_counter() < end:
            times.append(await self.send(path, body(), time.perf_counter(), method))
        return times


async def under_load(port: int, traffic: Traffic, rate: int | None) -> tuple[float, list[float]]:
    """With no rate, eight callers each ask again as soon as they are answered."""
    client, began = await Client().connect(port), time.perf_counter()
    batches = EVENTS_A_SECOND / EVENTS_AT_ONCE
    events = client.at_rate(batches, "/events", lambda: {"events": traffic.events()})
    if rate:
        callers = [client.at_rate(rate, "/recommend", traffic.question)]
    else:
        callers = [client.in_turn("/recommend", traffic.question) for _ in range(8)]
    _, *times = await asyncio.gather(events, *callers)
    return time.perf_counter() - began, [each for some in times for each in some]


def bare(recommender: Recommender, traffic: Traffic) -> tuple[float, list[float]]:
    times = []
    for question in [traffic.question() for _ in range(5_000)]:
        began = time.perf_counter()
        recommender.recommend(**question)
        times.append(time.perf_counter() - began)
    return sum(times), times


def main(model: str, folder: Path) -> None:
    serving_core, asking_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {serving_core})
    torch.set_num_threads(1)
    recommender = Recommender.load(model)
    traffic = Traffic(recommender)
    with Service(model, "--state", folder / "load.db") as service:
        service.ready()
        for minutes_ago in np.linspace(120, 0, 1_000):  # so that articles and readers have counts
            service.call("POST", "/events", {"events": (events := traffic.events(minutes_ago))})
            recommender.observe(events)
        results = {"The bare library call": bare(recommender, traffic)}
        os.sched_setaffinity(0, {asking_core})
        results["HTTP, as fast as it goes"] = asyncio.run(under_load(service.port, traffic, None))
        results["HTTP, 400 a second"] = asyncio.run(under_load(service.port, traffic, 400))
    rates = {name: len(times) / seconds for name, (seconds, times) in results.items()}
    rows = [
        [name, f"{rates[name]:,.0f}", f"{rates[name] / rates['The bare library call']:.2f}"]
        + [f"{1_000 * each:.1f}" for each in np.percentile(times, [50, 99])]
        for name, (_, times) in results.items()
    ]
    header = ["Way", "Requests a second", "Of the bare call", "Median, ms", "99th percentile"]
    print_table(f"{recommender.count_news():,} articles", header, rows)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
