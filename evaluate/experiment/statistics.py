"""Intervals and a test of the split that stay valid however often anyone looks.

The unit is the reader. An interval is a confidence sequence for the logarithm of a ratio of two
rates: all values that a mixture sequential probability ratio test has not rejected (Robbins, 1970).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln

from bigfair.core.ragged import Array

ERROR = 0.05  # the chance that an interval ever misses
SPLIT_ERROR = 0.01  # the chance that a sound split is ever called uneven
SMALLEST_GAIN = 0.02  # that is worth finding
LARGE_LOSS = 0.1  # that must be ruled out before an arm ships
FEWEST_READERS = 30  # in each arm, since the test rests on a normal approximation

# The sizes of effect, as log ratios, that the test looks for. With one alone, a doubling in a small
# test or 2% in a large one would need far more readers.
_SCALES = (0.03, 0.15, 0.75)
_MOST_GROWTH = 1e6
_PRIOR_READERS = 100  # How strongly the split's test expects a fault to be small.


class Sums(NamedTuple):
    """Over some readers. They are whole numbers, so that any order of adding gives the same."""

    users: int = 0
    impressions: int = 0
    clicks: int = 0
    impressions_squared: int = 0
    clicks_squared: int = 0
    products: int = 0  # of each reader's clicks and impressions

    @staticmethod
    def terms(impressions: Array, clicks: Array) -> Array:
        """What each reader adds, as [readers, fields]."""
        fields = (np.ones_like(clicks), impressions, clicks, impressions**2, clicks**2)
        return np.stack([*fields, impressions * clicks]).T

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*parts, strict=True)))

    def per_reader(self) -> "Sums":
        """As if each reader had one impression, which makes the rate clicks for each reader."""
        return self._replace(
            impressions=self.users, impressions_squared=self.users, products=self.clicks
        )

    @property
    def rate(self) -> float | None:
        return self.clicks / self.impressions if self.impressions else None

    @property
    def concentration(self) -> float:
        """No reader has a larger share of the impressions than this."""
        return math.sqrt(self.impressions_squared) / self.impressions

    def log_rate(self) -> tuple[float, float]:
        """The logarithm of the rate, and its variance by the delta method."""
        if not self.clicks:  # One click stands in, to bound the rate from above.
            return -math.log(self.impressions), 1.0
        c, m = self.clicks, self.impressions
        residuals = m * m * self.clicks_squared - 2 * c * m * self.products
        residuals += c * c * self.impressions_squared
        # A very active reader pulls the rate toward their own, which hides their residual. This
        # makes the variance at least the jackknife's, so that one robot cannot decide a test.
        variance = residuals / (c * m) ** 2 / (1 - self.concentration) ** 2
        return math.log(c / m), max(variance, self.users**-2)


class LogRatio(NamedTuple):
    """Of the logarithm of an arm's rate over the control's."""

    value: float
    arm_variance: float
    control_variance: float

    @classmethod
    def of(cls, arm: Sums, control: Sums) -> "LogRatio | None":
        if min(arm.users, control.users) < FEWEST_READERS or not control.clicks:
            return None
        (ours, our_variance), (theirs, their_variance) = arm.log_rate(), control.log_rate()
        return cls(ours - theirs, our_variance, their_variance)

    @property
    def variance(self) -> float:
        return self.arm_variance + self.control_variance

    def interval(self, error: float) -> tuple[float, float]:
        """With many clicks it reaches the `radius` to either side.

        With few, a rate's logarithm is skewed, and an arm that lost most of its clicks would be
        missed. So each rate is taken for a Poisson count of 1 / variance, and the interval ends
        where their likelihood ratio is that of a normal estimate at the radius.
        """
        ours, theirs = 1 / self.arm_variance, 1 / self.control_variance
        bound = radius(self.variance, error) ** 2 / self.variance / 2

        def distance(rising: float, other: float) -> float:
            """How far one count's rate may rise against the other's."""
            both = rising + other

            def excess(shift: float) -> float:
                return other * shift + both * math.log1p(other / both * math.expm1(-shift)) - bound

            # The logarithm's term never falls below this.
            farthest = (2 * bound - both * math.log(rising / both)) / other
            return float(brentq(excess, 0, farthest))

        return self.value - distance(theirs, ours), self.value + distance(ours, theirs)

    def growth_to_settle(self, error: float) -> float | None:
        """How many times today's data it takes until a loss is clear, or a large one is ruled out.

        None if there is no such doubt. A gain for all is found sooner than a harm to some, so
        shipping has to wait for this too.
        """
        looks_like_a_loss = self.value < -2 * math.sqrt(self.variance)
        large = math.log1p(-LARGE_LOSS)
        # Only the lower end can mislead here, and it has half of an interval's error.
        if not looks_like_a_loss and self.interval(2 * error)[0] >= large:
            return None
        ways = [growth_needed(self.variance, -self.value, error)] if self.value < 0 else []
        if self.value > large and not looks_like_a_loss:
            ways.append(growth_needed(self.variance, self.value - large, 2 * error))
        return min(ways)


def radius(variance: float, error: float) -> float:
    """Half the width of the confidence sequence, where an estimate has this variance."""
    # In squared standard errors, the widest scale alone has passed the bound by here.
    widest = _SCALES[-1] ** 2 / variance
    farthest = (math.log1p(widest) + 2 * math.log(2 * len(_SCALES) / error)) * (1 + 1 / widest)
    square = brentq(lambda square: _log_ratio(square, variance) + math.log(error), 0, farthest)
    return math.sqrt(square * variance)


def growth_needed(variance: float, effect: float, error: float) -> float:
    """How many times today's data it takes until the radius is down to this effect."""

    def excess(growth: float) -> float:
        return _log_ratio(effect**2 * growth / variance, variance / growth) + math.log(error)

    if excess(1) >= 0:
        return 1
    return _MOST_GROWTH if excess(_MOST_GROWTH) <= 0 else brentq(excess, 1, _MOST_GROWTH, rtol=1e-3)


def _log_ratio(square: float, variance: float) -> float:
    """The mixture's log likelihood ratio, for an estimate so many squared standard errors away."""
    logs = [(square / (1 + variance / s**2) - math.log1p(s**2 / variance)) / 2 for s in _SCALES]
    return (top := max(logs)) + math.log(sum(math.exp(each - top) for each in logs) / len(logs))


def is_uneven(readers: int, of_all: int, share: float, error: float) -> bool:
    """Whether an arm's readers are too many or too few for its share: a beta-binomial mixture test."""
    a, b, others = _PRIOR_READERS * share, _PRIOR_READERS * (1 - share), of_all - readers
    if_planned = readers * math.log(share) + others * math.log1p(-share)
    return bool(betaln(a + readers, b + others) - betaln(a, b) - if_planned > -math.log(error))
