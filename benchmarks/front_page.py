"""Replay a run's test split over HTTP, and set its front pages beside those that `score` stored.

python benchmarks/front_page.py RUN MODEL FOLDER

RUN must be scored with --front-page. MODEL is its export from before the test split, as
benchmarks/replay.py leaves it. Every impression is sent as events, and each stored click is asked for.
"""

import sys
from pathlib import Path

import numpy as np

from bigfair.core.console import print_table
from bigfair.store.run import Run, default_step
from bigfair.tests.tools.live_service import Service
from bigfair.tests.tools.replay import earlier_that_day, events_of, impressions_in

EVENTS_AT_ONCE = 5_000


def main(run: Run, model: str, folder: Path) -> None:
    dataset = run.dataset()
    ids = np.array(dataset.read_news(["news_id"])["news_id"].to_pylist())
    stored = run.front_pages(dataset.identity("test"), default_step(run)).read().to_pylist()
    wanted = {(row["impression_id"], row["time"]) for row in stored}
    impressions, served = impressions_in(dataset, "test"), {}
    unsent = earlier_that_day(dataset, impressions[0])
    with Service(model, "--state", folder / "front-page.db") as service:
        service.ready()
        for each in impressions:
            if (key := (each["impression_id"], each["time"])) in wanted:
                while unsent:
                    service.call("POST", "/events", {"events": unsent[:EVENTS_AT_ONCE]})
                    del unsent[:EVENTS_AT_ONCE]
                asked = {name: each[name] for name in ("history", "user_id", "page", "context")}
                answer = service.call(
                    "POST", "/recommend", asked | {"time": each["time"].isoformat()}
                )
                served[key] = [story["news_id"] for story in answer["recommendations"]]
            unsent += events_of(each)
    ways = {
        "Stored by `score`": [ids[row["listed"]] for row in stored],
        "Over HTTP": [served[row["impression_id"], row["time"]] for row in stored],
        "Most read": [ids[row["most_read"]] for row in stored],
    }
    is_cold = np.array([row["history_length"] <= dataset.manifest.cold_threshold for row in stored])
    rows = []
    for name, lists in ways.items():
        hits = np.array(
            [ids[row["clicked"]] in own for row, own in zip(stored, lists, strict=True)]
        )
        rows.append([name, f"{hits.mean():.2%}", f"{hits[is_cold].mean():.2%}"])
    print_table(f"Hit rate on {len(stored):,} clicks", ["Lists", "All", "Cold"], rows)


if __name__ == "__main__":
    main(Run.open(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
