"""Lists of unequal length as two flat arrays, so that no stage loops over rows in Python."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def ranges(starts: Array, lengths: Array) -> Array:
    """`start, start + 1, …` for each start and length, joined end to end."""
    ends = np.cumsum(lengths, dtype=np.int64)
    joined: Array = np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())
    return joined


@dataclass(frozen=True)
class Ragged:
    values: Array
    lengths: Array

    @classmethod
    def from_arrow(cls, lists: pa.Array | pa.ChunkedArray) -> "Ragged":
        """A null list becomes an empty one."""
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
        return cls(pc.list_flatten(lists).to_numpy(zero_copy_only=False), lengths)

    def to_arrow(self) -> pa.ListArray:
        offsets = np.append(0, np.cumsum(self.lengths)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, self.values)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Array:
        starts: Array = np.cumsum(self.lengths) - self.lengths
        return starts

    @cached_property
    def rows(self) -> Array:
        """The row that each value belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, rows: Array) -> "Ragged":
        lengths = self.lengths[rows]
        return Ragged(self.values[ranges(self.starts[rows], lengths)], lengths)

    def where(self, keep: Array) -> "Ragged":
        """The same rows, with only the values that `keep` marks."""
        return Ragged(self.values[keep], np.bincount(self.rows[keep], minlength=len(self)))

    def padded(self, width: int) -> tuple[Array, Array]:
        """Values as [rows, width], filled up with zeros, and a mask of the real ones."""
        mask = np.arange(width) < self.lengths[:, None]
        values = np.zeros(mask.shape, self.values.dtype)
        values[mask] = self.values
        return values, mask
