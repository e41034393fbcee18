"""Logs whose every row is a click: the non-clicks that are drawn for them, and a watch for labels.

Non-clicks are drawn once, from the articles that somebody clicked earlier that day or in the seven
days before. None is drawn from the reader's history. So a click that is in it, a re-read, would be
the only such candidate, and heavy readers would seem easier to serve. A re-read gets no non-clicks:
it stays in the history and the counts, and is neither trained on nor measured.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix, uniform
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array, Ragged
from bigfair.core.spark import map_and_collect
from bigfair.etl.parts import Impressions, day_of, runs
from bigfair.inputs.roles import other_column, words_of
from bigfair.inputs.rows import Rows, names_of, parse_flag
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.documents import Record
from bigfair.store.location import Location
from bigfair.store.manifest import DAYS_IN_A_PACK, Batch
from bigfair.store.tables import DataFile, read_table

CURRENT_DAYS = 7
NON_CLICKS = 20
CAVEAT = (
    "The log held clicks only, so its candidates were sampled: each click stands among up to "
    f"{NON_CLICKS} articles that were current then. Do not compare such AUC with that of real impressions."
)
REREADS = "clicks that were re-reads, and so are neither trained on nor measured"

_DAYS_IN_A_TASK = 4 * DAYS_IN_A_PACK  # enough for a pack even if most of them are empty
_DRAWS = 4 * NON_CLICKS  # since draws repeat, and some are the user's own clicks

Values = frozenset[str | None]  # some of a column's, in lower case

_MOST_VALUES = 50
_NAMES_OF_LABELS = {"click", "clicks", "isclick", "isclicked", "wasclicked", "label"}
_CLICK_WORDS = {"click", "clicks", "clicked", "tap", "tapped"}
_LABEL_WORDS = _CLICK_WORDS | {"label", "target", "y", "read", "opened", "engaged", "converted"}
_LABEL_WORDS |= {"response", "outcome", "relevant", "relevance", "reward", "positive", "feedback"}
_COUNT_WORDS = {"clicks", "count", "num", "n"}
_TIME_WORDS = {"time", "timestamp", "ts", "at", "date"}
_EVENT_WORDS = {"event", "evt", "action", "behavior", "behaviour", "interaction", "activity"}
_TYPE_WORDS = {"type", "name", "kind", "code"}
_IMPRESSION = re.compile(r"(\w+[ _-])?(impression|impr?|exposure|expose|shown|in_?view)s?")
_VIEW = re.compile(r"view|show|display|seen|render")
_CLICK = re.compile(r"click|tap|open|read|select")


class _CurrentNews(Record):
    day: int
    file: DataFile


def write_current_news(clicks: DataFrame, location: Location) -> dict[int, DataFile]:
    """For each day, a table of the articles clicked on it, in the order of their first clicks."""

    def write(batches: Iterator[pa.Table]) -> list[_CurrentNews]:
        if not (some := list(batches)):
            return []
        whole = pa.concat_tables(some)
        news = Ragged.from_bytes(whole["history"], np.int32).values
        table, batch = pa.table({"news_index": news, "time": whole["time"]}), Batch(location)
        days = []
        for start, end in runs(whole["day"]):
            file = batch.add("ingestion/current", table[start:end])
            days.append(_CurrentNews(day=whole["day"][start].as_py(), file=file))
        return batch.write(days)

    articles = clicks.groupBy(day_of("time").alias("day"), "history", "id_order")
    days = (
        articles.agg(F.min("time").alias("time"))
        .repartition(F.floor(F.col("day") / _DAYS_IN_A_TASK))
        .sortWithinPartitions("time", "id_order")
    )
    return {each.day: each.file for each in map_and_collect(days, write, _CurrentNews)}


@dataclass
class NonClickSampler:
    location: Location
    current_news: Mapping[int, DataFile]
    seed: int
    _pools: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def impressions(self, instants: pa.Table) -> Impressions:
        """One impression for each click. A row holds a user's clicks at one instant."""
        clicks = Ragged.from_bytes(instants["candidates"], np.int32)
        past = Ragged.from_bytes(instants["history"], np.int32)
        rows = instants.drop_columns(["waits", "positions", "shuffled"]).take(clicks.rows)
        numbers = pa.array(clicks.places + 1).cast(pa.string())
        numbered = pc.binary_join_element_wise(rows["impression_id"], numbers, "#")
        ids = pc.if_else(clicks.lengths[clicks.rows] > 1, numbered, rows["impression_id"])
        rows = rows.set_column(rows.column_names.index("impression_id"), "impression_id", ids)

        keys = mix(self.seed, hash_text(ids), rows["time"].to_numpy())
        drawn = self._draw(rows["time"].to_numpy(), keys)
        now = _pairs(clicks.rows, clicks.values)
        earlier = _pairs(past.rows, past.values)
        own = np.append(now, earlier)
        is_reread = np.isin(now, earlier)
        drawn = drawn.where(~np.isin(_pairs(clicks.rows[drawn.rows], drawn.values), own))
        drawn = drawn.where((drawn.places < NON_CLICKS) & ~is_reread[drawn.rows])

        # The click goes in a random place, or the order alone would give it away.
        at = drawn.starts + (uniform(keys) * (drawn.lengths + 1)).astype(np.int64)
        candidates = Ragged(np.insert(drawn.values, at, clicks.values), drawn.lengths + 1)
        labels = Ragged(np.insert(np.zeros(len(drawn.values), np.int8), at, 1), candidates.lengths)
        return rows, past.take(clicks.rows), candidates, labels.to_arrow()

    def _draw(self, times: Array, keys: Array) -> Ragged:
        """Distinct articles for each time, all of them clicked strictly before it."""
        days = times // MICROSECONDS_PER_DAY
        news, available = np.empty((len(times), _DRAWS), np.int32), np.empty(len(times), np.int64)
        for own in itertools.starmap(slice, runs(pa.array(days))):
            pool, current_from = self._pool(int(days[own.start]))
            available[own] = np.searchsorted(current_from, times[own])
            places = uniform(keys[own, None], np.arange(_DRAWS)) * available[own, None]
            news[own] = pool[places.astype(np.int64)]
        drawn = Ragged(news.ravel(), np.full(len(times), _DRAWS))
        first = np.zeros(len(drawn.values), bool)
        first[np.unique(_pairs(drawn.rows, drawn.values), return_index=True)[1]] = True
        return drawn.where(first & (available > 0)[drawn.rows])

    def _pool(self, day: int) -> tuple[Array, Array]:
        if day not in self._pools:
            days = [d for d in range(day - CURRENT_DAYS, day + 1) if d in self.current_news]
            seen = pa.concat_tables(read_table(self.location, self.current_news[d]) for d in days)
            news, times = (column.to_numpy() for column in seen.columns)
            first = np.sort(np.unique(news, return_index=True)[1])
            self._pools = {day: (news[first], times[first])}
        return self._pools[day]


