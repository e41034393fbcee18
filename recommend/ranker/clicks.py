"""The labels of a sample of lists, with the correction for the effect of position.

In a list that was shown, the logarithm of each candidate's chance of a look is added to its score
while learning, so that scores need explain only the rest. A pool's other articles were never shown
and have no position. There, a click is weighted by the inverse of its own chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged

# A sample has one of these columns, if the effect of position is known.
LOOKS, WEIGHT = "looks", "weight"


@dataclass(frozen=True)
class Clicks:
    labels: Ragged
    offsets: Array | None = None  # by candidate
    weights: Array | None = None  # by list

    @classmethod
    def of(cls, sample: Sequence[pa.Table]) -> "Clicks":
        names = [name for name in ("labels", LOOKS, WEIGHT) if name in sample[0].column_names]
        table = pa.concat_tables(each.select(names) for each in sample)
        return cls(
            Ragged.from_arrow(table["labels"]),
            np.log(Ragged.from_arrow(table[LOOKS]).values) if LOOKS in names else None,
            table[WEIGHT].to_numpy() if WEIGHT in names else None,
        )

    def by_weights(self) -> "Clicks":
        """Replace the offsets by weights: each list's is its clicks' mean inverse chance of a look.

        This is for early stopping, where offsets would favour the order that was shown.
        """
        if self.offsets is None:
            return self
        rows, clicked = self.labels.rows, self.labels.values
        inverses = np.bincount(rows, clicked * np.exp(-self.offsets)) / np.bincount(rows, clicked)
        return Clicks(self.labels, weights=inverses)

    def reordered(self, order: Array) -> "Clicks":
        """`order` moves candidates only within their lists."""
        labels = Ragged(self.labels.values[order], self.labels.lengths)
        return Clicks(labels, None if self.offsets is None else self.offsets[order], self.weights)
