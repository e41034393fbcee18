"""The segment that every evaluation has: history length, as cold, heavy, and finer ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.evaluate.options import Question

HISTORY_EDGES = (0, 5, 10, 20, 50)
_MOST_EDGES = 30


@dataclass(frozen=True)
class Buckets:
    """Sums are kept for *cells*, the ranges between all edges. A bucket is a slice of cells."""

    cold_threshold: int
    history_edges: Sequence[int] = HISTORY_EDGES  # the longest history of each range

    @classmethod
    def of(cls, question: Question, usual_threshold: int) -> "Buckets":
        asked, edges = question.cold_threshold, question.history_buckets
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
