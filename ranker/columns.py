"""The table that trees read: a row for each candidate, and columns that are made of signals."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.signals.definitions import (
    DERIVED,
    LIST,
    POPULARITY,
    Signal,
    counted_signals,
    value_of,
)
from bigfair.signals.facts import PAGE, Lists, Past
from bigfair.signals.totals import ON_ARTICLE_PAGES, audience_of
from bigfair.store.ranker import Vocabulary


@dataclass(frozen=True)
class Column:
    signal: Signal[Lists]
    is_centred: bool = False  # less its mean over the list

    @property
    def name(self) -> str:
        return f"{self.signal.name}, within the list" if self.is_centred else self.signal.name

    @property
    def group(self) -> str:
        return LIST if self.is_centred and self.signal.group == POPULARITY else self.signal.group


def counted_in(vocabulary: Vocabulary) -> list[Signal[Past]]:
    signals = counted_signals((PAGE, *vocabulary.context), vocabulary.is_sampled)
    return [signal for signal in signals if signal.name in vocabulary.counted]


def columns_of(vocabulary: Vocabulary) -> list[Column]:
    signals = [
        *map(_as_counted, counted_in(vocabulary)),
        *(each for each in DERIVED if each.survives_sampling or not vocabulary.is_sampled),
        *map(value_of, vocabulary.context),
    ]
    centred = [Column(signal, is_centred=True) for signal in signals if signal.in_list]
    return [*map(Column, signals), *centred]


def columns_named(names: Sequence[str], vocabulary: Vocabulary) -> list[Column]:
    known = {column.name: column for column in columns_of(vocabulary)}
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the ranker reads a signal, {unknown[0]!r}, that needs a newer bigfair.")
    return [known[name] for name in names]


def _as_counted(signal: Signal[Past]) -> Signal[Lists]:
    def look_up(lists: Lists) -> Array:
        return lists.counted.get(signal.name, np.array(np.nan))

    return Signal(signal.name, signal.group, look_up, signal.needs, signal.in_list)


def table_of(columns: Sequence[Column], lists: Lists) -> Array:
    """[candidates, columns]"""
    table = np.empty((len(columns), len(lists.shown.values)), np.float32)
    for row, column in zip(table, columns, strict=True):
        row[:] = column.signal.of(lists)
    centred = [place for place, column in enumerate(columns) if column.is_centred]
    filled = lists.shown.lengths > 0
    starts, lengths = lists.shown.starts[filled], lists.shown.lengths[filled]
    # Doubles add half-precision values exactly, so the order of the candidates cannot matter.
    values = table[centred].astype(np.float64)
    means = np.add.reduceat(values, starts, axis=1) / lengths
    table[centred] = values - means.repeat(lengths, axis=1)
    return table.T


def numbers_of(values: Sequence[str | None], known: Sequence[str]) -> Array:
    """Each value's place among the known ones, or NaN."""
    places = {value: place for place, value in enumerate(known)}
    return np.array([places.get(value or "", np.nan) for value in values], np.float32)


def audiences_of(vocabulary: Vocabulary) -> list[int]:
    """Those whose counts it reads, besides everyone's."""
    values = ((name, value) for name, own in vocabulary.context.items() for value in own)
    return [ON_ARTICLE_PAGES, *itertools.starmap(audience_of, values)]
