"""Lists of unequal length, such as histories, as two flat arrays, so that no stage loops over rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from bigfair.core.process import lazy

Array: TypeAlias = NDArray[Any]

HISTORY_LIMIT = 50


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def ranges(starts: Array, lengths: Array) -> Array:
    """`start, start + 1, …` for each start and length, joined end to end."""
    ends = np.cumsum(lengths, dtype=np.int64)
    joined: Array = np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())
    return joined


def starts_of_runs(*columns: pa.Array | pa.ChunkedArray) -> Array:
    """Whether each row differs from the one before in some column. Nulls equal each other."""
    differs: Array = np.arange(len(columns[0])) == 0
    for column in columns:
        after, before = column[1:], column[:-1]
        one_is_null = pc.xor(after.is_null(), before.is_null())
        changed = pc.coalesce(pc.not_equal(after, before), one_is_null)
        differs[1:] |= changed.to_numpy(zero_copy_only=False)
    return differs


@dataclass(frozen=True)
class Ragged:
    values: Array  # of all rows, end to end
    lengths: Array  # of each row

    @classmethod
    def of(cls, rows: Sequence[Array]) -> "Ragged":
        """From at least one row."""
        return cls(np.concatenate(rows), np.array([len(row) for row in rows]))

    @classmethod
    def from_arrow(cls, lists: pa.Array | pa.ChunkedArray) -> "Ragged":
        """A null list becomes an empty one."""
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
        return cls(pc.list_flatten(lists).to_numpy(zero_copy_only=False), lengths)

    def to_arrow(self) -> pa.ListArray:
        offsets = np.append(0, np.cumsum(self.lengths)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, self.values)

    @classmethod
    def from_bytes(cls, blobs: pa.Array | pa.ChunkedArray, dtype: DTypeLike) -> "Ragged":
        """The inverse of `to_bytes`. A null becomes an empty row."""
        blobs = as_array(blobs).cast(pa.binary()).fill_null(b"")
        offsets = np.frombuffer(blobs.buffers()[1], np.int32)[blobs.offset :][: len(blobs) + 1]
        content = np.frombuffer(blobs.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        return cls(
            content.view(dtype), np.diff(offsets).astype(np.int64) // np.dtype(dtype).itemsize
        )

    def to_bytes(self, dtype: DTypeLike) -> pa.Array:
        """Each row as one binary value, which Spark moves far faster than a list."""
        values = np.ascontiguousarray(self.values, dtype)
        offsets = (np.append(0, np.cumsum(self.lengths)) * values.itemsize).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(pa.binary(), len(self), buffers)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Array]:
        bounds = itertools.accumulate(self.lengths.tolist(), initial=0)
        return (self.values[start:end] for start, end in itertools.pairwise(bounds))

    @lazy
    def starts(self) -> Array:
        starts: Array = np.cumsum(self.lengths) - self.lengths
        return starts

    @lazy
    def rows(self) -> Array:
        """The row that each value belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @lazy
    def places(self) -> Array:
        """Each value's place within its row."""
        places: Array = np.arange(len(self.values)) - self.starts[self.rows]
        return places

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


def latest(histories: Ragged, clicks: int | Array = HISTORY_LIMIT) -> Ragged:
    """The part of each history that a model is fed. Histories are oldest first."""
    return histories.where(histories.lengths[histories.rows] - histories.places <= clicks)


def fed_history(table: pa.Table, has_article: Array) -> tuple[Array, Array]:
    """Padded histories and their mask. A click on an id with no article is not fed to the model."""
    history = Ragged.from_arrow(table["history"])
    return history.where(has_article[history.values]).padded(HISTORY_LIMIT)
