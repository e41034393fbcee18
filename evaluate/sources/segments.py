"""A segment cuts impressions into *cells*, and sums are kept for each cell.

Every evaluation has `Buckets`, which go by history length. A `Segment` goes by a column's values.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.metrics import HEAVY_AND_COLD
from bigfair.core.ragged import Array
from bigfair.evaluate.options import MeasureOptions

HISTORY_EDGES = (0, 5, 10, 20, 50)
_MOST_EDGES = 30


DAY, LOGGED_OUT = BUILT_IN = ("day", "logged_out")
UNKNOWN, POOLED = "(unknown)", "(other)"

MOST_VALUES = 500  # Each takes 100 KB of sums for each model.
FEWEST_IMPRESSIONS = 30
MOST_DISTINCT_VALUES = 100_000


@dataclass(frozen=True)
class Buckets:
    """Sums are kept for *cells*, the ranges between all edges. A bucket is a slice of cells."""

    cold_threshold: int
    history_edges: Sequence[int] = HISTORY_EDGES  # the longest history of each range

    @classmethod
    def of(cls, options: MeasureOptions, usual_threshold: int) -> "Buckets":
        asked, edges = options.cold_threshold, options.history_buckets
        cold_threshold = usual_threshold if asked is None else asked
        if edges is None:
            return cls(cold_threshold)
        words = str(edges).replace(",", " ").split()
        if not (
            0 < len(words) <= _MOST_EDGES and all(w.isdecimal() and len(w) < 10 for w in words)
        ):
            raise InputError(
                f"--history-buckets is {edges!r}. Give the longest history of each bucket, "
                f"as in 0,5,20,50: at most {_MOST_EDGES} whole numbers."
            )
        return cls(cold_threshold, sorted({int(word) for word in words}))

    @cached_property
    def _edges(self) -> list[int]:
        return sorted({self.cold_threshold, *self.history_edges})

    @property
    def cells(self) -> int:
        return len(self._edges) + 1

    def cell_of(self, history_length: Array) -> Array:
        return np.searchsorted(self._edges, history_length)

    def between(self, shortest: int, longest: int | None) -> slice:
        last = self.cells if longest is None else self._edges.index(longest) + 1
        return slice(int(self.cell_of(np.array(shortest))), last)

    @property
    def named(self) -> dict[str, slice]:
        return {
            "overall": self.between(0, None),
            "heavy": self.between(self.cold_threshold + 1, None),
            "cold": self.between(0, self.cold_threshold),
        }

    @property
    def history_ranges(self) -> list[tuple[int, int | None]]:
        shortest = [0, *(edge + 1 for edge in self.history_edges)]
        return list(zip(shortest, [*self.history_edges, None], strict=True))


@dataclass(frozen=True)
class Segment:
    """Each value has a cell for its heavy impressions, and then one for its cold ones."""

    name: str
    values: Sequence[str]
    pooled_values: int = 0  # how many the last one stands for, if it is the pool
    crowded_out: int = 0  # those of them that are not rare

    @classmethod
    def of(cls, name: str, impressions_by_value: Mapping[str, int]) -> "Segment":
        """Values that are rare, or past the most frequent, are pooled."""
        counts = impressions_by_value
        by_size = sorted(counts.keys() - {POOLED}, key=lambda value: (-counts[value], value))
        frequent = [value for value in by_size if counts[value] >= FEWEST_IMPRESSIONS]
        kept = frequent[:MOST_VALUES]
        if len(counts) - len(kept) <= 1 or len(counts) == 2:  # A pool would only hide names.
            return cls(name, sorted(counts, key=_reading_order))
        values = [*sorted(kept, key=_reading_order), POOLED]
        return cls(name, values, len(counts) - len(kept), len(frequent) - len(kept))

    def numbers(self, texts: pa.Array | pa.ChunkedArray) -> Array:
        """Each text's place among the values."""
        places = pc.index_in(texts.fill_null(UNKNOWN), pa.array(self.values, pa.string()))
        numbers: Array = places.fill_null(len(self.values) - 1).to_numpy()
        return numbers

    @property
    def cells(self) -> int:
        return len(HEAVY_AND_COLD) * len(self.values)

    @staticmethod
    def cell_of(numbers: Array, cold: Array) -> Array:
        cells: Array = len(HEAVY_AND_COLD) * numbers.astype(np.int64) + cold
        return cells

    def cells_of(self, number: int) -> tuple[Array, Array]:
        """A value's cells, and the rest's. Both have a column for each of `HEAVY_AND_COLD`."""
        cells = np.arange(self.cells).reshape(-1, len(HEAVY_AND_COLD))
        return cells[[number]], np.delete(cells, number, axis=0)


def counts_by_value(texts: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    values, uses = pc.value_counts(texts.fill_null(UNKNOWN)).flatten()
    return dict(zip(values.to_pylist(), uses.to_pylist(), strict=True))


def logged_out_texts(logged_out: Array) -> pa.Array:
    return pc.if_else(logged_out, "true", "false")


def refuse_too_many_values(name: str, distinct: int) -> None:
    if distinct > MOST_DISTINCT_VALUES:
        raise InputError(
            f"--by {name} has more than the limit of {MOST_DISTINCT_VALUES:,} distinct values.\n"
            "A segment is a group of readers. Give a column with fewer, or group its values first."
        )


def _reading_order(value: str) -> tuple[bool, str, str]:
    """9 comes before 10, and no value last."""
    padded = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), value.casefold())
    return value == UNKNOWN, padded, value
