"""`backward_share`: which titles of a step go back through the news encoder.

A title in a long history costs as much as a candidate, and gets a small part of the gradient. So
each goes back with a known chance, and its gradient is divided by that chance. The mean over all
draws is then the exact gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigfair.core.hashing import mix, uniform
from bigfair.core.ragged import Array
from bigfair.train.data.samples import Samples, distinct_news

LARGEST_WEIGHT = 16  # It costs fp16's loss scale at most four halvings.

# On average, at least this many titles of a history go back, or its gradient would be mostly noise.
_LOWEST_SCALE = 1.0
_BISECTION_STEPS = 24
_ORDER_DRAWS, _OFFSET_DRAW = 7, 8


@dataclass(frozen=True)
class BackwardDraw:
    share: float
    seed: int
    title_lengths: Array

    def weights(self, batches: Sequence[Samples], step: int) -> Array:
        """For each of `distinct_news`: 1 over its chance if it goes back, and otherwise 0."""
        news = distinct_news(batches)
        chances = self.chances(batches)
        # Systematic sampling in the order of length, so that the drawn tokens hardly vary in number.
        order = np.lexsort((mix(self.seed, step, _ORDER_DRAWS, news), self.title_lengths[news]))
        marks = uniform(self.seed, step, _OFFSET_DRAW) + np.cumsum(np.append(0, chances[order]))
        is_drawn = chances == 1
        is_drawn[order] |= np.diff(np.floor(marks)) > 0
        weights: Array = is_drawn / chances
        return weights

    def chances(self, batches: Sequence[Samples]) -> Array:
        """Proportional to each title's expected gradient, and scaled so that their mean is the share."""
        sizes = _gradient_sizes(batches)

        def scaled(scale: float) -> Array:
            chances: Array = np.clip(scale * sizes, 1 / LARGEST_WEIGHT, 1)
            return chances

        low, high = _LOWEST_SCALE, max(_LOWEST_SCALE, 1 / sizes.min())
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (middle, high) if scaled(middle).mean() < self.share else (low, middle)
        return scaled(high)


def _gradient_sizes(batches: Sequence[Samples]) -> Array:
    """Each title's expected gradient: 1/n in a history of n. Several uses add in quadrature.

    It is infinite for what always goes back: cold readers' histories, and all candidates. The
    gradients of a sample's candidates largely cancel, and drawing among them would undo that.
    """
    news = distinct_news(batches)
    squares = np.zeros(len(news))
    for samples in batches:
        clicks = samples.seen_by_teacher.sum(1)
        in_history = np.where(samples.cold, np.inf, 1 / clicks.clip(1))
        as_candidate = np.full(samples.candidates.shape, np.inf)
        uses = np.append(np.repeat(in_history, clicks), as_candidate)
        np.add.at(squares, np.searchsorted(news, samples.news()), uses**2)
    return np.sqrt(squares)
