"""Counts the busiest of 8 ranks' tokens: our split by title against ordinary data parallelism.

python benchmarks/balance.py DATASET
"""

import sys

import numpy as np

from bigfair.core.console import print_table
from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.train.data.batches import Window
from bigfair.train.data.samples import HistoryDropout, Samples
from bigfair.train.data.stream import SampleStream

RANKS, MOST_STEPS = 8, 200


def by_title(samples: Samples, titles: Titles) -> list[int]:
    window = Window.of([samples], titles, True, RANKS)
    return [int((window.share(rank, RANKS).slots >= 0).sum()) for rank in range(RANKS)]


def by_sample(samples: Samples, titles: Titles) -> list[int]:
    """At its best: each rank encodes its own samples' distinct titles, with no padding."""
    shares = (samples[rank::RANKS] for rank in range(RANKS))
    return [int(titles.tokens.lengths[np.unique(share.news())].sum()) for share in shares]


def main(place: str) -> None:
    dataset = Dataset.open(place)
    titles = Titles.of(dataset.tokens(dataset.manifest.token_tables[0]))
    rows = []
    for size in (32, 128):
        stream = SampleStream(dataset, titles.has_article, size, HistoryDropout(0.5), 0)
        batches = list(stream.batches(0, min(MOST_STEPS, stream.samples // size)))
        for name, split in (("by title (ours)", by_title), ("by sample", by_sample)):
            tokens = np.array([split(samples, titles) for samples in batches])
            excess = tokens.max(1) / tokens.mean(1) - 1
            figures = [f"{tokens.mean():,.0f}", f"{tokens.max(1).mean():,.0f}"]
            rows.append([name, str(size), *figures, f"{excess.mean():.1%}", f"{excess.max():.1%}"])
    header = ["Split", "Batch", "Mean rank", "Busiest rank", "Above the mean", "At worst"]
    print_table(f"Tokens a step on {RANKS} ranks", header, rows)


if __name__ == "__main__":
    main(sys.argv[1])
