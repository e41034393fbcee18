"""Checks that every form of predictions gets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged, starts_of_runs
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


def are_ranks(scores: Ragged) -> Array:
    """Whether each row holds just the whole numbers from 1 up, once each."""
    ordered = scores.values[np.lexsort((scores.values, scores.rows))]
    ranks: Array = scores.where(ordered != scores.places + 1).lengths == 0
    return ranks


def rank_likeness(scores: Ragged) -> Array:
    """For each row: 1 if it looks like ranks, -1 if it does not, 0 if it is too short to tell."""
    long_enough = scores.lengths > 2
    halves = 2 * scores.values
    if 2 * np.count_nonzero(np.floor(halves) != halves) > len(halves):
        return np.where(long_enough, -1, 0)
    ordered = scores.values[np.lexsort((scores.values, scores.rows))]
    begins_tie = starts_of_runs(pa.array(ordered), pa.array(scores.rows))
    tie = np.cumsum(begins_tie) - 1
    first = scores.places[begins_tie][tie]
    last = first + np.bincount(tie)[tie] - 1
    distinct = scores.where(begins_tie).lengths

    def counts_like(places: Array) -> Array:
        from_0, from_1 = (scores.where(ordered != places + best).lengths == 0 for best in (0, 1))
        either: Array = from_0 | from_1
        return either

    # Tied ranks share their lowest, highest or mean place, or leave no gap, as ratings do too.
    shared = counts_like(first) | counts_like(last) | counts_like((first + last) / 2)
    dense = counts_like(tie - tie[scores.starts[scores.rows]]) & (4 * distinct > 3 * scores.lengths)
    return np.where(long_enough, np.where((shared | dense) & (distinct > 2), 1, -1), 0)


def refuse_ranks(table: str, total_likeness: int) -> None:
    if total_likeness > 0:
        raise InputError(
            f"{table}: in most impressions the scores are 1, 2, 3…, so they look like ranks.\n"
            "The highest score counts as the best. If these are ranks, negate them. "
            "If higher is better already, add 0.25."
        )
