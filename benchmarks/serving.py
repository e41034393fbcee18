"""How long an exported model takes to answer, on one core, with 160,000 articles.

python benchmarks/serving.py MODEL

The model's own articles are repeated under new ids until there are that many.
"""

import os
import sys
import time

import numpy as np
import torch

from bigfair import Recommender
from bigfair.core.console import print_table
from bigfair.serve.ranking.catalogue import Catalogue, Columns
from bigfair.store.model import ModelFolder

ARTICLES, REQUESTS = 160_000, 200


def enlarged(folder: ModelFolder) -> Recommender:
    recommender = Recommender(folder)
    own, encoders = recommender._catalogue.columns, recommender._encoders
    ids, unknown = [f"A{row}" for row in range(ARTICLES)], [None] * ARTICLES
    vectors = own.vectors[np.arange(ARTICLES) % len(own.ids)]
    recommender._catalogue = Catalogue(Columns.of(ids, ids, unknown, unknown, vectors, encoders))
    if folder.record.popularity_day:
        recommender.set_popularity({each: (n % 7, n % 300, 5) for n, each in enumerate(ids)})
    print(f"{folder.record.settings['model']}, vectors of {vectors.shape[1]}")
    return recommender


def milliseconds(recommender: Recommender, candidates: int | None) -> list[str]:
    rng, times = np.random.default_rng(0), []
    for _ in range(REQUESTS):
        ids = [f"A{row}" for row in rng.integers(ARTICLES, size=50 + (candidates or 0))]
        started = time.perf_counter()
        recommender.recommend(ids[:50], ids[50:] or None, top=candidates or 10)
        times.append(1_000 * (time.perf_counter() - started))
    return [f"{each:.2f}" for each in np.percentile(times, [50, 99])]


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    ready = enlarged(ModelFolder.open(sys.argv[1]))
    rows = [
        ["All of 300 candidates", *milliseconds(ready, 300)],
        [f"The best 10 of {ARTICLES:,}", *milliseconds(ready, None)],
    ]
    print_table("Milliseconds, for a history of 50", ["Ranking", "Median", "99th percentile"], rows)
