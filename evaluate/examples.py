"""A few impressions to look at. They are drawn by lot before any score is seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged
from bigfair.core.warmth import WARMTHS, is_cold
from bigfair.evaluate.results import Example, ExampleRanking, RankedNews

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


@dataclass(frozen=True)
class Placed:
    news: int
    rank: int
    clicked: bool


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


def example_of(
    reader: Reader,
    cold_threshold: int,
    placed_by_run: Mapping[str, Sequence[Placed]],
    titles: pa.Array | pa.ChunkedArray,
) -> Example:
    rankings = [
        ExampleRanking(
            run=run,
            news=[
                RankedNews(title=titles[each.news].as_py(), rank=each.rank, clicked=each.clicked)
                for each in placed
            ],
        )
        for run, placed in placed_by_run.items()
        if placed
    ]
    return Example(
        bucket=WARMTHS[int(is_cold(np.array(reader.history_length), cold_threshold))],
        history_length=reader.history_length,
        latest_clicks=list(reader.latest_clicks),
        candidates=reader.candidates,
        rankings=rankings,
        reader_group=reader.group,
    )
