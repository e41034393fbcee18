"""What gets shown: how many articles reach the first places, how few fill them, and how old they are."""

import numpy as np

from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array
from bigfair.evaluate.counting.top import TOP, median_hours
from bigfair.evaluate.results import FrequentNews, Spread, Variety
from bigfair.evaluate.sources.scope import Scope
from bigfair.evaluate.statistics.counted import Exposure

MOST_FREQUENT = 10


def variety_of(exposure: Exposure, scope: Scope) -> Variety:
    shown, on_top, ages = exposure.shown, exposure.on_top, exposure.ages
    places = on_top.sum(1)
    # Of articles that are as frequent, a hash chooses, since their numbers depend on the input's order.
    frequent = np.lexsort((scope.plan.news_hashes, -places))[:MOST_FREQUENT]
    heavy, cold = (
        _spread(shown[:, n], on_top[:, n], ages[:, n]) if shown[:, n].any() else None
        for n in range(len(HEAVY_AND_COLD))
    )
    return Variety(
        **_spread(shown.sum(1), places, ages.sum(1)).model_dump(),
        top=TOP,
        heavy=heavy,
        cold=cold,
        most_frequent=[
            FrequentNews(
                news_id=scope.news_ids[news].as_py(),
                title=scope.titles[news].as_py(),
                share=places[news] / places.sum(),
            )
            for news in frequent[places[frequent] > 0]
        ],
    )


def _spread(shown: Array, on_top: Array, ages: Array) -> Spread:
    return Spread(
        articles=int(np.count_nonzero(shown)),
        coverage=np.count_nonzero(on_top) / np.count_nonzero(shown),
        concentration=np.sort(on_top)[-MOST_FREQUENT:].sum() / on_top.sum(),
        median_age_hours=median_hours(ages),
    )
