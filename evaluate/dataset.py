"""A dataset's split as the kernel takes it, and the scores that lie beside its impressions."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.metrics import LAST_POSITION, UNKNOWN_POSITION, estimate_scrolling, pair_counts
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.plan import (
    BASICS,
    BUILT_IN,
    DAY,
    LATEST_CLICKS,
    LOGGED_OUT,
    NEVER,
    SHOWN,
    Buckets,
    CountingPlan,
    ExampleChooser,
    Scope,
    Segment,
    counts_by_value,
    logged_out_texts,
    notes_on,
    packed_values,
    refuse_too_many_values,
    user_keys,
)
from bigfair.evaluate.results import Example
from bigfair.inputs.roles import places_of, suggestion
from bigfair.signals.definitions import stored_signals
from bigfair.store import Dataset, tables
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.scores import RowGroup, RowGroupIndex, ScoreTable, row_groups

IDENTIFIED = SHOWN.append(pa.field("impression_id", pa.string()))

# Some impressions and their scores, which a task reads by calling it.
Piece = Callable[[], Iterator[tuple[pa.Table, Array]]]

_BASIC_COLUMNS = ["impression_id", "user_id", "history_length", "labels"]
_GROUPS_SEARCHED_FOR_EXAMPLES = 20


@dataclass(frozen=True)
class SegmentColumn:
    """Where a dataset has a segment's values."""

    name: str
    is_built_in: bool

    @classmethod
    def find(cls, asked: str, dataset: Dataset) -> "SegmentColumn":
        kept = dataset.manifest.segments
        for names in (kept, BUILT_IN):
            if places := places_of(asked, names):
                return cls(names[places[0]], is_built_in=names is BUILT_IN)
        known = [*kept, *BUILT_IN]
        raise InputError(
            f"--by {asked}: {dataset.location} has no such segment.{suggestion(asked, known)} "
            f"It has: {', '.join(known)}.\nTo keep a column of the log, run `bigfair etl events` or "
            "`etl ebnerd` with --segment, and name the dataset here with --dataset."
        )

    def texts(self, group: RowGroup) -> pa.Array | pa.ChunkedArray:
        if not self.is_built_in:
            return group.segments([self.name])[self.name]
        if self.name == DAY:
            return pa.repeat(str(group.part.day), group.rows)
        return logged_out_texts(group.read(["user_id"])["user_id"].is_null().to_numpy())


@dataclass(frozen=True)
class SplitReader:
    name: str
    groups: Sequence[RowGroup]
    segments: Sequence[tuple[SegmentColumn, Segment]]
    examples: dict[tuple[str, int, int], int]  # their numbers, by file, row group and row
    reads_positions: bool

    def identified(self, group: RowGroup) -> pa.Table:
        rows = group.read([*_BASIC_COLUMNS, "candidates", "time"])
        numbers = [segment.numbers(column.texts(group)) for column, segment in self.segments]
        positions = _positions_in(group) if self.reads_positions else None
        examples = np.full(group.rows, -1, np.int8)
        for (file, number, row), example in self.examples.items():
            if (file, number) == (group.part.impressions.path, group.number):
                examples[row] = example
        details = {
            "impression": hash_text(rows["impression_id"]).view(np.int64),
            "values": packed_values(numbers, group.rows),
            "example": examples,
            "news": Ragged.from_arrow(rows["candidates"]).to_bytes(np.int32),
            "time": rows["time"].cast(pa.int64()),
            "impression_id": rows["impression_id"],
        }
        return pa.table(_basics_of(rows, positions) | details, IDENTIFIED)

    def draw_examples(self, cold_threshold: int, titles: pa.ChunkedArray) -> list[Example]:
        """`identified` marks them from then on."""
        chooser = ExampleChooser(cold_threshold)
        drawn = np.argsort(mix(np.arange(len(self.groups))))[:_GROUPS_SEARCHED_FOR_EXAMPLES]
        for group in (self.groups[number] for number in drawn if not chooser.has_enough):
            histories = group.read(["history"])["history"]
            for row, number in chooser.choose(self.identified(group)):
                self.examples[group.part.impressions.path, group.number, row] = number
                latest = histories[row].as_py()[::-1][:LATEST_CLICKS]
                chooser.examples[number].latest_clicks = [titles[n].as_py() for n in latest]
        return chooser.examples