def _pairs(rows: Array, news: Array) -> Array:
    pairs: Array = (rows.astype(np.int64) << 32) + news
    return pairs


class LabelWatch:
    """It refuses a table with no `clicked`, if another column seems to tell clicks from views.

    A log's first rows may be all clicks and its other files not, so every batch is checked.
    """

    def __init__(self, head: Rows) -> None:
        self._first_values: dict[str, Values] = {}
        for name in _other_names(head):
            values = _values(head, name)
            _refuse_if_telling(head.file, name, values)
            if _are_flags(values) and _varies_within_impressions(head, name):
                raise _labels(head.file, name)
            text = " ".join(filter(None, values))
            is_one_type = len(values) == 1 and (_VIEW.search(text) or _CLICK.search(text))
            if is_one_type or _has_telling_name(name):
                self._first_values[name] = values

    def watches(self, name: str) -> bool:
        return name in self._first_values or _has_telling_name(name)

    def check(self, rows: Rows) -> None:
        for name in filter(self.watches, _other_names(rows)):
            values = self._first_values.get(name, frozenset()) | _values(rows, name)
            _refuse_if_telling(rows.file, name, values)


def _other_names(rows: Rows) -> list[str]:
    return [name for name in rows.names if other_column(name) in rows]


def _has_telling_name(name: str) -> bool:
    bare = name.partition(":")[0]
    words = set(words_of(bare))
    return bool(words & _LABEL_WORDS or plain_name(bare) in _NAMES_OF_LABELS or _names_types(words))


