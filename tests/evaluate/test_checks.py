"""What is refused as a table of scores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.ragged import Ragged
from bigfair.evaluate import score_table
from bigfair.evaluate.predictions import rank_likeness
from support import refused


@pytest.mark.parametrize("method", ["first", "min", "max", "average", "dense"])
@pytest.mark.parametrize("best", [0, 1])
def test_ranks_are_known_with_any_rule_for_ties(method, best):
    scores = pd.DataFrame(np.random.default_rng(0).integers(0, 40, (50, 10)))
    ranks = scores.rank(axis=1, method=method).to_numpy() - 1 + best
    assert rank_likeness(Ragged(ranks.ravel(), np.full(50, 10))).sum() > 40


@pytest.mark.parametrize(("low", "high"), [(0, 2), (0, 3), (1, 6), (0, 101)])
@pytest.mark.parametrize("shown", [3, 5, 20])
def test_flags_ratings_and_counts_are_not_taken_for_ranks(low, high, shown):
    scores = np.random.default_rng(0).integers(low, high, 100 * shown).astype(float)
    assert rank_likeness(Ragged(scores, np.full(100, shown))).sum() < 0


def test_too_many_rows_are_refused_before_any_is_read(tmp_path):
    """These files have none of the columns, so reading would end in another message."""
    rows = pa.table({"x": pa.nulls(score_table.MAX_ROWS // 100 + 1)})
    pq.write_table(rows, tmp_path / "0.parquet")
    for number in range(1, 100):
        (tmp_path / f"{number}.parquet").hardlink_to(tmp_path / "0.parquet")
    assert "limit of 150,000,000 rows" in refused("audit", "--scores", tmp_path)
