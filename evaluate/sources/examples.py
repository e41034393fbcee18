"""A few impressions to look at. They are drawn by lot before any score is seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigfair.core.buckets import is_cold
from bigfair.core.ragged import Array, Ragged

EXAMPLES_OF_EACH = 2
LATEST_CLICKS = 3
# A report must not say whose an example is, but `forget` must find it. So it names a group of many.
_READER_GROUPS = 4096


@dataclass(frozen=True)
class Reader:
    history_length: int
    candidates: int
    latest_clicks: Sequence[str]  # titles, newest first
    group: int


def reader_groups(user_hashes: Array) -> Array:
    """From `hash_text` of their ids."""
    return user_hashes.view(np.uint64) % _READER_GROUPS


class ExampleChooser:
    def __init__(self, cold_threshold: int) -> None:
        self._cold_threshold = cold_threshold
        self._wanted = {True: EXAMPLES_OF_EACH, False: EXAMPLES_OF_EACH}  # by being cold

    @property
    def has_enough(self) -> bool:
        return not any(self._wanted.values())

    def choose(self, lots: Array, logged_out: Array, lengths: Array, labels: Ragged) -> list[int]:
        """Of these impressions, those that are still needed. Each has a click and a non-click."""
        clicks = labels.where(labels.values > 0).lengths
        usable = ~logged_out & (clicks > 0) & (clicks < labels.lengths)
        chosen = []
        for cold, wanted in self._wanted.items():
            rows = np.flatnonzero(usable & (is_cold(lengths, self._cold_threshold) == cold))
            drawn = rows[np.argsort(lots[rows], kind="stable")[:wanted]].tolist()
            self._wanted[cold] -= len(drawn)
            chosen += drawn
        return chosen
