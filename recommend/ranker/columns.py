"""What trees learn from: a row for each candidate, columns that are made of signals, and labels.

In a list that was shown, the logarithm of each candidate's chance of a look is added to its score
while learning, so that scores need explain only the rest. A pool's other articles were never shown
and have no position. There, a click is weighted by the inverse of its own chance.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array, Ragged
from bigfair.signals.definitions import (
    DERIVED,
    IN_POOL,
    LIST,
    POPULARITY,
    Signal,
    counted_signals,
    value_of,
)
from bigfair.signals.facts import PAGE, CountFeatures, Lists, PoolFeatures
from bigfair.signals.totals import IN_OUR_LISTS, ON_ARTICLE_PAGES, audience_of
from bigfair.store.run import Vocabulary

_ROOM_OF_A_LIST = 128  # No signal that is compared within its list lies 64 from zero.

# A sample has one of these columns, if the effect of position is known.
LOOKS, WEIGHT = "looks", "weight"


@dataclass(frozen=True)
class Column:
    signal: Signal[Lists]
    compared: str | None = None  # with the rest of its list, by one of `_COMPARISONS`

    @property
    def name(self) -> str:
        return f"{self.signal.name}, {self.compared}" if self.compared else self.signal.name

    @property
    def group(self) -> str:
        return LIST if self.compared and self.signal.group == POPULARITY else self.signal.group


def counted_in(vocabulary: Vocabulary) -> list[Signal[CountFeatures]]:
    signals = counted_signals((PAGE, *vocabulary.context), vocabulary.is_sampled)
    return [signal for signal in signals if signal.name in vocabulary.counted]


def columns_of(vocabulary: Vocabulary) -> list[Column]:
    signals = [
        *map(_as_counted, counted_in(vocabulary)),
        *(each for each in DERIVED if each.survives_sampling or not vocabulary.is_sampled),
        *map(value_of, vocabulary.context),
    ]
    compared = [Column(each, how) for how in _COMPARISONS for each in signals if each.in_list]
    return [*map(Column, signals), *compared]


def pool_columns_of(vocabulary: Vocabulary) -> list[Column]:
    """None of them depends on what else is in the pool, so a filter changes no score."""
    standing = (each for each in IN_POOL if each.survives_sampling or not vocabulary.is_sampled)
    alone = (each for each in columns_of(vocabulary) if not each.compared and each.group != LIST)
    return [*alone, *(Column(_as_counted(signal)) for signal in standing)]


def columns_named(names: Sequence[str], vocabulary: Vocabulary) -> list[Column]:
    known = {
        column.name: column for column in (*columns_of(vocabulary), *pool_columns_of(vocabulary))
    }
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the ranker reads a signal, {unknown[0]!r}, that needs a newer bigfair.")
    return [known[name] for name in names]


def _as_counted(signal: Signal[CountFeatures] | Signal[PoolFeatures]) -> Signal[Lists]:
    def look_up(lists: Lists) -> Array:
        return lists.counted.get(signal.name, np.array(np.nan))

    return Signal(signal.name, signal.group, look_up, signal.needs, signal.in_list)


def table_of(columns: Sequence[Column], lists: Lists) -> Array:
    """[candidates, columns]"""
    table = np.empty((len(columns), len(lists.shown.values)), np.float32)
    values: dict[str, Array] = {}
    for row, signal in zip(table, (column.signal for column in columns), strict=True):
        if signal.name not in values:
            values[signal.name] = signal.of(lists)
        row[:] = values[signal.name]
    for how, compare in _COMPARISONS.items():
        places = [place for place, column in enumerate(columns) if column.compared == how]
        table[places] = compare(table[places].astype(np.float64), lists.shown)
    return table.T


def _less_the_mean(values: Array, shown: Ragged) -> Array:
    """The mean skips NaN. Doubles add them exactly, so the candidates' order cannot matter."""
    starts, lengths = (each[shown.lengths > 0] for each in (shown.starts, shown.lengths))
    known = ~np.isnan(values)
    sums, counts = (
        np.add.reduceat(each, starts, 1, float) for each in (np.where(known, values, 0), known)
    )
    means = sums / counts.clip(1)
    centred: Array = values - means.repeat(lengths, axis=1)
    return centred


def _place(values: Array, shown: Ragged) -> Array:
    """0 for the highest of its list. Tied ones share their mean place."""
    missing = np.isnan(values)
    keys = _ROOM_OF_A_LIST * shown.rows - np.where(missing, -_ROOM_OF_A_LIST / 2, values)
    order = keys.argsort(axis=1)
    in_order = np.take_along_axis(keys, order, axis=1)
    begins_a_tie = np.ones(keys.shape, bool)
    begins_a_tie[:, 1:] = in_order[:, 1:] != in_order[:, :-1]
    firsts = np.flatnonzero(begins_a_tie)
    sizes = np.diff(firsts, append=keys.size)
    means = (firsts % max(keys.shape[1], 1) + (sizes - 1) / 2).repeat(sizes).reshape(keys.shape)
    places = np.empty_like(keys)
    np.put_along_axis(places, order, means, axis=1)
    return np.where(missing, np.nan, places - shown.starts[shown.rows])


# Each takes [signals, candidates].
_COMPARISONS = {"less the list's mean": _less_the_mean, "place in the list": _place}


def numbers_of(values: Sequence[str | None], known: Sequence[str]) -> Array:
    """Each value's place among the known ones, or NaN."""
    places = {value: place for place, value in enumerate(known)}
    return np.array([places.get(value or "", np.nan) for value in values], np.float32)


def audiences_of(vocabulary: Vocabulary) -> list[int]:
    """The audiences whose counts a ranker reads, besides the counts of all readers."""
    values = ((name, value) for name, own in vocabulary.context.items() for value in own)
    return [ON_ARTICLE_PAGES, IN_OUR_LISTS, *itertools.starmap(audience_of, values)]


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
