"""A dataset's split as the kernel takes it, and the scores that lie beside its impressions."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.metrics import LAST_POSITION, UNKNOWN_POSITION, estimate_scrolling, pair_counts
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate import plan
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.plan import BUILT_IN, BY_LOGIN, DAY, NEVER, CountingPlan, Scope, Segment
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.workers import Workers
from bigfair.inputs.roles import places_of, segment_role, suggestion
from bigfair.signals.definitions import stored_signals
from bigfair.store import Dataset, tables
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.scores import RowGroup, RowGroupIndex, ScoreTable, row_groups

# Some impressions and their scores, which a task reads by calling it.
Piece = Callable[[], Iterator[tuple[pa.Table, Array]]]

_BASIC_COLUMNS = ["impression_id", "user_id", "history_length", "labels"]
_GROUPS_SEARCHED_FOR_EXAMPLES = 20


class DatasetSplit:
    """Making one refuses, before any work, what the dataset cannot answer."""

    def __init__(self, dataset: Dataset, options: MeasureOptions) -> None:
        dataset.require_labels(options.split)
        self.dataset, self.name, self._parts = dataset, options.split, dataset.parts(options.split)
        self.groups = row_groups(dataset.location, self._parts)
        self.impressions = sum(group.rows for group in self.groups)
        self._segments = {name: _segment_called(name, dataset) for name in options.segments}
        self._has_positions = any(part.positions for part in self._parts)
        if options.effect_override and not self._has_positions:
            raise InputError(
                f"--position-effect: {self} has no positions.\nBuild it with `bigfair etl events "
                "--column position=NAME`, and name it here with --dataset."
            )
        effect = options.effect_override or dataset.manifest.position_effect
        self.position_effect = effect if self._has_positions else None

    def __str__(self) -> str:
        return f"the {self.name} split of {self.dataset.location}"

    def shown(self, group: RowGroup) -> pa.Table:
        """With details, and with each `impression_id`."""
        rows = group.read([*_BASIC_COLUMNS, "candidates", "time"])
        details = {
            "impression_id": rows["impression_id"],
            "impression": hash_text(rows["impression_id"]).view(np.int64),
            "news": Ragged.from_arrow(rows["candidates"]).to_bytes(np.int32),
            "time": rows["time"].cast(pa.int64()),
        }
        details |= {segment_role(name): self._values(name, group) for name in self._segments}
        positions = _positions_in(group) if self.position_effect else None
        return pa.table(_basics_of(rows, positions) | details)

    def _values(self, segment: str, group: RowGroup) -> pa.Array | pa.ChunkedArray:
        if (name := self._segments[segment]) in self.dataset.manifest.segments:
            return group.segments([name])[name]
        if name == DAY:
            return pa.repeat(str(group.part.day), group.rows)
        return group.read(["user_id"])["user_id"].is_null()

    def survey(self, options: MeasureOptions, workers: Workers) -> Scope:
        """A first look: the values that its segments have, and its articles' ages."""
        dataset, effect, days = self.dataset, self.position_effect, [p.day for p in self._parts]
        news = dataset.read_news(["news_id", "title", "published"])
        shown_so_far = [part for part in dataset.manifest.parts if part.day <= max(days)]
        look = partial(self._look_at, len(news))
        found = workers.gather(row_groups(dataset.location, shown_so_far), look)
        values, seen, times, pairs = zip(*found, strict=True)

        first_views, segments = np.full(len(news), NEVER), []
        np.minimum.at(first_views, np.concatenate(seen), np.concatenate(times))
        for name in self._segments:
            counts = sum((each[name] for each in values), Counter[str]())
            plan.refuse_too_many_values(name, len(counts))
            segments.append(Segment.of(name, counts))
        if any(part.anonymous_impressions for part in self._parts):
            segments.append(BY_LOGIN)
        titles = pc.coalesce(news["title"], news["news_id"])
        cold_threshold = options.cold_threshold_or(dataset.manifest.cold_threshold)
        examples = plan.draw_examples(self._at_random(), cold_threshold, titles)
        counting = CountingPlan(
            cold_threshold,
            options.history_edges,
            segments,
            hash_text(news["news_id"]),
            pc.coalesce(news["published"].cast(pa.int64()), pa.array(first_views)).to_numpy(),
            list(examples),
            effect,
            estimate_scrolling(np.sum(pairs, 0), effect) if effect else 1.0,
        )
        about = Evaluation(
            data=str(dataset.location),
            split=self.name,
            first_day=min(days),
            last_day=max(days),
            cold_threshold=cold_threshold,
            metric=options.metric,
            caveats=dataset.manifest.caveats,
            notes=list(plan.notes_on(counting, self._has_positions)),
            examples=list(examples.values()),
        )
        return Scope(counting, pa.table({"news_id": news["news_id"], "title": titles}), about)

    def _look_at(
        self, articles: int, groups: Iterator[RowGroup]
    ) -> tuple[dict[str, Counter[str]], Array, Array, Array]:
        """One task's impressions by value, articles, their first views, and `pair_counts`."""
        values = {name: Counter[str]() for name in self._segments}
        first_views = np.full(articles, NEVER)
        pairs = np.zeros((3, LAST_POSITION, LAST_POSITION), np.int64)
        for group in groups:
            if group.part.shown:
                rows = group.read(["time", "candidates"])
                news = Ragged.from_arrow(rows["candidates"])
                times = np.repeat(rows["time"].cast(pa.int64()).to_numpy(), news.lengths)
                np.minimum.at(first_views, news.values, times)
            if group.part.split == self.name:
                if self.position_effect:
                    labels = Ragged.from_arrow(group.read(["labels"])["labels"])
                    pairs += pair_counts(_positions_in(group), labels.values > 0)
                for name, counts in values.items():
                    counts.update(plan.counts_by_value(self._values(name, group)))
                    plan.refuse_too_many_values(name, len(counts))
        seen = np.flatnonzero(first_views < NEVER)
        return values, seen, first_views[seen], pairs

    def _at_random(self) -> Iterator[pa.Table]:
        for number in np.argsort(mix(np.arange(len(self.groups))))[:_GROUPS_SEARCHED_FOR_EXAMPLES]:
            group = self.groups[number]
            yield self.shown(group).append_column("history", group.read(["history"])["history"])


