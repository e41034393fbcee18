"""The stream alone, on one core: samples a second and peak memory over one epoch of each dataset.

python benchmarks/stream.py DATASET...
"""

import multiprocessing
import os
import resource
import sys
import time

from bigfair.core.console import print_table
from bigfair.store import Dataset
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings


def one_epoch(place: str) -> list[str]:
    dataset = Dataset.open(place)
    has_article = dataset.tokens(dataset.manifest.token_tables[0])["has_article"].to_numpy()
    stream = SampleStream(dataset, has_article, TrainSettings(batch_size=32))
    started = time.perf_counter()
    samples = sum(len(batch) for batch in stream.batches(0, stream.steps_per_epoch))
    rate = samples / (time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [place, f"{samples:,}", f"{rate:,.0f}", f"{peak:,.0f}"]


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        rows = fresh_processes.map(one_epoch, sys.argv[1:], chunksize=1)
    print_table("One epoch in batches of 32", ["Dataset", "Samples", "Samples/s", "Peak MB"], rows)
