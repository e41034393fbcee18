"""Ways to depart from the order of the scores: a chance for new stories, and variety."""

import random
from collections.abc import Callable

import numpy as np

from bigfair.core.ragged import Array

NEW_STORY_HOURS = 6
NEW_STORY_VIEWS = 100  # By then its own record outweighs the prior four times.
EXPLORING_PLACE = 3
UNSEEN = 1e-3  # views, which fade
ONE_FRONT_PAGE_IN = 10
VARIED_POOL = 100


def with_chance_for(new_stories: Callable[[], Array], best: Array, chance: float) -> Array:
    """With this chance, one of the new stories that rank lower moves up to the third place."""
    # Python's generator, unlike numpy's, starts afresh in each forked worker.
    if not chance or random.random() >= chance:
        return best
    place = min(EXPLORING_PLACE, len(best)) - 1
    waiting = np.setdiff1d(new_stories(), best[: place + 1])
    if not len(waiting):
        return best
    lucky = waiting[random.randrange(len(waiting))]
    return np.insert(best[best != lucky], place, lucky)[: len(best)]


def with_turn_for(unseen_stories: Callable[[], Array], best: Array, draw: int) -> Array:
    """On one front page in ten, a new story that nobody has seen takes the last place.

    Trees favour what is being read, so without this such a story might never be. `draw` is a hash
    of the reader and the minute, so that every replica gives the same answer.
    """
    which, turn = divmod(draw, ONE_FRONT_PAGE_IN)
    if turn or len(best) < EXPLORING_PLACE:
        return best
    waiting = np.setdiff1d(unseen_stories(), best)
    return np.append(best[:-1], waiting[which % len(waiting)]) if len(waiting) else best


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
