"""Boosted trees over the signals. This is the one file that calls LightGBM.

It is imported only where there are trees, so a model without them runs where it is not installed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfair.core.process import lazy
from bigfair.core.ragged import Array
from bigfair.recommend.ranker.columns import Clicks, Column, columns_named, table_of
from bigfair.signals.facts import Lists
from bigfair.store.run import StoredForest, Vocabulary

MOST_TREES = 200  # A request's time grows with them.

_PATIENCE = 30
_PARAMETERS = {
    "objective": "lambdarank",
    "metric": "ndcg",
    "eval_at": [10],
    "num_leaves": 31,
    "learning_rate": 0.1,
    "min_data_in_leaf": 100,
    "lambda_l2": 30,
    "max_bin": 63,
    "feature_fraction": 0.7,
    # With these two, the trees are the same for any number of threads.
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass(frozen=True)
class Examples:
    """Lists whose clicks are known."""

    table: Array  # [candidates, columns]
    clicks: Clicks


def fit_forest(
    columns: Sequence[Column],
    used: list[int],
    training: Examples,
    held_out: Examples,
    seed: int,
    threads: int,
) -> StoredForest:
    """From the columns at the places `used`. It stops growing when `held_out` gains no more."""
    import lightgbm

    categorical = [n for n, place in enumerate(used) if columns[place].signal.is_category]

    def dataset_of(table: Array, clicks: Clicks, like: Any = None) -> Any:
        labels, weights = clicks.labels, clicks.weights
        return lightgbm.Dataset(
            table[:, used],
            labels.values,
            like,
            weight=None if weights is None else weights[labels.rows],
            group=labels.lengths,
            init_score=clicks.offsets,
            categorical_feature=categorical,
        )

    dataset = dataset_of(training.table, training.clicks)
    booster = lightgbm.train(
        _PARAMETERS | {"seed": seed % 2**31, "num_threads": threads},
        dataset,
        MOST_TREES,
        [dataset_of(held_out.table, held_out.clicks.by_weights(), dataset)],
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
    )
    # What follows the trees names the number of threads, and would make equal forests differ.
    trees, end, _ = booster.model_to_string().partition("end of trees\n")
    return StoredForest(columns=[columns[place].name for place in used], trees=trees + end)


class Forest:
    def __init__(self, stored: StoredForest, vocabulary: Vocabulary) -> None:
        import lightgbm

        self.columns = columns_named(stored.columns, vocabulary)
        self._booster = lightgbm.Booster(model_str=stored.trees)

    def scores(self, lists: Lists, threads: int = 1) -> Array:
        """The trees' scores less their mean in training, so that `by_group` adds up to them.

        For a request, starting more threads costs more than it saves.
        """
        table = table_of(self.columns, lists)
        if not len(table):
            return np.zeros(0)
        scores: Array = np.asarray(self._booster.predict(table, num_threads=threads)) - self._mean
        return scores

    def by_group(self, lists: Lists, places: Array) -> dict[str, Array]:
        """Some candidates' scores, shared out by Shapley values (Lundberg and others, 2020)."""
        shares = self._shares(table_of(self.columns, lists)[places])
        groups: dict[str, Array] = {}
        for column, share in zip(self.columns, shares.T, strict=False):
            groups[column.group] = groups.get(column.group, 0) + share
        return groups

    @lazy
    def _mean(self) -> float:
        return float(self._shares(np.zeros((1, len(self.columns))))[0, -1])

    def _shares(self, table: Array) -> Array:
        """[rows, columns + 1], with the mean last."""
        return np.asarray(self._booster.predict(table, pred_contrib=True, num_threads=1))