@dataclass(frozen=True)
class DatasetSurvey:
    """A first look at a dataset: the values that its segments have, and its articles' ages."""

    dataset: Dataset
    options: MeasureOptions
    buckets: Buckets
    columns: Sequence[tuple[str, SegmentColumn]]  # each with the name that it was asked for by
    has_positions: bool

    @classmethod
    def of(cls, dataset: Dataset, options: MeasureOptions) -> "DatasetSurvey":
        """Refuses, before any work, what the dataset cannot answer."""
        buckets = Buckets.of(options, dataset.manifest.cold_threshold)
        dataset.require_labels(options.split)
        columns = [(name, SegmentColumn.find(name, dataset)) for name in options.segments]
        parts = dataset.parts(options.split)
        if any(part.anonymous_impressions for part in parts):
            columns.append((LOGGED_OUT, SegmentColumn(LOGGED_OUT, is_built_in=True)))
        has_positions = any(part.positions for part in parts)
        if options.effect_override and not has_positions:
            raise InputError(
                f"--position-effect: the {options.split} split of {dataset.location} has no "
                "positions.\nBuild it with `bigfair etl events --column position=NAME`, and name "
                "it here with --dataset."
            )
        return cls(dataset, options, buckets, columns, has_positions)

    @property
    def impressions(self) -> int:
        """How many it reads."""
        return sum(part.impressions.rows for part in self.dataset.manifest.parts)

    def run(self, gather: Callable[..., list["_Seen"]]) -> tuple[Scope, SplitReader]:
        """`gather` is that of the workers."""
        dataset, split, columns = self.dataset, self.options.split, self.columns
        days = [part.day for part in dataset.parts(split)]
        effect = self.options.effect_override or dataset.manifest.position_effect
        effect = effect if self.has_positions else None
        news = dataset.read_news(["news_id", "title", "published"])
        shown_so_far = [part for part in dataset.manifest.parts if part.day <= max(days)]
        look = partial(_look_at, split, columns, len(news), effect is not None)
        found = gather(row_groups(dataset.location, shown_so_far), look)

        first_views, segments = np.full(len(news), NEVER), []
        for seen in found:
            np.minimum.at(first_views, seen.news, seen.first_views)
        for place, (name, column) in enumerate(columns):
            counts = sum((seen.values[place] for seen in found), Counter[str]())
            refuse_too_many_values(name, len(counts))
            segments.append((column, Segment.of(name, counts)))
        plan = CountingPlan(
            self.buckets,
            [segment for _, segment in segments],
            hash_text(news["news_id"]),
            pc.coalesce(news["published"].cast(pa.int64()), pa.array(first_views)).to_numpy(),
            effect,
            estimate_scrolling(np.sum([seen.pairs for seen in found], 0), effect)
            if effect
            else 1.0,
        )
        groups = row_groups(dataset.location, dataset.parts(split))
        name = f"the {split} split of {dataset.location}"
        reader = SplitReader(name, groups, segments, {}, reads_positions=effect is not None)
        titles = pc.coalesce(news["title"], news["news_id"])
        scope = Scope(
            data=str(dataset.location),
            split=split,
            days=(min(days), max(days)),
            caveats=dataset.manifest.caveats,
            notes=list(notes_on(plan, self.has_positions)),
            plan=plan,
            has_logged_out=len(columns) > len(self.options.segments),
            news_ids=news["news_id"],
            titles=titles,
            examples=reader.draw_examples(self.buckets.cold_threshold, titles),
            metric=self.options.metric,
        )
        return scope, reader


