"""The metric kernel: AUC, MRR and nDCG inside each impression, and the effect of position on them.

The model of position is that a click takes a look, whose chance depends on the position alone, and
an interest, whose chance does not. So a view counts for its chance of a look, and a click for the
inverse.
"""

import re
from typing import Literal

import numpy as np
from pydantic import BaseModel

from bigfair.core.errors import InputError
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array, Ragged, ranges

METRIC_NAMES = {"auc": "AUC", "mrr": "MRR", "ndcg5": "nDCG@5", "ndcg10": "nDCG@10"}
METRICS = tuple(METRIC_NAMES)

# Sums are kept in integers of this unit. They are then exact, so no result depends on how
# impressions were shared among tasks or ranks, and equal checkpoints really tie.
UNIT = 2**32

COLD_THRESHOLD = 5
HEAVY_AND_COLD = ("heavy", "cold")  # in the order of `is_cold`'s false and true

LAST_POSITION = 100  # Later ones count as this one.
UNKNOWN_POSITION = 0
FEWEST_SHUFFLED_CLICKS = 200

_RAREST_LOOK = 0.02  # No single click may count for more than fifty.
_POWER_LAW = re.compile(r"1/position(?:(?:\^|\*\*)(\d+(?:\.\d*)?|\.\d+))?")
_EXPONENTS = np.linspace(0, 3, 301)
_CLICKS_TO_LEAVE_THE_CURVE = 200
_FEWEST_PAIRS = 100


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


class PositionEffect(BaseModel, frozen=True):
    looks: tuple[float, ...]  # from position 1, relative to the best; the last holds from there on
    source: Literal["given", "shuffled"]
    clicks: int = 0  # in the shuffled lists

    def at(self, positions: Array) -> Array:
        """Each position's chance of a look. It is 1 where the position is unknown."""
        looks: Array = np.array([1, *self.looks])[np.minimum(positions, len(self.looks))]
        return looks

    @classmethod
    def parse(cls, text: str) -> "PositionEffect":
        """As in `1/position`, `1/position^0.7`, or a click rate for each position: `8,5,3.5,3`."""
        if law := _POWER_LAW.fullmatch("".join(text.lower().split())):
            rates = _power_law(float(law[1] or 1), LAST_POSITION)
        else:
            words = text.replace(",", " ").replace(";", " ").replace("%", " ").split()
            numbers = [word for word in words if re.fullmatch(r"\d+\.?\d*|\.\d+", word)]
            rates = np.array(numbers, float)
            if not (2 <= len(numbers) == len(words) <= LAST_POSITION and rates.min() > 0):
                raise InputError(
                    f"--position-effect is {text[:80]!r}. Give 1/position, a power of it such as "
                    f"1/position^0.7, or the click rates of 2 to {LAST_POSITION} positions, each "
                    "above 0, such as 1,0.6,0.45."
                )
        return cls(looks=_relative(rates), source="given")

    @classmethod
    def estimate(cls, counts: Array) -> "PositionEffect | None":
        """From the summed `position_counts` of shuffled lists, or None if they have too few clicks.

        A power law is fitted, and a position leaves it as far as its own clicks justify. Only lists
        of one length are compared, since shorter ones hold better articles.
        """
        comparable = np.count_nonzero(counts[0], axis=1) > 1
        views, clicks = counts[:, comparable].astype(float)
        if clicks.sum() < FEWEST_SHUFFLED_CLICKS:
            return None
        seen = np.flatnonzero(views.any(0))[-1] + 1
        views, clicks = views[:, :seen], clicks[:, :seen]

        def expected_clicks(looks: Array) -> Array:
            shares = views * looks / (views * looks).sum(1, keepdims=True)
            expected: Array = clicks.sum(1, keepdims=True) * shares
            return expected

        def likelihood(looks: Array) -> float:
            return float(clicks[clicks > 0] @ np.log(expected_clicks(looks)[clicks > 0]))

        curve = max(
            (_power_law(power, LAST_POSITION) for power in _EXPONENTS),
            key=lambda looks: likelihood(looks[:seen]),
        )
        prior = _CLICKS_TO_LEAVE_THE_CURVE
        curve[:seen] *= (clicks.sum(0) + prior) / (expected_clicks(curve[:seen]).sum(0) + prior)
        return cls(looks=_relative(curve), source="shuffled", clicks=int(clicks.sum()))


def position_counts(positions: Array, clicked: Array, list_lengths: Array) -> Array:
    """Views and clicks, as [2, list length, position]. Each argument has a value for each view."""
    known = positions != UNKNOWN_POSITION
    length, position = (
        np.minimum(each[known], LAST_POSITION).astype(int) - 1 for each in (list_lengths, positions)
    )
    cells = length * LAST_POSITION + position
    counts = [np.bincount(cells, each, LAST_POSITION**2) for each in (None, clicked[known])]
    return np.array(counts, np.int64).reshape(2, LAST_POSITION, LAST_POSITION)


def first_position(at_0: int, at_1: int) -> int:
    """What a log counts from, by its views. A rare 0 stands for a position that is not known."""
    return 0 if 2 * at_0 > at_1 else 1


def chance_of_both(first: Array, second: Array, scrolling: float) -> Array:
    """That two positions of one list are looked at, from the chance of each.

    `scrolling` is 0 where each look is a chance of its own, and 1 where readers look at everything
    down to some depth.
    """
    chances: Array = (1 - scrolling) * first * second + scrolling * np.minimum(first, second)
    return chances


def pair_counts(positions: Ragged, clicked: Array) -> Array:
    """`position_counts`, and as a third plane the pairs of clicks, by their upper position."""
    places, lengths = positions.values, positions.lengths[positions.rows]
    clicks = positions.where(clicked & (places != UNKNOWN_POSITION))
    uppers = clicks.values[np.lexsort((clicks.values, clicks.rows))]
    below = clicks.lengths[clicks.rows] - 1 - clicks.places
    pairs = position_counts(uppers, below, positions.lengths[clicks.rows])[1:]
    return np.concatenate([position_counts(places, clicked, lengths), pairs])


def estimate_scrolling(counts: Array, effect: PositionEffect) -> float:
    """From summed `pair_counts`. With too few pairs it is 1, which overstates no figure.

    Two clicks far down a list come together more often than their rates say if readers scroll, since
    one shows that the reader got there. Pairs with the first position tell how much is only interest.
    """
    views, clicks, pairs = counts.astype(float)
    rates = clicks / views.clip(1)
    if_independent = (clicks * (rates[:, ::-1].cumsum(1)[:, ::-1] - rates)).sum(0)
    possible = if_independent > 0
    seen, looks = pairs.sum(0)[possible], effect.at(np.flatnonzero(possible) + 1)
    if seen.sum() < _FEWEST_PAIRS:
        return 1.0

    def likelihood(scrolling: float) -> float:
        expected = if_independent[possible] * (1 - scrolling + scrolling / looks)
        return float(seen @ np.log(expected / expected.sum()))

    return max((step / 100 for step in range(100, -1, -1)), key=likelihood)


def _power_law(power: float, positions: int) -> Array:
    return np.arange(1.0, positions + 1) ** -power


def _relative(rates: Array) -> tuple[float, ...]:
    return tuple(np.round(rates / rates.max(), 4).clip(_RAREST_LOOK).tolist())
