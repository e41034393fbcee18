"""A dataset's split, as the kernel takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.position import UNKNOWN_POSITION
from bigfair.core.ragged import Ragged
from bigfair.evaluate.sources.segments import BUILT_IN, DAY, Segment, logged_out_texts
from bigfair.evaluate.sources.shown import SHOWN, basics_of, packed_values
from bigfair.inputs.roles import places_of, suggestion
from bigfair.store import Dataset
from bigfair.store.scores import RowGroup

IDENTIFIED = SHOWN.append(pa.field("impression_id", pa.string()))

_COLUMNS = ["impression_id", "user_id", "history_length", "labels", "candidates", "time"]


@dataclass(frozen=True)
class SegmentColumn:
    """Where a dataset has a segment's values."""

    name: str
    is_built_in: bool

    @classmethod
    def find(cls, asked: str, dataset: Dataset) -> "SegmentColumn":
        kept = dataset.manifest.segments
        for names in (kept, BUILT_IN):
            if places := places_of(asked, names):
                return cls(names[places[0]], is_built_in=names is BUILT_IN)
        known = [*kept, *BUILT_IN]
        raise InputError(
            f"--by {asked}: {dataset.location} has no such segment.{suggestion(asked, known)} "
            f"It has: {', '.join(known)}.\nTo keep a column of the log, run `bigfair etl events` or "
            "`etl ebnerd` with --segment, and name the dataset here with --dataset."
        )

    def texts(self, group: RowGroup) -> pa.Array | pa.ChunkedArray:
        if not self.is_built_in:
            return group.segments([self.name])[self.name]
        if self.name == DAY:
            return pa.repeat(str(group.part.day), group.rows)
        return logged_out_texts(group.read(["user_id"])["user_id"].is_null().to_numpy())


@dataclass(frozen=True)
class SplitReader:
    name: str
    groups: Sequence[RowGroup]
    segments: Sequence[tuple[SegmentColumn, Segment]]
    examples: Mapping[tuple[str, int, int], int]  # their numbers, by file, row group and row
    reads_positions: bool

    def identified(self, group: RowGroup) -> pa.Table:
        rows = group.read(_COLUMNS)
        numbers = [segment.numbers(column.texts(group)) for column, segment in self.segments]
        positions = positions_in(group) if self.reads_positions else None
        examples = np.full(group.rows, -1, np.int8)
        for (file, number, row), example in self.examples.items():
            if (file, number) == (group.part.impressions.path, group.number):
                examples[row] = example
        details = {
            "impression": hash_text(rows["impression_id"]).view(np.int64),
            "values": packed_values(numbers, group.rows),
            "example": examples,
            "news": Ragged.from_arrow(rows["candidates"]).to_bytes(np.int32),
            "time": rows["time"].cast(pa.int64()),
            "impression_id": rows["impression_id"],
        }
        return pa.table(basics_of(rows, positions) | details, IDENTIFIED)


def positions_in(group: RowGroup) -> Ragged:
    """They are unknown on a day whose log lacked them."""
    if (positions := group.positions()) is not None:
        return positions
    lengths = Ragged.from_arrow(group.read(["labels"])["labels"]).lengths
    return Ragged(np.full(lengths.sum(), UNKNOWN_POSITION), lengths)
