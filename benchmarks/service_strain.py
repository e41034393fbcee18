"""One worker on one core: beside others' work, past its capacity, and after a restart.

python benchmarks/service_strain.py MODEL FOLDER

The requests and events are those of service_load.py. It needs a second core.
"""

import asyncio
import itertools
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bigfair import Recommender
from bigfair.tests.tools.live_service import Service
from service_load import SECONDS, Client, Traffic

BATCHES_A_SECOND = 10
UNKNOWN_IDS, COUNTED_IDS, ADDED = 1_000_000, 50_000, 100_000
SHARE_OF_A_LONE_CALLERS_RATE = 0.3


def views_of(ids: list[str], minutes_ago: float) -> dict[str, Any]:
    when = time.time() - 60 * minutes_ago
    return {"events": [{"news_id": each, "time": when, "clicked": False} for each in ids]}


def junk(count: int) -> list[str]:
    return [uuid.uuid4().hex for _ in range(count)]


async def at_rate(
    port: int, traffic: Traffic, rate: float, titles: list[str] | None
) -> tuple[list[float], ...]:
    """With `titles` they are PUT over and over, and each batch has late and unknown events."""

    def events() -> dict[str, Any]:
        if not titles:
            return {"events": traffic.events()}
        odd = traffic.events(minutes_ago=30)[:10] + views_of(junk(20), 0)["events"]
        return {"events": traffic.events()[len(odd) :] + odd}

    def stories() -> dict[str, Any]:
        return {"news": [{"news_id": uuid.uuid4().hex, "title": each} for each in titles or ()]}

    client = await Client().connect(port)
    return await asyncio.gather(
        client.at_rate(rate, "/recommend", traffic.question),
        client.at_rate(BATCHES_A_SECOND, "/events", events),
        *([client.in_turn("/news", stories, "PUT")] if titles else []),
    )


async def rate_of(callers: int, port: int, traffic: Traffic) -> float:
    client = await Client().connect(port)
    turns = (client.in_turn("/recommend", traffic.question) for _ in range(callers))
    return sum(map(len, await asyncio.gather(*turns))) / SECONDS


async def overloaded(port: int, traffic: Traffic, rate: float) -> tuple[float, np.ndarray]:
    client = await Client(may_be_refused=True).connect(port, connections=1_000)
    began = time.perf_counter()
    times = np.array(await client.at_rate(rate, "/recommend", traffic.question))
    return (times > 0).sum() / (time.perf_counter() - began), times


def milliseconds(times: Any) -> str:
    return "median {:.1f} ms, 99th percentile {:.1f} ms".format(
        *1_000 * np.percentile(times, [50, 99])
    )


def strain(service: Service, recommender: Recommender) -> None:
    traffic, port, news = Traffic(recommender), service.port, recommender.list_news()
    for first in range(0, min(COUNTED_IDS, len(news)), 10_000):
        service.call("POST", "/events", views_of([e.news_id for e in news[first:][:10_000]], 60))
    rate = SHARE_OF_A_LONE_CALLERS_RATE * asyncio.run(rate_of(1, port, traffic))
    quiet, events = asyncio.run(at_rate(port, traffic, rate, None))
    print(f"Quiet, at {rate:.0f} a second: {milliseconds(quiet)}. Events: {milliseconds(events)}")
    memory = [psutil.Process(service.process.pid).memory_info().rss // 10**6]
    for _ in range(2):
        for _ in range(UNKNOWN_IDS // 20_000):
            service.call("POST", "/events", views_of(junk(10_000), 15))
        memory.append(psutil.Process(service.process.pid).memory_info().rss // 10**6)
    print(f"MB with none, half and all of {UNKNOWN_IDS:,} unknown ids: {memory}")
    titles = [each.title for each in news[:1_000]]
    strained, events, puts = asyncio.run(at_rate(port, traffic, rate, titles))
    ratio = np.percentile(strained, 99) / np.percentile(quiet, 99)
    print(f"Strained: {milliseconds(strained)}, {ratio:.2f} times the quiet one")
    print(f"  Events: {milliseconds(events)}. Each PUT took {np.mean(puts):.1f} s")
    best = asyncio.run(rate_of(64, port, traffic))
    answered, times = asyncio.run(overloaded(port, traffic, 2 * best))
    print(
        f"At twice its best rate, {best:.0f} a second, it answers {answered / best:.0%} of that rate"
    )
    print(
        f"  Answers: {milliseconds(times[times > 0])}. Refusals: {milliseconds(-times[times < 0])}"
    )


def seconds_to_restart(service: Service) -> float:
    service.kill()
    began = time.perf_counter()
    service.start().ready().call("POST", "/recommend", {"history": []})
    return time.perf_counter() - began


def restart(service: Service) -> None:
    bare, numbers = min(seconds_to_restart(service) for _ in range(2)), itertools.count()
    for _ in range(ADDED // 1_000):
        news = [
            {"news_id": f"A{n}", "title": f"{n % 999}"} for n in itertools.islice(numbers, 1_000)
        ]
        service.call("PUT", "/news", {"news": news})
    full = min(seconds_to_restart(service) for _ in range(2))
    print(f"A restart: {bare:.1f} s bare, {full:.1f} s with {ADDED:,} added: {full / bare:.2f}")


def main(model: str, folder: Path) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores[:1])
    with Service(model, "--state", folder / "strain.db") as service:
        os.sched_setaffinity(0, cores[1:])
        strain(service.ready(), Recommender.load(model))
    with Service(model, "--state", folder / "restart.db") as service:
        restart(service.ready())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
