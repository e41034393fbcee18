"""The readers to forget, and the account of what was removed from one place."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.ragged import Array
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location


@dataclass
class Removal:
    place: Location
    user_ids: Sequence[str]
    counts: Counter[str] = field(default_factory=Counter)  # by what the user is told they are
    found: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.forgotten = Forgotten().adding(self.user_ids)

    def enter_in_list(self) -> None:
        """It comes before any removal. Those whom a killed command listed are then removed too."""
        self.forgotten = Forgotten.read(self.place).adding(self.user_ids)
        self.forgotten.write(self.place)

    def rows_among(self, user_ids: pa.ChunkedArray, name: str) -> Array:
        """Whether each row is to be removed. Those are counted under this name."""
        theirs = self.forgotten.among(user_ids)
        self.counts[name] += int(theirs.sum())
        self.found.update(pc.unique(user_ids.filter(theirs)).to_pylist())
        return theirs
