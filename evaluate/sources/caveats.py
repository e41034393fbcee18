"""What any offline figure owes to the page that its clicks were made on."""

from collections.abc import Iterator

import numpy as np

from bigfair.core.position import FEWEST_SHUFFLED_CLICKS
from bigfair.evaluate.sources.shown import Plan
from bigfair.inputs.roles import places_of

_ARM_COLUMNS = ("arm", "variant")


def caveats_on(plan: Plan, has_positions: bool) -> Iterator[str]:
    yield _on_position(plan, has_positions)
    for segment in plan.segments:
        if places_of(segment.name, _ARM_COLUMNS):
            yield (
                f"By {segment.name}, these figures tell how well the scores order what was shown, "
                "not which arm got more clicks. `bigfair experiment` tells that."
            )


def _on_position(plan: Plan, has_positions: bool) -> str:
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
