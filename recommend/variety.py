"""Departing from the order of the scores, for variety."""

import numpy as np

from bigfair.core.ragged import Array

VARIED_POOL = 100


def varied_order(
    scores: Array, vectors: Array, views: Array, weight: float, top: int | None
) -> Array:
    """Maximal marginal relevance (Carbonell and Goldstein, 1998), which also counts exposure.

    Each place goes to the article with the highest

        (1 - weight) × score - weight × (likeness + exposure) / 2.

    Score and exposure, log(1 + views), are scaled to run from 0 to 1. Likeness is the largest
    cosine with an article that has a place already, or 0.
    """
    if not len(scores):
        return np.zeros(0, np.int64)
    # News vectors share a large common part, which would make all of them look alike.
    centred = vectors - vectors.mean(0)
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
    merit = (1 - weight) * _scaled(scores) - weight * _scaled(np.log1p(views)) / 2
    likeness, order = np.zeros(len(scores)), []
    for _ in range(min(top or len(scores), len(scores))):
        order.append(chosen := np.argmax(merit - weight * likeness / 2))
        merit[chosen] = -np.inf
        likeness = np.maximum(likeness, directions @ directions[chosen])
    return np.array(order)


def _scaled(values: Array) -> Array:
    scaled: Array = (values - values.min()) / (np.ptp(values) or 1)
    return scaled
