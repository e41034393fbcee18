"""How long exported models take to answer, on one core, with 160,000 articles.

python benchmarks/serving.py MODEL...

A model's own articles are repeated under new ids until there are that many. Then 3,000 of them get
two hours of events. Half have the tag `free`, and each has one of 20 regions and one of 3,000
subjects. The models take turns, so compare them within one run.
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

ARTICLES, BEING_READ, READERS, REQUESTS = 160_000, 3_000, 200, 200
NOW = datetime.now(UTC)
CONTEXT = {"device_type": 1, "is_subscriber": False}
OPTIONS = {
    "no option": {},
    "exclude_tags, half": {"exclude_tags": ["paid"]},
    "tags, 1 in 20": {"tags": ["region 1"]},
    "tags, 1 in 3,000": {"tags": ["subject 1"]},
    "both": {"tags": ["region 1", "region 2"], "exclude_tags": ["paid"]},
    "an interest": {"interests": ["cycling"]},
}


def enlarged(place: str, impression_id: str | None) -> Recommender:
    recommender, rng = Recommender.load(place), np.random.default_rng(0)
    own, ids = recommender.catalogue.columns, [f"A{row}" for row in range(ARTICLES)]
    rows = np.resize(np.flatnonzero(recommender.catalogue.has_article), ARTICLES)
    repeated = type(own)(*(column[rows] for column in own))
    drawn = rng.integers([2, 20, 3_000], size=(ARTICLES, 3)).tolist()
    tags = ([("free", "paid")[a], f"region {b}", f"subject {c}"] for a, b, c in drawn)
    own_columns = {
        "ids": np.array(ids, object),
        "keys": keys_of(ids),
        "tags": np.fromiter(tags, object),
    }
    recommender.catalogue = Catalogue(repeated._replace(**own_columns))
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


def milliseconds(recommenders: list[Recommender], candidates: int, ways=({},)) -> list[list[str]]:
    """For each way of asking, and each model."""
    rng, times = np.random.default_rng(0), np.zeros((len(ways), len(recommenders), REQUESTS))
    for turn in range(REQUESTS):
        history = [f"A{row}" for row in rng.integers(ARTICLES, size=50)]
        shown = [f"A{row}" for row in rng.choice(BEING_READ, candidates, replace=False)]
        asked = {"user_id": f"U{rng.integers(READERS)}", "time": NOW, "context": CONTEXT}
        for way, model in rng.permutation(list(np.ndindex(times.shape[:2]))):
            started = time.thread_time()
            recommenders[model].recommend(history, shown or None, **asked, **ways[way])
            times[way, model, turn] = 1_000 * (time.thread_time() - started)
    return [["{:.2f} ({:.1f})".format(*np.percentile(t, [50, 99])) for t in own] for own in times]


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    ready = [enlarged(place, "an editor's") for place in sys.argv[1:]]
    on_its_own = [enlarged(place, None) for place in sys.argv[1:]]
    rows = [["The best 10 of 100 candidates", *milliseconds(ready, 100)[0]]]
    for lists, models in {"others' lists": ready, "its own": on_its_own}.items():
        by_way = zip(OPTIONS, milliseconds(models, 0, list(OPTIONS.values())), strict=True)
        rows += [[f"A front page, after {lists}: {name}", *times] for name, times in by_way]
    title = "Milliseconds for a history of 50: the median, and the 99th percentile"
    print_table(title, ["Ranking", *sys.argv[1:]], rows)
