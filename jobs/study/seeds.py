"""Figures over several seeds, with intervals that count both seeds and users as chance."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from bigfair.evaluate.results import Interval
from bigfair.evaluate.statistics.totals import Estimate

# The 97.5th percentile of Student's t, for 1 to 10 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class OverSeeds(BaseModel):
    mean: float
    spread: float | None  # the standard deviation between seeds
    interval: Interval | None  # None with one seed, which says nothing of the others
    seeds: int


ByBucket = dict[str, OverSeeds | None]


def over_seeds(estimates: Sequence[Estimate | None]) -> OverSeeds | None:
    """From one estimate for each seed, all on the same users.

    Users' share of the error comes from resampling the mean over seeds. Seeds' share is a t
    interval, since resampling three seeds would miss most of their spread. What a seed does by
    luck on these users is in both, so the interval errs on the wide side.
    """
    if not (measured := [estimate for estimate in estimates if estimate]):
        return None
    values, seeds = np.array([estimate.value for estimate in measured]), len(measured)
    mean = float(values.mean())
    if seeds == 1:
        return OverSeeds(mean=mean, spread=None, interval=None, seeds=1)
    spread, freedom = float(values.std(ddof=1)), seeds - 1
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.65 / freedom
    of_users = 1.96 * np.nanstd(np.mean([estimate.draws for estimate in measured], axis=0))
    reach = float(np.hypot(of_users, t * spread / seeds**0.5))
    return OverSeeds(mean=mean, spread=spread, interval=(mean - reach, mean + reach), seeds=seeds)