def _names_types(words: set[str]) -> bool:
    is_bare = words <= _EVENT_WORDS | {"user"}
    return bool(words & _EVENT_WORDS and (words & _TYPE_WORDS or is_bare))


def _values(rows: Rows, name: str) -> Values:
    with suppress(InputError):  # A list or a struct is no label.
        column = names_of(rows, other_column(name)).filter(rows.reasons.is_null())
        some = pc.unique(pc.utf8_lower(column.drop_null()))[: _MOST_VALUES + 1].to_pylist()
        return frozenset([*some, None] if column.null_count else some)
    return frozenset()


def _refuse_if_telling(file: str, name: str, values: Values) -> None:
    bare = name.partition(":")[0]  # without RecBole's type
    if _looks_like_labels(bare, values):
        raise _labels(file, name)
    if _looks_like_event_types(bare, present := sorted(filter(None, values))):
        raise InputError(
            f"{file}: {name} looks like the type of each event ({', '.join(present)[:200]}), but "
            f"every row would count as a click.\nSay what its values mean: --column event={bare} "
            "--view-event VALUE --click-event VALUE. Without --view-event, the log is one of "
            "clicks only."
        )


def _looks_like_labels(name: str, values: Values) -> bool:
    words, present = set(words_of(name)), list(filter(None, values))
    has_non_clicks = None in values or not all(map(parse_flag, present))
    if plain_name(name) in _NAMES_OF_LABELS:
        return has_non_clicks
    if words & _CLICK_WORDS and words & _TIME_WORDS:
        return bool(present) and None in values
    if words & _CLICK_WORDS and words & _COUNT_WORDS:
        return any(parse_flag(value) is False for value in present)
    return bool(words & _LABEL_WORDS) and _are_flags(values) and has_non_clicks


def _are_flags(values: Values) -> bool:
    present = list(filter(None, values))
    return 0 < len(present) <= 2 and all(v == "-1" or parse_flag(v) is not None for v in present)


def _looks_like_event_types(name: str, values: list[str]) -> bool:
    words, few = set(words_of(name)), len(values) <= _MOST_VALUES
    if _names_types(words) and len(values) > 1 and (few or words & _TYPE_WORDS):
        return True
    short = [value for value in values if few and len(value) <= 30 and "/" not in value]
    views = {value for value in short if _VIEW.search(value)}
    clicks = {value for value in short if _CLICK.search(value)}
    are_most = 2 * len(views | clicks) >= len(values)
    return any(map(_IMPRESSION.fullmatch, short)) or bool(views and clicks - views and are_most)


def _varies_within_impressions(rows: Rows, name: str) -> bool:
    """As a label does, whatever its name, and a flag of the user or the device does not."""
    keys = ["user_id", "impression_id" if "impression_id" in rows else "time"]
    flags = names_of(rows, other_column(name)).fill_null("")
    table = pa.table({role: names_of(rows, role) for role in keys} | {"flag": flags})
    groups = table.group_by(keys).aggregate([("flag", "count_distinct"), ("flag", "count")])
    mixed = groups.filter(pc.field("flag_count_distinct") > 1)["flag_count"]
    return bool(4 * pc.sum(mixed, min_count=0).as_py() > len(rows))


def _labels(file: str, name: str) -> InputError:
    bare = name.partition(":")[0]
    return InputError(
        f"{file} has a column {name} that looks like labels, but none for the role clicked, so "
        f"every row would count as a click.\nAdd --column clicked={bare}. If all rows are clicks, "
        f"drop that column, or give --column event={bare} and a --click-event for each of its values."
    )
