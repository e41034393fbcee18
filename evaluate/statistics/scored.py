"""A recommender's sums at each checkpoint, the choice among those, and what it costs cold users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfair.evaluate.results import FrontPage
from bigfair.evaluate.statistics.counted import CountedScores
from bigfair.evaluate.statistics.totals import Cells, Estimate, MetricTotals
from bigfair.store.location import Location, Place


@dataclass(frozen=True)
class Scored:
    name: str
    totals: Mapping[int, MetricTotals]  # by step, on the evaluated split
    selected_step: int
    selected_because: str
    selected: CountedScores
    validation: Mapping[int, MetricTotals] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    files: Sequence[str] = ()  # if each step came as one
    what_if: Mapping[int, MetricTotals] = field(
        default_factory=dict
    )  # by the clicks that were left
    without: Mapping[str, MetricTotals] = field(
        default_factory=dict
    )  # by the group that a ranker lacked
    what_if_step: int = 0  # which both of those are of
    front_page: FrontPage | None = None

    @classmethod
    def of_files(cls, names: Sequence[str], counted: Sequence[CountedScores]) -> "Scored":
        """Successive checkpoints, with no validation to select by. It takes the selected one's name."""
        totals = {step: each.totals() for step, each in enumerate(counted, 1)}
        step = best_step(auc_by_step(totals, slice(None))) or 1
        because = "the only one"
        if len(names) > 1:
            because = f"the best of {len(names)} files for all readers, on this very data"
        return cls(names[step - 1], totals, step, because, counted[step - 1], files=names)


def auc_by_step(totals: Mapping[int, MetricTotals], cells: Cells) -> dict[int, Estimate]:
    return {step: auc for step, each in totals.items() if (auc := each.estimate(cells))}


def short_names(places: Sequence[Place]) -> list[str]:
    """Their last parts, or whole paths where those would be ambiguous."""
    locations = [Location.of(place) for place in places]
    names = [location.name for location in locations]
    if len(set(names)) < len(names):
        names = [str(location) for location in locations]
    return [name + " (again)" * names[:place].count(name) for place, name in enumerate(names)]


def best_step(auc_by_step: Mapping[int, Estimate]) -> int | None:
    """The earlier step wins a tie. None if the bucket is empty."""
    return max(sorted(auc_by_step), key=lambda step: auc_by_step[step].value, default=None)


def unfairness(overall: Mapping[int, Estimate], cold: Mapping[int, Estimate]) -> Estimate | None:
    """Cold AUC at the checkpoint best for cold users, less that at the one best overall.

    None with fewer than two checkpoints, since then nothing was chosen.
    """
    for_all, for_cold = best_step(overall), best_step(cold)
    if for_all is None or for_cold is None or len(cold) < 2:
        return None
    # Choosing is part of the measure, so each resample chooses again.
    overall_draws, cold_draws = (
        np.stack([auc[step].draws for step in sorted(auc)]) for auc in (overall, cold)
    )
    chosen = np.take_along_axis(cold_draws, overall_draws.argmax(0)[None], axis=0)[0]
    return Estimate(cold[for_cold].value - cold[for_all].value, cold_draws.max(0) - chosen)
