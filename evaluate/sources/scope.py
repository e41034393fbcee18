"""The data that an evaluation is about, whether it came as a dataset or as one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from bigfair.evaluate.sources.examples import Reader
from bigfair.evaluate.sources.shown import Plan


@dataclass(frozen=True)
class Scope:
    data: str
    split: str | None
    days: tuple[date, date] | None  # the first and the last
    caveats: Sequence[str]
    plan: Plan
    has_logged_out: bool  # Then the plan's last segment tells them apart, asked for or not.
    news_ids: pa.Array | pa.ChunkedArray
    titles: pa.Array | pa.ChunkedArray  # the id, for an article that has none
    readers: Sequence[Reader]  # of the examples
    metric: str = "auc"  # of the comparisons
