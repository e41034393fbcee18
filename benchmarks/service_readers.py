"""What two million remembered readers cost a worker, in memory and for each request.

python benchmarks/service_readers.py MODEL FOLDER [redis://HOST:PORT]

Each reader has 50 clicks. Requests rank 100 candidates, and alternate between the two ways.
"""

import asyncio
import random
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from bigfair import Recommender
from bigfair.serve.state.histories import History, HistoryStore
from bigfair.serve.state.state_copy import open_log
from bigfair.tests.tools.live_service import Service
from service_load import Client, Traffic

READERS, REQUESTS, DISTINCT_HISTORIES = 2_000_000, 2_000, 1_000


async def medians(port: int, traffic: Traffic, histories: list[list[str]]) -> np.ndarray:
    """In milliseconds: of requests that bring their history, and of those that do not."""
    client, chance, times = await Client().connect(port, 1), random.Random(0), []
    for _ in range(REQUESTS):
        for is_brought in (True, False):
            reader = chance.randrange(READERS)
            history = histories[reader % DISTINCT_HISTORIES] if is_brought else None
            asked = traffic.question() | {"user_id": f"U{reader}", "history": history}
            times.append(await client.send("/recommend", asked, time.perf_counter()))
    return 1_000 * np.median(np.reshape(times, (-1, 2)), axis=0)


def main(model: str, folder: str, state: str = "") -> None:
    state, traffic = state or str(Path(folder, "readers.db")), Traffic(Recommender.load(model))
    histories = [traffic.question()["history"] for _ in range(DISTINCT_HISTORIES)]

    def measured() -> tuple[np.ndarray, float]:
        with Service(model, "--state", state, "--remember") as service:
            times = asyncio.run(medians(service.ready().port, traffic, histories))
            return times, psutil.Process(service.process.pid).memory_info().rss / 10**6

    _, empty = measured()
    kept, given = (
        HistoryStore(open_log(state)),
        [History.imported(each, 50, 1) for each in histories],
    )
    for first in range(0, READERS, 20 * DISTINCT_HISTORIES):
        readers = range(first, first + 20 * DISTINCT_HISTORIES)
        kept.load({f"U{reader}": given[reader % DISTINCT_HISTORIES] for reader in readers})
    (brought, remembered), full = measured()
    print(f"Memory: {empty:,.0f} MB with no readers, {full:,.0f} MB with {READERS:,}")
    print(f"A request: {brought:.2f} ms with its history, and {remembered:.2f} ms without")


if __name__ == "__main__":
    main(*sys.argv[1:])
