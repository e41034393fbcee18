"""One checkpoint's scores for one split: Parquet files that need no dataset to be evaluated."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.buckets import HEAVY_AND_COLD, is_cold, sums_by_bucket
from bigfair.core.console import warn
from bigfair.core.errors import BigfairError
from bigfair.core.metrics import UNIT, weighted_metrics
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.records import Document

SCORE_INDEX = "scores.json"
# One more column, where the effect of position is known: each candidate's chance of a look.
LOOKS = pa.field("looks", pa.list_(pa.float32()))


class ScoreIndex(Document):
    files: list[tables.DataFile]


@dataclass(frozen=True)
class ScoreTable:
    location: Location

    @property
    def run_folder(self) -> Location:
        return self.location.parent.parent.parent

    def is_complete(self) -> bool:
        return (self.location / SCORE_INDEX).has_content()

    def forget_if_damaged(self) -> None:
        """Remove a damaged table's index, so that it is scored again."""
        if not self.is_complete():
            return
        index = ScoreIndex.read_if_whole(self.location / SCORE_INDEX)
        if not index or not all(tables.is_intact(self.location / f.path) for f in index.files):
            warn(f"{self.location} is damaged, so it is scored again.")
            (self.location / SCORE_INDEX).remove()

    def files(self) -> list[tables.DataFile]:
        return ScoreIndex.read(self.location / SCORE_INDEX).files

    def add(self, scores: pa.Table, schema: pa.Schema = tables.SCORES) -> tables.DataFile:
        """Write one file. It counts only once `complete` names it."""
        schema = schema.append(LOOKS) if LOOKS.name in scores.column_names else schema
        return tables.write_table(self.location, "parts", scores.cast(schema))

    def complete(self, files: list[tables.DataFile], impressions: int | None) -> None:
        """`impressions` is how many the files must hold, if that is known."""
        scored = sum(file.rows for file in files)
        if impressions not in (None, scored):
            raise BigfairError(
                f"{self.location}: scored {scored:,} of {impressions:,} impressions."
            )
        ScoreIndex(files=files).write(self.location / SCORE_INDEX)

    def read_file(self, file: tables.DataFile) -> pa.Table:
        return tables.read_table(self.location, file)

    def read(self) -> pa.Table:
        return pa.concat_tables(map(self.read_file, self.files()))

    def aucs(self, cold_threshold: int) -> dict[str, float | None]:
        """Overall, heavy and cold, with no intervals."""
        scored = map(self.read_file, self.files())
        return aucs_of(np.sum([auc_sums(each, cold_threshold) for each in scored], 0))


def auc_sums(scored: pa.Table, cold_threshold: int) -> Array:
    """For each of `HEAVY_AND_COLD`, the impressions' weight and their weighted AUC, both in `UNIT`."""
    if LOOKS.name not in scored.column_names or scored["labels"].null_count:
        sums: Array = sums_by_bucket(scored, cold_threshold)[:, :2] * [UNIT, 1]
        return sums
    labels, scores, looks = (Ragged.from_arrow(scored[n]) for n in ("labels", "scores", LOOKS.name))
    metrics, weights = weighted_metrics(labels, scores.values, looks.values.astype(float))
    units = np.rint(np.column_stack([weights, metrics[:, 0]]) * UNIT).astype(np.int64)
    cold = is_cold(scored["history_length"].to_numpy(), cold_threshold)
    return np.array([units[cold == number].sum(0) for number in range(len(HEAVY_AND_COLD))])


def aucs_of(sums: Array) -> dict[str, float | None]:
    """An estimate that allows for position is noisy, and can stray beyond 0 or 1."""
    heavy, cold = sums
    return {
        name: int(auc) / int(weight) if weight > 0 else None
        for name, (weight, auc) in {"overall": heavy + cold, "heavy": heavy, "cold": cold}.items()
    }
