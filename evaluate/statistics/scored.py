"""A recommender's sums at each of its checkpoints, and which of those is judged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bigfair.evaluate.results import FrontPage
from bigfair.evaluate.statistics.counted import Counted
from bigfair.evaluate.statistics.totals import Cells, Estimate, Totals
from bigfair.evaluate.statistics.unfairness import best_step
from bigfair.store.location import Location, Place


@dataclass(frozen=True)
class Scored:
    name: str
    totals: Mapping[int, Totals]  # by step, on the evaluated split
    selected_step: int
    selected_because: str
    selected: Counted
    validation: Mapping[int, Totals] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    files: Sequence[str] = ()  # if each step came as one
    what_if: Mapping[int, Totals] = field(default_factory=dict)  # by the clicks that were left
    without: Mapping[str, Totals] = field(default_factory=dict)  # by the group that a ranker lacked
    what_if_step: int = 0  # which both of those are of
    front_page: FrontPage | None = None

    @classmethod
    def of_files(cls, names: Sequence[str], counted: Sequence[Counted]) -> "Scored":
        """Successive checkpoints, with no validation to select by. It takes the selected one's name."""
        totals = {step: each.totals() for step, each in enumerate(counted, 1)}
        step = best_step(auc_by_step(totals, slice(None))) or 1
        because = "the only one"
        if len(names) > 1:
            because = f"the best of {len(names)} files for all readers, on this very data"
        return cls(names[step - 1], totals, step, because, counted[step - 1], files=names)


def auc_by_step(totals: Mapping[int, Totals], cells: Cells) -> dict[int, Estimate]:
    return {step: auc for step, each in totals.items() if (auc := each.estimate(cells))}


def short_names(places: Sequence[Place]) -> list[str]:
    """Their last parts, or whole paths where those would be ambiguous."""
    locations = [Location.of(place) for place in places]
    names = [location.name for location in locations]
    if len(set(names)) < len(names):
        names = [str(location) for location in locations]
    return [name + " (again)" * names[:place].count(name) for place, name in enumerate(names)]