def _segment_called(asked: str, dataset: Dataset) -> str:
    """A column that the ETL kept takes the place of a built-in segment."""
    for names in (dataset.manifest.segments, BUILT_IN):
        if places := places_of(asked, names):
            return names[places[0]]
    known = [*dataset.manifest.segments, *BUILT_IN]
    raise InputError(
        f"--by {asked}: {dataset.location} has no such segment.{suggestion(asked, known)} "
        f"It has: {', '.join(known)}.\nTo keep a column of the log, run `bigfair etl events` or "
        "`etl ebnerd` with --segment, and name the dataset here with --dataset."
    )


def stored_scores(table: ScoreTable, forgotten: Sequence[Forgotten]) -> list[Piece]:
    """They hold all that plain metrics need, so the dataset is not read."""

    def read(file: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        if len(scored := without_forgotten(table.read_file(file), forgotten)):
            yield pa.table(_basics_of(scored)), Ragged.from_arrow(scored["scores"]).values

    return [partial(read, file) for file in table.files()]


def joined_scores(
    table: ScoreTable, index: RowGroupIndex, split: DatasetSplit | None = None
) -> list[Piece]:
    """With their positions from the dataset. With a `split`, also with their details."""

    def read(file: tables.DataFile) -> Iterator[tuple[pa.Table, Array]]:
        for group, rows, scored in index.split_up(table.read_file(file), table.location):
            if split:
                shown = split.shown(group).take(rows)
            else:
                shown = pa.table(_basics_of(scored, _positions_in(group).take(rows)))
            yield shown, Ragged.from_arrow(scored["scores"]).values

    return [partial(read, file) for file in table.files()]


def popularity_scores(split: DatasetSplit) -> list[Piece]:
    """Each candidate's recent click rate: the baseline that knows no reader."""

    def read(group: RowGroup) -> Iterator[tuple[pa.Table, Array]]:
        assert group.part.signals
        stored = tables.read_group(group.root, group.part.signals, group.number, ["signals"])
        positions = _positions_in(group) if split.position_effect else None
        shown = pa.table(_basics_of(group.read(_BASIC_COLUMNS), positions))
        yield shown, stored_signals(stored, [])["click rate"].astype(np.float32)

    return [partial(read, group) for group in split.groups]


def _basics_of(impressions: pa.Table, positions: Ragged | None = None) -> dict[str, object]:
    """Stored impressions or scores as the columns of `shown`, with no details."""
    basics = {
        "user": plan.user_keys(impressions["user_id"], impressions["impression_id"]).view(np.int64),
        "logged_out": impressions["user_id"].is_null(),
        "history_length": impressions["history_length"],
        "labels": Ragged.from_arrow(impressions["labels"]).to_bytes(np.int8),
    }
    return basics if positions is None else basics | {"positions": positions.to_bytes(np.int16)}


def _positions_in(group: RowGroup) -> Ragged:
    """They are unknown on a day whose log lacked them."""
    if (positions := group.positions()) is not None:
        return positions
    lengths = Ragged.from_arrow(group.read(["labels"])["labels"]).lengths
    return Ragged(np.full(lengths.sum(), UNKNOWN_POSITION), lengths)
