"""How many readers stand behind a figure. Logged-out ones cannot be told apart, so are no users."""

from dataclasses import dataclass

import numpy as np

from bigfair.core.ragged import Array


@dataclass(frozen=True)
class Audience:
    """By history length."""

    seen_in: Array  # sets of cells, written as bits
    users_of_each: Array
    logged_out_by_cell: Array  # impressions

    def users(self, cells: slice) -> int:
        wanted = np.sum(1 << np.arange(len(self.logged_out_by_cell))[cells])
        return int(self.users_of_each[self.seen_in & wanted != 0].sum())

    def logged_out(self, cells: slice) -> int:
        return int(self.logged_out_by_cell[cells].sum())


@dataclass(frozen=True)
class Headcount:
    """Of some impressions, such as those with one value of a segment."""

    users: int
    cold_users: int  # who have a cold impression among them
    logged_out_impressions: int

    @property
    def readers(self) -> int:
        return self.users + self.logged_out_impressions

    @property
    def cold_share(self) -> float | None:
        return self.cold_users / self.users if self.users else None
