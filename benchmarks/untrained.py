"""The baseline with no training: cosine between a candidate and the mean of the history.

python benchmarks/untrained.py DATASET BACKBONE
"""

import sys

import numpy as np
import torch
from torch.nn import functional as F

from bigfair.core.console import points
from bigfair.core.metrics import impression_metrics
from bigfair.core.ragged import Ragged
from bigfair.core.tokenizer import fingerprint, load_tokenizer
from bigfair.model.backbones.loading import load_backbone
from bigfair.model.titles import Titles, blocks_of
from bigfair.store import Dataset


@torch.no_grad()
def main(place: str, name: str) -> None:
    dataset, backbone = Dataset.open(place), load_backbone(name)
    titles = Titles.of(dataset.tokens(dataset.token_table(fingerprint(load_tokenizer(name)), name)))
    test, encoder = dataset.impressions("test").to_table(), backbone.whole()
    history, shown, labels = (
        Ragged.from_arrow(test[n]) for n in ("history", "candidates", "labels")
    )
    history = history.where(titles.has_article[history.values])

    vectors = torch.zeros(len(titles), backbone.shape.size)
    for block in blocks_of(np.union1d(history.values, shown.values)):
        packed, places = titles.pack(block)
        vectors[block] = F.normalize(
            (packed.slot_mask.float() @ encoder(packed)).flatten(0, 1)[places]
        )
    users = F.embedding_bag(
        torch.tensor(history.values).long(), vectors, torch.tensor(history.starts)
    )
    scores = (users[shown.rows] * vectors[torch.tensor(shown.values)]).sum(1).numpy()
    auc, cold = impression_metrics(labels, scores)[:, 0], test["cold"].to_numpy()
    for bucket, rows in (("overall", auc), ("heavy", auc[~cold]), ("cold", auc[cold])):
        print(
            f"{bucket}: AUC {points(np.nanmean(rows) if len(rows) else None)} on {len(rows):,} impressions"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
