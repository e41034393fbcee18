"""Cold and heavy: who is which, and the AUC of each."""

import numpy as np
import pyarrow as pa

from bigfair.core.metrics import METRICS, impression_metrics, metric_sums
from bigfair.core.ragged import Array, Ragged

COLD_THRESHOLD = 5
HEAVY_AND_COLD = ("heavy", "cold")  # in the order of `is_cold`'s false and true


def is_cold(history_lengths: Array, threshold: int) -> Array:
    """The lengths are those before a history is cut to what a model is fed."""
    return history_lengths <= threshold


def sums_by_bucket(scored: pa.Table, threshold: int) -> Array:
    """`metric_sums` for each of `HEAVY_AND_COLD`, from history_length, labels and scores."""
    if scored["labels"].null_count:
        return np.zeros((len(HEAVY_AND_COLD), 1 + len(METRICS)), np.int64)
    labels, scores = (Ragged.from_arrow(scored[name]) for name in ("labels", "scores"))
    cold = is_cold(scored["history_length"].to_numpy(), threshold)
    return metric_sums(
        impression_metrics(labels, scores.values), cold.astype(int), len(HEAVY_AND_COLD)
    )
