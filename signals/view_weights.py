"""What a view counts for, where the effect of position is known: its chance of a look.

Clicks count as they are, so a click rate becomes clicks for each look. The weights are scaled so
that the average view counts for 1. A view at an unknown position can then count for 1 too, and an
unseen article's prior record keeps its meaning.
"""

import numpy as np

from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array

CHANGE_THAT_MATTERS = 0.05  # in the average view's weight

_STEPS = 1_024  # Multiples of its inverse add up exactly, in whatever order events come.


def view_weights(
    effect: PositionEffect | None, views: Array, so_far: PositionEffect | None
) -> PositionEffect | None:
    """`views` has those of each position from 1.

    An estimate moves a little every night, and new weights mean counting all days again. So those
    of `so_far` stay for as long as they are close.
    """
    if not effect or not views.any():
        return None
    positions = np.arange(1, len(views) + 1)
    weights = effect.at(positions) / np.average(effect.at(positions), weights=views)
    if so_far:
        change = np.average(np.abs(so_far.at(positions) - weights), weights=views)
        if change < CHANGE_THAT_MATTERS:
            return so_far
    rounded = np.round(weights[: len(effect.looks)] * _STEPS) / _STEPS
    return effect.model_copy(update={"looks": tuple(rounded.tolist())})
