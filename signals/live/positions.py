"""Views by position, kept unweighted so that each model can give them its own weights.

A view with a position is reported twice: as any other, and in a cell whose key has the position
in its lowest bits. The other bits are enough to find the first cell again.
"""

import numpy as np

from bigfair.core.position import LAST_POSITION, PositionEffect
from bigfair.signals.live.tallies import Tally, cell_of
from bigfair.signals.totals import KINDS, UNLABELLED_VIEW, VIEW

_PLACED = UNLABELLED_VIEW  # a kind that no observed event has
_POSITIONS = 1 << LAST_POSITION.bit_length()


def placed_cell(key: int, position: int) -> int:
    return cell_of(key - key % _POSITIONS + min(position, LAST_POSITION), _PLACED)


def weighted(observed: Tally, weights: PositionEffect | None) -> Tally:
    """As the ETL counts the same events with these weights of views."""
    keys, kinds = np.divmod(observed.cells, len(KINDS))
    is_placed = kinds == _PLACED
    counts = observed.counts
    if weights:
        articles, positions = np.divmod(keys[is_placed], _POSITIONS)
        views = np.flatnonzero(kinds == VIEW)
        own_views = views[(keys[views] // _POSITIONS).searchsorted(articles)]
        extra = counts[is_placed] * (weights.at(positions) - 1)
        counts = counts + np.bincount(own_views, extra, len(counts)).astype(float)
    return Tally(observed.cells[~is_placed], counts[~is_placed])
