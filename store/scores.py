"""One checkpoint's scores for one split: Parquet files that need no dataset to be evaluated."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.console import warn
from bigfair.core.errors import BigfairError
from bigfair.core.warmth import aucs_by_warmth, sums_by_warmth
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.records import Document

SCORE_INDEX = "scores.json"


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
        """So that it is scored again."""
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
        return aucs_by_warmth(np.sum([sums_by_warmth(each, cold_threshold) for each in scored], 0))
