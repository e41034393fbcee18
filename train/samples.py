"""What is drawn afresh for each sample in each epoch: its turn, its non-clicks and BigFair's drops."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bigfair.core.hashing import mix, uniform
from bigfair.core.histories import fed_history
from bigfair.core.ragged import Array, Ragged, starts_of_runs

if TYPE_CHECKING:
    from bigfair.train.id_maps import IdMap

NON_CLICKS = 4
MOST_KEPT_TOGETHER = 8  # or one avid reader would fill whole batches

_NON_CLICK_DRAWS, _DROP_DRAWS, _MODEL_DRAWS = 1, 2, 3


@dataclass(frozen=True)
class Samples:
    numbers: Array  # [samples], each one's place in the dataset
    history: Array  # [samples, 50], news indexes, oldest first
    seen_by_teacher: Array  # [samples, 50]
    seen_by_student: Array  # [samples, 50]
    candidates: Array  # [samples, 5], the click first
    users: Array  # [samples], numbers in the run's map of users
    chance: Array  # [samples], in [0, 1), for the model's own use

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Samples") -> "Samples":
        names = [field.name for field in fields(self)]
        return Samples(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def news(self) -> Array:
        """Every use of a title, repeats included."""
        return np.concatenate([self.history[self.seen_by_teacher], self.candidates.ravel()])


def user_numbers(table: pa.Table, users: "IdMap | None") -> Array:
    return users.numbers(table["user_id"]) if users else np.zeros(table.num_rows, np.int64)


def draw_order(table: pa.Table, keys: Array, group_by_user: bool) -> Array:
    """The order of the table's rows. A user's neighbouring rows may share the first one's lot."""
    if not group_by_user:
        return np.argsort(keys)
    rows = np.arange(table.num_rows)
    first = np.maximum.accumulate(np.where(starts_of_runs(table["user_id"]), rows, 0))
    return np.argsort(keys[rows - (rows - first) % MOST_KEPT_TOGETHER], kind="stable")


def draw_samples(
    table: pa.Table,
    numbers: Array,
    keys: Array,
    has_article: Array,
    drop_ratio: float,
    users: "IdMap | None" = None,
) -> Samples:
    """`keys` holds a hash of (seed, epoch, sample), the only source of chance here."""
    history, seen = fed_history(table, has_article)
    non_clicks = Ragged.from_arrow(table["non_clicks"])
    drawn = non_clicks.values[non_clicks.starts[:, None] + _draw_places(non_clicks.lengths, keys)]
    candidates = np.column_stack([table["click"].to_numpy(), drawn])
    kept, chance = (
        drop_clicks(seen, drop_ratio, keys),
        uniform(keys, _MODEL_DRAWS).astype(np.float32),
    )
    return Samples(numbers, history, seen, kept, candidates, user_numbers(table, users), chance)


def _draw_places(available: Array, keys: Array) -> Array:
    """Four places below `available`, distinct if there are that many (Floyd's algorithm)."""
    chance = uniform(keys[:, None], _NON_CLICK_DRAWS, np.arange(NON_CLICKS))
    distinct = np.zeros(chance.shape, np.int64)
    for draw in range(NON_CLICKS):
        top = available - NON_CLICKS + draw
        place = (chance[:, draw] * (top + 1)).astype(np.int64)
        distinct[:, draw] = np.where((distinct[:, :draw] == place[:, None]).any(1), top, place)
    with_replacement = (chance * available[:, None]).astype(np.int64)
    return np.where(available[:, None] >= NON_CLICKS, distinct, with_replacement)


def drop_clicks(seen: Array, drop_ratio: float, keys: Array) -> Array:
    """The student's mask: floor(P·n) of each history's n clicks go, uniformly at random."""
    if not drop_ratio:
        return seen
    clicks = seen.sum(1)
    # The nudge keeps floor(0.58 · 50) at 29, and the bound keeps one click whatever P is.
    dropped = np.minimum((drop_ratio * clicks + 1e-9).astype(np.int64), (clicks - 1).clip(0))
    lots = mix(mix(keys, _DROP_DRAWS)[:, None], np.arange(seen.shape[1]))
    lots[~seen] = np.iinfo(np.uint64).max
    lowest_kept = np.take_along_axis(np.sort(lots, axis=1), dropped[:, None], axis=1)
    kept: Array = seen & (lots >= lowest_kept)
    return kept
