"""Counts the busiest of 8 ranks' tokens: our split by title against ordinary data parallelism.

python benchmarks/balance.py DATASET
"""

import sys

import numpy as np

from bigfair.core.console import print_table
from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.train.data.batches import Batcher, Shapes, fit_shapes
from bigfair.train.data.samples import Samples
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings

RANKS = 8
MOST_STEPS = 200
MICRO_BATCH_TOKENS = 16_384


def by_title(samples: Samples, titles: Titles, shapes: Shapes) -> list[int]:
    """With the padding to a fixed shape, which every rank computes alike."""
    batch = Batcher(titles, shapes, has_student=True).batch(samples)
    return [sum(piece.titles.token_ids.numel() for piece in batch.micro_batches)] * RANKS


def by_sample(samples: Samples, titles: Titles) -> list[int]:
    """At its best: each rank encodes its own samples' distinct titles, with no padding."""
    shares = (samples[rank::RANKS] for rank in range(RANKS))
    return [int(titles.tokens.lengths[np.unique(share.news())].sum()) for share in shares]


def main(place: str) -> None:
    dataset = Dataset.open(place)
    titles = Titles.of(dataset.tokens(dataset.manifest.token_tables[0]))
    rows = []
    for size in (32, 128):
        stream = SampleStream(dataset, titles.has_article, TrainSettings(batch_size=size))
        batches = list(stream.batches(0, min(MOST_STEPS, stream.samples // size)))
        shapes = fit_shapes(stream.survey(), titles.tokens.lengths, RANKS, MICRO_BATCH_TOKENS)
        ours = np.array([by_title(samples, titles, shapes) for samples in batches])
        theirs = np.array([by_sample(samples, titles) for samples in batches])
        distinct = np.mean([titles.tokens.lengths[b.distinct_news()].sum() for b in batches])
        busiest = (f"{tokens.max(1).mean():,.0f}" for tokens in (ours, theirs))
        rows.append([str(size), f"{distinct / RANKS:,.0f}", *busiest])
    header = ["Batch", "An even share", "By title (ours)", "By sample"]
    print_table(f"Tokens a step on the busiest of {RANKS} ranks", header, rows)


if __name__ == "__main__":
    main(sys.argv[1])
