"""The data that an evaluation is about, dataset or flat table, with its examples and caveats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from bigfair.core.metrics import is_cold
from bigfair.core.position import FEWEST_SHUFFLED_CLICKS
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.sources.shown import CountingPlan
from bigfair.inputs.roles import places_of

EXAMPLES_OF_EACH = 2
LATEST_CLICKS = 3
# A report must not say whose an example is, but `forget` must find it. So it names a group of many.
_READER_GROUPS = 4096


_ARM_COLUMNS = ("arm", "variant")


@dataclass(frozen=True)
class ExampleReader:
    history_length: int
    candidates: int
    latest_clicks: Sequence[str]  # titles, newest first
    group: int


def reader_groups(user_hashes: Array) -> Array:
    """The group of each reader, from `hash_text` of their id."""
    return user_hashes.view(np.uint64) % _READER_GROUPS


class ExampleChooser:
    """Draws a few impressions at random, before any score is seen."""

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


@dataclass(frozen=True)
class Scope:
    data: str
    split: str | None
    days: tuple[date, date] | None  # the first and the last
    caveats: Sequence[str]
    plan: CountingPlan
    has_logged_out: bool  # Then the plan's last segment tells them apart, asked for or not.
    news_ids: pa.Array | pa.ChunkedArray
    titles: pa.Array | pa.ChunkedArray  # the id, for an article that has none
    readers: Sequence[ExampleReader]  # of the examples
    metric: str = "auc"  # of the comparisons


def caveats_on(plan: CountingPlan, has_positions: bool) -> Iterator[str]:
    """How the page on which readers clicked biases any offline figure."""
    yield _on_position(plan, has_positions)
    for segment in plan.segments:
        if places_of(segment.name, _ARM_COLUMNS):
            yield (
                f"By {segment.name}, these figures tell how well the scores order what was shown, "
                "not which arm got more clicks. `bigfair experiment` tells that."
            )


def _on_position(plan: CountingPlan, has_positions: bool) -> str:
    if not (effect := plan.position_effect):
        remedy = (
            "give --position-effect, or " if has_positions else "log each view's position, and "
        )
        return (
            "Readers click more near the top of a list, so these figures favour the model that made "
            f"the page. To allow for that, {remedy}shuffle some lists until they have "
            f"{FEWEST_SHUFFLED_CLICKS} clicks."
        )
    source = "as given"
    if effect.source == "shuffled":
        source = f"as estimated from {effect.clicks:,} clicks in shuffled lists"
    second, fifth = effect.at(np.array([2, 5]))
    return (
        "These figures allow for position: a click counts for more where few readers look. Position "
        f"2 gets {second:.0%} of the first's looks and position 5 gets {fifth:.0%}, {source}."
    )
