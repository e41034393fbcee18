"""How long exported models take to answer, on one core, with 160,000 articles.

python benchmarks/serving.py MODEL...

A model's own articles are repeated under new ids until there are that many. Then 3,000 of them get
two hours of events. The models take turns, so compare them within one run.
"""

import os
import sys
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import torch

from bigfair import Recommender
from bigfair.core.console import print_table
from bigfair.core.hashing import keys_of
from bigfair.recommend.catalogue import Catalogue

ARTICLES, BEING_READ, READERS, REQUESTS = 160_000, 3_000, 200, 500
NOW = datetime.now(UTC)
CONTEXT = {"device_type": 1, "is_subscriber": False}


def enlarged(place: str, impression_id: str | None) -> Recommender:
    recommender, rng = Recommender.load(place), np.random.default_rng(0)
    own, ids = recommender.catalogue.columns, [f"A{row}" for row in range(ARTICLES)]
    rows = np.resize(np.flatnonzero(recommender.catalogue.has_article), ARTICLES)
    repeated = type(own)(*(column[rows] for column in own))
    recommender.catalogue = Catalogue(
        repeated._replace(ids=np.array(ids, object), keys=keys_of(ids))
    )
    recommender.observe(
        {
            "news_id": f"A{int(BEING_READ * rng.random() ** 3)}",
            "time": NOW - timedelta(hours=2 * rng.random()),
            "clicked": rng.random() < 0.1,
            "user_id": f"U{rng.integers(READERS)}",
            "context": CONTEXT,
            "impression_id": impression_id and f"{impression_id} {number}",
        }
        for number in range(20_000)
    )
    return recommender


def milliseconds(recommenders: list[Recommender], candidates: int) -> list[str]:
    rng, times = np.random.default_rng(0), np.zeros((len(recommenders), REQUESTS))
    for turn in range(REQUESTS):
        history = [f"A{row}" for row in rng.integers(ARTICLES, size=50)]
        shown = [f"A{row}" for row in rng.choice(BEING_READ, candidates, replace=False)]
        asked = {"user_id": f"U{rng.integers(READERS)}", "time": NOW, "context": CONTEXT}
        for own, recommender in zip(times, recommenders, strict=True):
            started = time.thread_time()
            recommender.recommend(history, shown or None, **asked)
            own[turn] = 1_000 * (time.thread_time() - started)
    return [f"{median:.2f} ({worst:.1f})" for median, worst in np.percentile(times, [50, 99], 1).T]


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    ready = [enlarged(place, "an editor's") for place in sys.argv[1:]]
    on_its_own = [enlarged(place, None) for place in sys.argv[1:]]
    rows = [
        ["The best 10 of 100 candidates", *milliseconds(ready, 100)],
        ["A front page, after others' lists", *milliseconds(ready, 0)],
        ["A front page, after its own", *milliseconds(on_its_own, 0)],
    ]
    title = "Milliseconds for a history of 50: the median, and the 99th percentile"
    print_table(title, ["Ranking", *sys.argv[1:]], rows)
