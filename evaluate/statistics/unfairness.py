"""The paper's measure: what cold users lose because the checkpoint is chosen for everyone."""

from collections.abc import Mapping

import numpy as np

from bigfair.evaluate.statistics.totals import Estimate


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
