"""How much less a place in a list is looked at than the first.

The model is that a click takes a look, whose chance depends on the position alone, and an interest,
whose chance does not. So a view counts for its chance of a look, and a click for the inverse.
"""

import re
from typing import Literal

import numpy as np
from pydantic import BaseModel

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged

LAST_POSITION = 100  # Later ones count as this one.
UNKNOWN_POSITION = 0
FEWEST_SHUFFLED_CLICKS = 200

_RAREST_LOOK = 0.02  # No single click may count for more than fifty.
_POWER_LAW = re.compile(r"1/position(?:(?:\^|\*\*)(\d+(?:\.\d*)?|\.\d+))?")
_EXPONENTS = np.linspace(0, 3, 301)
_CLICKS_TO_LEAVE_THE_CURVE = 200
_FEWEST_PAIRS = 100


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
