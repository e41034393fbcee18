"""What an evaluation counts, whether its data is a dataset or a flat table.

Impressions are cut into *cells*, and sums are kept for each cell. Every evaluation has `Buckets`,
which go by history length. A `Segment` goes by a column's values.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.metrics import FEWEST_SHUFFLED_CLICKS, HEAVY_AND_COLD, PositionEffect, is_cold
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.results import Example
from bigfair.inputs.roles import places_of
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.manifest import EPOCH

HISTORY_EDGES = (0, 5, 10, 20, 50)
DAY, LOGGED_OUT = BUILT_IN = ("day", "logged_out")
UNKNOWN, POOLED = "(unknown)", "(other)"
MOST_VALUES = 500  # Each takes 100 KB of sums for each model.
FEWEST_IMPRESSIONS = 30
MOST_DISTINCT_VALUES = 100_000
NEVER = np.iinfo(np.int64).max
LATEST_CLICKS = 3  # of an example

_MOST_EDGES = 30
_EXAMPLES_OF_EACH = 2
# A report must not say whose an example is, but `forget` must find it. So it names a group of many.
_READER_GROUPS = 4096


# Impressions as the kernel takes them. Lists travel as bytes, which Spark moves far faster.
BASICS = pa.schema(
    {
        "user": pa.int64(),  # a hash, by which intervals resample
        "logged_out": pa.bool_(),
        "history_length": pa.int32(),
        "labels": pa.binary(),  # int8
        "positions": pa.binary(),  # int16; null or absent unless the plan allows for them
    }
)
# A selected checkpoint's impressions have these too. A table may lack the last two.
DETAILS = pa.schema(
    {
        "impression": pa.int64(),  # a hash
        "values": pa.binary(),  # int16: the number of its value in each of the plan's segments
        "example": pa.int8(),  # its number among the examples, or -1
        "news": pa.binary(),  # int32: each candidate's place in the plan's news
        "time": pa.int64(),
    }
)
SHOWN = pa.schema([*BASICS, *DETAILS])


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


@dataclass(frozen=True)
class CountingPlan:
    buckets: Buckets
    segments: Sequence[Segment]
    news_hashes: Array
    first_seen: Array  # when each article was published or first seen, in microseconds
    position_effect: PositionEffect | None = None
    scrolling: float = 1.0  # as `estimate_scrolling` finds it, if there is an effect


@dataclass(frozen=True)
class Scope:
    """The data that an evaluation is about."""

    data: str
    split: str | None
    days: tuple[date, date] | None  # the first and the last
    caveats: Sequence[str]  # on this data
    notes: Sequence[str]  # on the method
    plan: CountingPlan
    has_logged_out: bool  # Then the plan's last segment tells them apart, asked for or not.
    news_ids: pa.Array | pa.ChunkedArray
    titles: pa.Array | pa.ChunkedArray  # the id, for an article that has none
    examples: Sequence[Example]  # with no rankings yet
    metric: str = "auc"  # of the comparisons


@dataclass(frozen=True)
class ScoredBatch:
    source: int  # which table of scores; the first has details, and its users are counted
    shown: pa.Table
    scores: Array  # of all candidates, end to end


class ExampleChooser:
    """Draws a few impressions at random, before any score is seen."""

    def __init__(self, cold_threshold: int) -> None:
        self._cold_threshold = cold_threshold
        self.examples: list[Example] = []

    @property
    def has_enough(self) -> bool:
        return len(self.examples) == _EXAMPLES_OF_EACH * len(HEAVY_AND_COLD)

    def choose(self, shown: pa.Table) -> Iterator[tuple[int, int]]:
        """Each row of these `SHOWN` impressions that becomes an example, and its number."""
        labels = Ragged.from_bytes(shown["labels"], np.int8)
        clicks, lengths = (
            labels.where(labels.values > 0).lengths,
            shown["history_length"].to_numpy(),
        )
        usable = ~shown["logged_out"].to_numpy() & (clicks > 0) & (clicks < labels.lengths)
        lots, groups = shown["impression"].to_numpy(), reader_groups(shown["user"].to_numpy())
        for cold, bucket in enumerate(HEAVY_AND_COLD):
            rows = np.flatnonzero(usable & (is_cold(lengths, self._cold_threshold) == cold))
            wanted = _EXAMPLES_OF_EACH - sum(each.bucket == bucket for each in self.examples)
            for row in rows[
                np.argsort(lots[rows].view(np.uint64), kind="stable")[:wanted]
            ].tolist():
                sizes = {"history_length": lengths[row], "candidates": labels.lengths[row]}
                self.examples.append(Example(bucket=bucket, reader_group=groups[row], **sizes))
                yield row, len(self.examples) - 1


def reader_groups(user_hashes: Array) -> Array:
    """The group of each reader, from `hash_text` of their id."""
    return user_hashes.view(np.uint64) % _READER_GROUPS


def user_keys(users: pa.Array, impressions: pa.Array) -> Array:
    """Logged-out readers cannot be told apart, so each of their impressions is resampled alone."""
    return hash_text(pc.coalesce(users, pc.binary_join_element_wise("\n", impressions, "")))


def packed_values(numbers: Sequence[Array], impressions: int) -> pa.Array:
    """`values`, from an array for each segment."""
    flat = np.array(numbers, np.int16).T.ravel()
    return Ragged(flat, np.full(impressions, len(numbers))).to_bytes(np.int16)


def counts_by_value(texts: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    values, uses = pc.value_counts(texts.fill_null(UNKNOWN)).flatten()
    return dict(zip(values.to_pylist(), uses.to_pylist(), strict=True))


def logged_out_texts(logged_out: Array) -> pa.Array:
    return pc.if_else(logged_out, "true", "false")


def day_of(microseconds: int) -> date:
    return EPOCH + timedelta(int(microseconds) // MICROSECONDS_PER_DAY)


def day_texts(microseconds: Array) -> pa.Array:
    days = (microseconds // MICROSECONDS_PER_DAY).astype("datetime64[D]")
    return pa.array(days).cast(pa.string())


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


def notes_on(plan: CountingPlan, has_positions: bool) -> Iterator[str]:
    """How the page on which readers clicked biases any offline figure."""
    yield _on_position(plan, has_positions)
    for segment in plan.segments:
        if places_of(segment.name, ["arm", "variant"]):
            yield (
                f"By {segment.name}, these figures tell how well the scores order what was shown, "
                "not which arm got more clicks. `bigfair experiment` tells that."
            )


def _on_position(plan: CountingPlan, has_positions: bool) -> str:
    if not (effect := plan.position_effect):
        remedy = (
            "give --position-effect, or " if has_positions else "log each view's position, and "
        )
        return (
            "Readers click more near the top of a list, so these figures favour the model that made "
            f"the page. To allow for that, {remedy}shuffle some lists until they have "
            f"{FEWEST_SHUFFLED_CLICKS} clicks."
        )
    source = "as given"
    if effect.source == "shuffled":
        source = f"as estimated from {effect.clicks:,} clicks in shuffled lists"
    second, fifth = effect.at(np.array([2, 5]))
    return (
        "These figures allow for position: a click counts for more where few readers look. Position "
        f"2 gets {second:.0%} of the first's looks and position 5 gets {fifth:.0%}, {source}."
    )
