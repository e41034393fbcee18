"""Checks that every form of predictions gets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged
from bigfair.inputs.rows import Rows
from bigfair.inputs.values import numbers_of


def scores_of(rows: Rows) -> tuple[Rows, pa.Array]:
    scores = numbers_of(rows, "score")
    missing = pc.is_null(scores, nan_is_null=True)
    return rows.reject(missing, "a score that is NaN, empty or no number"), scores


def refuse_malformed(rows: Rows) -> None:
    if rejected := rows.rejected().slice(0, 1).to_pylist():
        [first] = rejected
        raise InputError(
            f"{rows.file}, line {first['line']}: {first['reason']}: {first['content'][:120]!r}\n"
            "Mend such rows. Leaving them out would change the metrics of their impressions."
        )


def are_ranks(scores: Ragged, best: int = 1) -> Array:
    """Whether each row holds just the whole numbers from `best` up, once each."""
    ordered = scores.values[np.lexsort((scores.values, scores.rows))]
    ranks: Array = scores.where(ordered != scores.places + best).lengths == 0
    return ranks


def rank_likeness(scores: Ragged) -> Array:
    """For each row: 1 if it looks like ranks, -1 if it does not, 0 if it is too short to tell."""
    if (np.floor(scores.values) != scores.values).any():
        return np.full(len(scores), -1)
    return np.where(are_ranks(scores) | are_ranks(scores, 0), scores.lengths > 2, -1)


def refuse_ranks(table: str, lowest_likeness: int, highest_likeness: int) -> None:
    if lowest_likeness >= 0 and highest_likeness > 0:
        raise InputError(
            f"{table}: in every impression the scores are 1, 2, 3…, so they look like ranks.\n"
            "The highest score counts as the best. If these are ranks, negate them. "
            "If higher is better already, add 0.5."
        )
