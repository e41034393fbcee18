"""The metric kernel: AUC, MRR and nDCG inside each impression, for many impressions at once."""

import numpy as np

from bigfair.core.ragged import Array, Ragged

METRICS = ("auc", "mrr", "ndcg5", "ndcg10")

# Sums are kept in integers of this unit. They are then exact, so no result depends on how
# impressions were shared among tasks or ranks, and equal checkpoints really tie.
UNIT = 2**32


def impression_metrics(labels: Ragged, scores: Array) -> Array:
    """`METRICS` of each impression, as [impressions, 4]. `scores` lines up with `labels.values`.

    AUC gives a tie half credit. MRR is the mean of 1/rank over all clicks. nDCG@k discounts by
    log2(rank + 1). In the last two, tied candidates get the expectation over their orders.
    An impression with no click or no non-click gets NaN.
    """
    clicked = labels.values.astype(bool)
    owner = labels.rows[clicked]
    above, tied = _standing_of_clicks(labels, scores, clicked)
    clicks = np.bincount(owner, minlength=len(labels))
    non_clicks = labels.lengths - clicks
    ranks = np.arange(1, labels.lengths.max(initial=0) + 1)

    def summed(per_click: Array) -> Array:
        return np.bincount(owner, per_click, minlength=len(labels))

    def expected(gain_at_rank: Array) -> Array:
        up_to = np.append(0, np.cumsum(gain_at_rank))
        return summed((up_to[above + tied] - up_to[above]) / tied)

    def ndcg(k: int) -> Array:
        discount = (ranks <= k) / np.log2(ranks + 1)
        ratio: Array = expected(discount) / np.append(0, np.cumsum(discount))[clicks]
        return ratio

    # Mann-Whitney: what the clicks' ranks exceed the best possible ones by is the lost pairs.
    lost_pairs = summed(above + (tied + 1) / 2) - clicks * (clicks + 1) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        auc = 1 - lost_pairs / (clicks * non_clicks)
        metrics = np.column_stack([auc, expected(1 / ranks) / clicks, ndcg(5), ndcg(10)])
    metrics[(clicks == 0) | (non_clicks == 0)] = np.nan
    return metrics


def _standing_of_clicks(labels: Ragged, scores: Array, clicked: Array) -> tuple[Array, Array]:
    """For each click: the candidates scored higher, and those scored the same, itself included."""
    levels, level = np.unique(scores, return_inverse=True)
    keys = labels.rows * len(levels) + level
    ordered = np.sort(keys)
    first = np.searchsorted(ordered, keys[clicked], "left")
    last = np.searchsorted(ordered, keys[clicked], "right")
    ends = (labels.starts + labels.lengths)[labels.rows[clicked]]
    return ends - last, last - first


def metric_sums(metrics: Array, cell: Array, cells: int) -> Array:
    """Exact totals as [cells, 5]: the scored impressions of each cell, then `METRICS` in `UNIT`."""
    scored = ~np.isnan(metrics[:, 0])
    sums = np.zeros((cells, 1 + len(METRICS)), np.int64)
    units = np.rint(metrics[scored] * UNIT).astype(np.int64)
    np.add.at(sums, cell[scored], np.column_stack([np.ones(len(units), np.int64), units]))
    return sums


def mean_of(sums: Array, metric: str = "auc") -> float | None:
    """A metric's mean from one row of `metric_sums`, or None for an empty bucket."""
    return int(sums[1 + METRICS.index(metric)]) / (int(sums[0]) * UNIT) if sums[0] else None
