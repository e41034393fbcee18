"""Scores 2.4M simulated impressions from ready news vectors: read, score, measure and write.

python tests/tools/measure.py python benchmarks/scoring.py FOLDER [IMPRESSIONS]
"""

import sys
import time

import numpy as np
import torch

from bigfair.core.ragged import Ragged
from bigfair.model.encoders import PoolingUserEncoder
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Network, NewsEncoder
from bigfair.model.titles import Titles
from bigfair.store.location import Location
from bigfair.train.distributed.devices import choose_device
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.scoring.split_scorer import SplitScorer
from bigfair.train.scoring.vector_scorer import VectorScorer
from evaluation import ARTICLES, IMPRESSIONS, stand_in_dataset, stand_in_run

SIZE = 768


def main(folder: Location, impressions: int) -> None:
    # Its articles are drawn evenly, the worst case for the processor's cache.
    dataset, device = stand_in_dataset(folder / "dataset", impressions), choose_device(0)
    titles = Titles(Ragged(np.zeros(ARTICLES), np.ones(ARTICLES, int)), np.ones(ARTICLES, bool))
    network = Network(NewsEncoder(SIZE), PoolingUserEncoder(SIZE)).to(device)
    use_kernels_for(device, network)
    network.eval().requires_grad_(False)
    vectors = torch.randn(ARTICLES, SIZE, device=device)

    started = time.perf_counter()
    run, ranks = stand_in_run(folder / "run", dataset), Ranks(0, 1, device)
    scorer = SplitScorer(run, dataset, "test", titles, ranks)
    used = scorer.in_use
    scorer.score(1, VectorScorer(network, vectors[: used.sum()], used, titles.has_article, None))
    seconds = time.perf_counter() - started
    print(f"{scorer.impressions:,} impressions in {seconds:.0f} s")
    print(f"{scorer.impressions / seconds:,.0f} a second, on {device.type}")


if __name__ == "__main__":
    main(Location.of(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else IMPRESSIONS)
