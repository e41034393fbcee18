"""A checkpoint's scores for a split, and the way back to the impressions that they are for.

Scores are Parquet files that need no dataset to be evaluated.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.console import warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.metrics import HEAVY_AND_COLD, UNIT, impression_metrics, is_cold, weighted_metrics
from bigfair.core.position import PositionEffect
from bigfair.core.ragged import Array, Ragged
from bigfair.store import tables
from bigfair.store.documents import Document
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Location
from bigfair.store.manifest import Part

SCORE_INDEX = "scores.json"
# One more column, where the effect of position is known: each candidate's chance of a look.
LOOKS = pa.field("looks", pa.list_(pa.float32()))

_KEY = ["source_row", "impression_id", "user_id"]
_READ_AT_ONCE = 8

Item = TypeVar("Item")
_Key = tuple[object, ...]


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
    if scored["labels"].null_count:
        return np.zeros((len(HEAVY_AND_COLD), 2), np.int64)
    labels, scores = (Ragged.from_arrow(scored[name]) for name in ("labels", "scores"))
    if LOOKS.name in scored.column_names:
        looks = Ragged.from_arrow(scored[LOOKS.name]).values.astype(float)
        metrics, weights = weighted_metrics(labels, scores.values, looks)
    else:
        metrics = impression_metrics(labels, scores.values)
        metrics, weights = np.nan_to_num(metrics), ~np.isnan(metrics[:, 0])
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


@dataclass(frozen=True)
class RowGroup:
    """Some impressions of a part: the unit in which a split is scored and evaluated."""

    root: Location
    part: Part
    number: int
    rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        return tables.read_group(self.root, self.part.impressions, self.number, columns)

    def segments(self, names: Sequence[str]) -> pa.Table:
        """Null for a day from before the segment was added."""
        stored = pa.table({"": pa.nulls(self.rows)})
        if self.part.segments and names:
            stored = tables.read_group(self.root, self.part.segments, self.number)
        return tables.conformed(stored, pa.schema(dict.fromkeys(names, pa.string())))

    def pages(self) -> pa.ChunkedArray | None:
        """The id of the article being read, and null on any other page. None if the log lacked it."""
        if not self.part.pages:
            return None
        return tables.read_group(self.root, self.part.pages, self.number)["page"]

    def positions(self) -> Ragged | None:
        """Each candidate's, from 1, and 0 where it is not known. None if the part has none."""
        if not self.part.positions:
            return None
        stored = tables.read_group(self.root, self.part.positions, self.number, ["positions"])
        return Ragged.from_arrow(stored["positions"])

    def looks(self, effect: PositionEffect) -> Ragged:
        """Each candidate's chance of being looked at."""
        if positions := self.positions():
            return Ragged(effect.at(positions.values), positions.lengths)
        shown = Ragged.from_arrow(self.read(["candidates"])["candidates"])
        return Ragged(np.ones(len(shown.values)), shown.lengths)


def row_groups(root: Location, parts: Sequence[Part]) -> list[RowGroup]:
    return [
        RowGroup(root, part, number, rows)
        for part in parts
        for number, rows in enumerate(part.impressions.group_sizes())
    ]


def evenly_spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


class RowGroupIndex:
    """Finds the row groups that a file of scores is for.

    The file holds whole groups, each in the dataset's order, so a group's first row identifies it.
    It skips readers who were erased from either the dataset or the run.
    """

    def __init__(
        self,
        groups: Sequence[RowGroup],
        forgotten: Sequence[Forgotten] = (),
        only_heavy: bool = False,  # as for the scores of a what-if curve
    ) -> None:
        self.forgotten, self._only_heavy = forgotten, only_heavy
        with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
            keys = threads.map(self._first_key, groups)
            self._by_first_row = dict(zip(keys, groups, strict=True))

    def split_up(
        self, scored: pa.Table, name: object
    ) -> Iterator[tuple[RowGroup, Array, pa.Table]]:
        """Each row group, the numbers of its rows that count, and their scores."""
        scored, start = without_forgotten(scored, self.forgotten), 0
        while start < len(scored):
            group = self._by_first_row.get(_key(scored, start))
            if group is None:
                raise _of_other_impressions(name)
            kept = self._kept(group)
            own = scored.slice(start, len(kept))
            if not own["source_row"].equals(kept["source_row"]):
                raise _of_other_impressions(name)
            yield group, kept["row"].to_numpy(), own
            start += len(own)

    def _first_key(self, group: RowGroup) -> _Key:
        kept = self._kept(group)
        return _key(kept, 0) if len(kept) else ()

    def _kept(self, group: RowGroup) -> pa.Table:
        numbered = group.read([*_KEY, "cold"]).append_column("row", pa.array(np.arange(group.rows)))
        if self._only_heavy:
            numbered = numbered.filter(~pc.field("cold"))
        return without_forgotten(numbered, self.forgotten)


def _of_other_impressions(name: object) -> InputError:
    return InputError(
        f"{name} holds scores of other impressions than the dataset's.\n"
        "Remove that folder, and run `bigfair score` again."
    )


def _key(table: pa.Table, row: int) -> _Key:
    return tuple(table[name][row].as_py() for name in _KEY)