class _Seen(NamedTuple):
    """What one task of a survey found."""

    values: list[Counter[str]]  # for each segment, the impressions of each value
    news: Array
    first_views: Array
    pairs: Array  # `pair_counts`


def _look_at(
    split: str,
    columns: Sequence[tuple[str, SegmentColumn]],
    articles: int,
    counts_pairs: bool,
    groups: Iterator[RowGroup],
) -> _Seen:
    first_views, values = np.full(articles, NEVER), [Counter[str]() for _ in columns]
    pairs = np.zeros((3, LAST_POSITION, LAST_POSITION), np.int64)
    for group in groups:
        if group.part.shown:
            rows = group.read(["time", "candidates"])
            news = Ragged.from_arrow(rows["candidates"])
            times = np.repeat(rows["time"].cast(pa.int64()).to_numpy(), news.lengths)
            np.minimum.at(first_views, news.values, times)
        if group.part.split == split:
            if counts_pairs:
                labels = Ragged.from_arrow(group.read(["labels"])["labels"])
                pairs += pair_counts(_positions_in(group), labels.values > 0)
            for (name, column), counts in zip(columns, values, strict=True):
                counts.update(counts_by_value(column.texts(group)))
                refuse_too_many_values(name, len(counts))
    seen = np.flatnonzero(first_views < NEVER)
    return _Seen(values, seen, first_views[seen], pairs)


def stored_scores(table: ScoreTable, forgotten: Sequence[Forgotten]) -> list[Piece]:
    """They hold all that plain metrics need, so the dataset is not read."""

    def read(file: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        if len(scored := without_forgotten(table.read_file(file), forgotten)):
            yield pa.table(_basics_of(scored), BASICS), Ragged.from_arrow(scored["scores"]).values

    return [partial(read, file) for file in table.files()]


def joined_scores(
    table: ScoreTable, index: RowGroupIndex, split: SplitReader | None = None
) -> list[Piece]:
    """With their positions from the dataset. With a `split`, also segments, articles and times."""

    def read(file: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        for group, rows, scored in index.split_up(table.read_file(file), table.location):
            if split:
                shown = split.identified(group).select(SHOWN.names).take(rows)
            else:
                shown = pa.table(_basics_of(scored, _positions_in(group).take(rows)), BASICS)
            yield shown, Ragged.from_arrow(scored["scores"]).values

    return [partial(read, file) for file in table.files()]


def popularity_scores(split: SplitReader) -> list[Piece]:
    """Each candidate's recent click rate: the baseline that knows no reader."""

    def read(group: RowGroup) -> Iterator[tuple[pa.Table, Array]]:
        assert group.part.signals
        stored = tables.read_group(group.root, group.part.signals, group.number, ["signals"])
        positions = _positions_in(group) if split.reads_positions else None
        shown = pa.table(_basics_of(group.read(_BASIC_COLUMNS), positions), BASICS)
        yield shown, stored_signals(stored, [])["click rate"].astype(np.float32)

    return [partial(read, group) for group in split.groups]


def _basics_of(impressions: pa.Table, positions: Ragged | None = None) -> dict[str, object]:
    """`BASICS` of stored impressions or scores."""
    users = user_keys(impressions["user_id"], impressions["impression_id"])
    return {
        "user": users.view(np.int64),
        "logged_out": impressions["user_id"].is_null(),
        "history_length": impressions["history_length"],
        "labels": Ragged.from_arrow(impressions["labels"]).to_bytes(np.int8),
        "positions": pa.nulls(len(impressions), pa.binary())
        if positions is None
        else positions.to_bytes(np.int16),
    }


def _positions_in(group: RowGroup) -> Ragged:
    """They are unknown on a day whose log lacked them."""
    if (positions := group.positions()) is not None:
        return positions
    lengths = Ragged.from_arrow(group.read(["labels"])["labels"]).lengths
    return Ragged(np.full(lengths.sum(), UNKNOWN_POSITION), lengths)
