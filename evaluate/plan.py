"""What an evaluation counts, whether its data is a dataset or a flat table.

Sums are kept by *segment*: always by the range of history length, and also by any column's values.
Each value has two *cells*, one for its heavy impressions and then one for its cold ones.

Impressions travel as tables that are called `shown`. Lists are bytes, which Spark moves far faster:

    user, logged_out, history_length   `user` is a hash, by which intervals resample
    labels, positions                  int8 and int16. Without positions, clicks count plainly.

Those of a selected checkpoint have details too, of which a flat table may lack the last two:

    impression                         a hash
    each segment's `column`
    news, time                         int32 places in the plan's news, and microseconds
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.metrics import FEWEST_SHUFFLED_CLICKS, HEAVY_AND_COLD, PositionEffect, is_cold
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.results import Evaluation, Example
from bigfair.inputs.roles import places_of, segment_role
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.manifest import EPOCH

BUCKETS = {"overall": slice(None), "heavy": slice(0, None, 2), "cold": slice(1, None, 2)}  # cells
DAY, LOGGED_OUT = BUILT_IN = ("day", "logged_out")
UNKNOWN, POOLED = "(unknown)", "(other)"
MOST_VALUES = 500  # Each takes 100 KB of sums for each model.
FEWEST_IMPRESSIONS = 30
MOST_DISTINCT_VALUES = 100_000
NEVER = np.iinfo(np.int64).max

_EXAMPLES_OF_EACH, _LATEST_CLICKS = 2, 3
# A report must not say whose an example is, but `forget` must find it. So it names a group of many.
_READER_GROUPS = 4096


def cells_of(value: int) -> slice:
    return slice(2 * value, 2 * value + 2)


@dataclass(frozen=True)
class Segment:
    name: str
    column: str  # of `shown`
    values: Sequence[str]
    pooled_values: int = 0  # how many the last one stands for, if it is the pool
    crowded_out: int = 0  # those of them that are not rare

    @classmethod
    def of(cls, name: str, counts: Mapping[str, int]) -> "Segment":
        """From each value's impressions. Those that are rare, or past the most frequent, are pooled."""
        by_size = sorted(counts.keys() - {POOLED}, key=lambda value: (-counts[value], value))
        frequent = [value for value in by_size if counts[value] >= FEWEST_IMPRESSIONS]
        kept = sorted(frequent[:MOST_VALUES], key=_reading_order)
        column = segment_role(name)
        if len(counts) - len(kept) <= 1 or len(counts) == 2:  # A pool would only hide names.
            return cls(name, column, sorted(counts, key=_reading_order))
        pooled = len(counts) - len(kept)
        crowded_out = len(frequent) - len(kept)
        return cls(name, column, [*kept, POOLED], pooled, crowded_out)

    def numbers(self, shown: pa.Table) -> Array:
        """Each impression's place among the values."""
        places = pc.index_in(_texts(shown[self.column]), pa.array(self.values, pa.string()))
        numbers: Array = places.fill_null(len(self.values) - 1).to_numpy()
        return numbers


# A plan ends with this one if its data has logged-out impressions, whatever else is asked for.
BY_LOGIN = Segment(LOGGED_OUT, "logged_out", ("false", "true"))


@dataclass(frozen=True)
class CountingPlan:
    """Its segments are numbered from 1, and 0 stands for the ranges of history length."""

    cold_threshold: int
    history_edges: Sequence[int]  # the longest history of each range but the last
    segments: Sequence[Segment]
    news_hashes: Array
    first_seen: Array  # when each article was published or first seen, in microseconds
    examples: Sequence[int] = ()  # their `identities`
    position_effect: PositionEffect | None = None
    scrolling: float = 1.0  # as `estimate_scrolling` finds it, if there is an effect

    def values_in(self, segment: int) -> int:
        return len(self.segments[segment - 1].values) if segment else len(self.history_edges) + 1

    def cells(self, shown: pa.Table) -> Iterator[Array]:
        """Each impression's cell, for each segment that these have."""
        lengths = shown["history_length"].to_numpy()
        values = [np.searchsorted(self.history_edges, lengths)]
        if "impression" in shown.column_names:
            values += (segment.numbers(shown) for segment in self.segments)
        return (2 * each + is_cold(lengths, self.cold_threshold) for each in values)


@dataclass(frozen=True)
class Scope:
    """What a first look at the data finds, before any score is read."""

    plan: CountingPlan
    news: pa.Table  # each article's `news_id`, and its `title` or else that id
    about: (
        Evaluation  # with no runs yet, no rankings in its examples, and no notes among its caveats
    )


def draw_examples(
    batches: Iterable[pa.Table], cold_threshold: int, titles: pa.Array | pa.ChunkedArray
) -> dict[int, Example]:
    """A few impressions by their identity, drawn before any score is seen. They may have a `history`."""
    examples: dict[int, Example] = {}
    for shown in batches:
        labels = Ragged.from_bytes(shown["labels"], np.int8)
        lengths = shown["history_length"].to_numpy()
        lots = shown["impression"].to_numpy()
        usable = can_be_measured(labels) & ~shown["logged_out"].to_numpy()
        for cold, bucket in enumerate(HEAVY_AND_COLD):
            rows = np.flatnonzero(usable & (is_cold(lengths, cold_threshold) == cold))
            wanted = _EXAMPLES_OF_EACH - sum(each.bucket == bucket for each in examples.values())
            for row in rows[np.argsort(lots[rows].view(np.uint64), kind="stable")[:wanted]]:
                history = shown["history"][row].as_py() if "history" in shown.column_names else []
                examples[int(identities(shown)[row])] = Example(
                    bucket=bucket,
                    history_length=lengths[row],
                    latest_clicks=[titles[news].as_py() for news in history[::-1][:_LATEST_CLICKS]],
                    candidates=labels.lengths[row],
                    reader_group=reader_groups(shown["user"].to_numpy())[row],
                )
        if len(examples) == _EXAMPLES_OF_EACH * len(HEAVY_AND_COLD):
            break
    return examples


def identities(shown: pa.Table) -> Array:
    """A hash for each impression. An id alone may stand for several."""
    names = [name for name in ("impression", "user", "time") if name in shown.column_names]
    return mix(*(shown[name].to_numpy() for name in names))


def can_be_measured(labels: Ragged) -> Array:
    clicks = labels.where(labels.values > 0).lengths
    has_both: Array = (clicks > 0) & (clicks < labels.lengths)
    return has_both


def reader_groups(user_hashes: Array) -> Array:
    """The group of each reader, from `hash_text` of their id."""
    return user_hashes.view(np.uint64) % _READER_GROUPS


def user_keys(users: pa.Array, impressions: pa.Array) -> Array:
    """Logged-out readers cannot be told apart, so each of their impressions is resampled alone."""
    return hash_text(pc.coalesce(users, pc.binary_join_element_wise("\n", impressions, "")))


def counts_by_value(column: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    values, uses = pc.value_counts(_texts(column)).flatten()
    return dict(zip(values.to_pylist(), uses.to_pylist(), strict=True))


def _texts(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return column.cast(pa.string()).fill_null(UNKNOWN)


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
