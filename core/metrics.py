"""The metric kernel: AUC, MRR and nDCG inside each impression, and who is cold or heavy."""

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.keywords import plain_name
from bigfair.core.position import chance_of_both
from bigfair.core.ragged import Array, Ragged, ranges

METRIC_NAMES = {"auc": "AUC", "mrr": "MRR", "ndcg5": "nDCG@5", "ndcg10": "nDCG@10"}
METRICS = tuple(METRIC_NAMES)

# Sums are kept in integers of this unit. They are then exact, so no result depends on how
# impressions were shared among tasks or ranks, and equal checkpoints really tie.
UNIT = 2**32

COLD_THRESHOLD = 5
HEAVY_AND_COLD = ("heavy", "cold")  # in the order of `is_cold`'s false and true


def is_cold(history_lengths: Array, threshold: int) -> Array:
    """The lengths are those before a history is cut to what a model is fed."""
    return history_lengths <= threshold


def metric_named(name: str) -> str:
    if (metric := plain_name(str(name))) not in METRICS:
        raise InputError(f"--metric is {name!r}. Give one of {', '.join(METRICS)}.")
    return metric


def impression_metrics(labels: Ragged, scores: Array) -> Array:
    """`METRICS` of each impression, as [impressions, 4]. `scores` lines up with `labels.values`.

    AUC gives a tie half credit. MRR is the mean of 1/rank over all clicks. nDCG@k discounts by
    log2(rank + 1). In the last two, tied candidates get the expectation over their orders.
    An impression with no click or no non-click gets NaN.
    """
    clicked = labels.values.astype(bool)
    owner = labels.rows[clicked]
    above, tied = _above_and_tied(labels, scores, clicked)
    clicks = np.bincount(owner, minlength=len(labels))
    non_clicks = labels.lengths - clicks
    ranks = np.arange(1, labels.lengths.max(initial=0) + 1)

    def summed(per_click: Array) -> Array:
        return np.bincount(owner, per_click, minlength=len(labels))

    def expected(gain_at_rank: Array) -> Array:
        return summed(_expected_gain(gain_at_rank, above, tied))

    def ndcg(k: int) -> Array:
        discount = _discount(ranks, k)
        ratio: Array = expected(discount) / np.append(0, np.cumsum(discount))[clicks]
        return ratio

    # Mann-Whitney: what the clicks' ranks exceed the best possible ones by is the lost pairs.
    lost_pairs = summed(above + (tied + 1) / 2) - clicks * (clicks + 1) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        auc = 1 - lost_pairs / (clicks * non_clicks)
        metrics = np.column_stack([auc, expected(1 / ranks) / clicks, ndcg(5), ndcg(10)])
    metrics[(clicks == 0) | (non_clicks == 0)] = np.nan
    return metrics


def weighted_metrics(
    labels: Ragged, scores: Array, looks: Array, scrolling: float = 1.0
) -> tuple[Array, Array]:
    """Each impression's `METRICS` times its weight, and that weight, allowing for position.

    A figure is the sum of the first over the sum of the second. `looks` has each candidate's chance
    of being looked at, and a click ÷ that chance estimates interest without bias. AUC sets each
    click, so weighed, against all other candidates, and then takes away the pairs in which both
    were wanted. Without that, every AUC would shrink toward 0.5. MRR and nDCG score each click as if
    it were the only one, with the weight of its pairs. One impression's weight can be negative.

    `scrolling` is as in `chance_of_both`. It scales every model's distance from 0.5 alike, and the
    default never overstates that.
    """
    clicked = labels.values.astype(bool)
    owner, looks = labels.rows[clicked], looks[clicked]
    above, tied = _above_and_tied(labels, scores, clicked)
    others = labels.lengths[owner] - 1

    clicks = labels.where(clicked)
    click = np.repeat(np.arange(len(owner)), clicks.lengths[owner])
    partner = ranges(clicks.starts[owner], clicks.lengths[owner])
    pairs = (click != partner) / chance_of_both(looks[click], looks[partner], scrolling)
    with_wanted = np.bincount(click, pairs, len(owner))
    with_unwanted = others / looks - with_wanted

    ranks = np.arange(1, labels.lengths.max(initial=0) + 1)
    gains = (1 / ranks, _discount(ranks, 5), _discount(ranks, 10))
    per_click = [
        (others - above - (tied - 1) / 2) / looks - with_wanted / 2,
        *(with_unwanted * _expected_gain(gain, above, tied) for gain in gains),
        with_unwanted,
    ]
    *metrics, weights = (
        np.bincount(owner, each / others.clip(1), len(labels)) for each in per_click
    )
    return np.column_stack(metrics), weights


def _discount(ranks: Array, k: int) -> Array:
    discount: Array = (ranks <= k) / np.log2(ranks + 1)
    return discount


def _expected_gain(gain_at_rank: Array, above: Array, tied: Array) -> Array:
    """For each click, over all orders of the candidates that it ties with."""
    up_to = np.append(0, np.cumsum(gain_at_rank))
    gains: Array = (up_to[above + tied] - up_to[above]) / tied
    return gains


def _above_and_tied(labels: Ragged, scores: Array, clicked: Array) -> tuple[Array, Array]:
    """For each click: the candidates scored higher, and those scored the same, itself included."""
    levels, level = np.unique(scores, return_inverse=True)
    keys = labels.rows * len(levels) + level
    ordered = np.sort(keys)
    first = np.searchsorted(ordered, keys[clicked], "left")
    last = np.searchsorted(ordered, keys[clicked], "right")
    ends = (labels.starts + labels.lengths)[labels.rows[clicked]]
    return ends - last, last - first
