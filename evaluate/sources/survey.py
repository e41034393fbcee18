"""A first look at a dataset: the values that its segments have, its articles' ages, and examples."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.position import LAST_POSITION, PositionEffect, estimate_scrolling, pair_counts
from bigfair.core.ragged import Ragged
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.sources.scope import (
    LATEST_CLICKS,
    ExampleChooser,
    ExampleReader,
    Scope,
    caveats_on,
    reader_groups,
)
from bigfair.evaluate.sources.segments import (
    LOGGED_OUT,
    Buckets,
    Segment,
    counts_by_value,
    refuse_too_many_values,
)
from bigfair.evaluate.sources.shown import NEVER, CountingPlan
from bigfair.evaluate.sources.split import SegmentColumn, SplitReader, positions_in
from bigfair.store import Dataset
from bigfair.store.scores import RowGroup, row_groups

_GROUPS_SEARCHED_FOR_EXAMPLES = 20

# Shares row groups among tasks, and returns each task's result as JSON.
Gather = Callable[[Sequence[RowGroup], Callable[[Iterator[RowGroup]], str]], list[str]]


class _TaskFindings(BaseModel):
    """What one task found."""

    values: list[dict[str, int]]  # for each segment, the impressions of each value
    news: list[int]
    first_views: list[int]
    pairs: list[int]  # `pair_counts`, flattened; empty if there is no effect of position


@dataclass(frozen=True)
class DatasetSurvey:
    dataset: Dataset
    options: MeasureOptions
    buckets: Buckets
    asked: Mapping[str, SegmentColumn]

    @classmethod
    def of(cls, dataset: Dataset, options: MeasureOptions) -> "DatasetSurvey":
        """Refuses, before any work, what the dataset cannot answer."""
        buckets = Buckets.of(options, dataset.manifest.cold_threshold)
        dataset.require_labels(options.split)
        asked = {name: SegmentColumn.find(name, dataset) for name in options.segments}
        survey = cls(dataset, options, buckets, asked)
        if options.effect_override and not survey.has_positions:
            raise InputError(
                f"--position-effect: the {options.split} split of {dataset.location} has no "
                "positions.\nBuild it with `bigfair etl events --column position=NAME`, and name "
                "it here with --dataset."
            )
        return survey

    @property
    def split(self) -> str:
        return self.options.split

    @property
    def has_positions(self) -> bool:
        return any(part.positions for part in self.dataset.parts(self.split))

    @property
    def position_effect(self) -> PositionEffect | None:
        effect = self.options.effect_override or self.dataset.manifest.position_effect
        return effect if self.has_positions else None

    @property
    def impressions(self) -> int:
        """How many it reads."""
        return sum(part.impressions.rows for part in self.dataset.manifest.parts)

    def run(self, gather: Gather) -> tuple[Scope, SplitReader]:
        dataset, parts = self.dataset, self.dataset.parts(self.split)
        columns = list(self.asked.items())
        has_logged_out = any(part.anonymous_impressions for part in parts)
        if has_logged_out:
            columns.append((LOGGED_OUT, SegmentColumn(LOGGED_OUT, is_built_in=True)))
        effect, pairs = self.position_effect, []
        news = dataset.read_news(["news_id", "title", "published"])
        look = _SurveyTask(self.split, columns, len(news), counts_pairs=effect is not None)
        last_day = max(part.day for part in parts)
        shown_so_far = [part for part in dataset.manifest.parts if part.day <= last_day]
        texts = gather(row_groups(dataset.location, shown_so_far), look)

        counts = [Counter[str]() for _ in columns]
        first_views = np.full(len(news), NEVER)
        for seen in map(_TaskFindings.model_validate_json, texts):
            pairs += [seen.pairs] if seen.pairs else []
            np.minimum.at(first_views, np.array(seen.news, int), np.array(seen.first_views, int))
            for (name, _), total, some in zip(columns, counts, seen.values, strict=True):
                total.update(some)
                refuse_too_many_values(name, len(total))
        segments = [Segment.of(name, n) for (name, _), n in zip(columns, counts, strict=True)]
        first_seen = pc.coalesce(
            news["published"].cast(pa.int64()), pa.array(first_views)
        ).to_numpy()

        groups = row_groups(dataset.location, parts)
        titles = pc.coalesce(news["title"], news["news_id"])
        places, readers = self._examples(groups, titles)
        plan = CountingPlan(self.buckets, segments, hash_text(news["news_id"]), first_seen, effect)
        if effect:
            summed = np.sum(pairs, axis=0).reshape(-1, LAST_POSITION, LAST_POSITION)
            plan = replace(plan, scrolling=estimate_scrolling(summed, effect))
        scope = Scope(
            data=str(dataset.location),
            split=self.split,
            days=(min(part.day for part in parts), max(part.day for part in parts)),
            caveats=[*dataset.manifest.caveats, *caveats_on(plan, self.has_positions)],
            plan=plan,
            has_logged_out=has_logged_out,
            news_ids=news["news_id"],
            titles=titles,
            readers=readers,
            metric=self.options.metric,
        )
        paired = [(column, s) for (_, column), s in zip(columns, segments, strict=True)]
        name = f"the {self.split} split of {dataset.location}"
        return scope, SplitReader(name, groups, paired, places, reads_positions=effect is not None)

    def _examples(
        self, groups: Sequence[RowGroup], titles: pa.ChunkedArray
    ) -> tuple[dict[tuple[str, int, int], int], list[ExampleReader]]:
        chooser = ExampleChooser(self.buckets.cold_threshold)
        places: dict[tuple[str, int, int], int] = {}
        readers: list[ExampleReader] = []
        drawn = np.argsort(mix(np.arange(len(groups))))[:_GROUPS_SEARCHED_FOR_EXAMPLES]
        for group in (groups[number] for number in drawn if not chooser.has_enough):
            rows = group.read(["impression_id", "user_id", "history", "history_length", "labels"])
            labels, lengths = Ragged.from_arrow(rows["labels"]), rows["history_length"].to_numpy()
            logged_out = rows["user_id"].is_null().to_numpy()
            for row in chooser.choose(
                hash_text(rows["impression_id"]), logged_out, lengths, labels
            ):
                places[group.part.impressions.path, group.number, row] = len(readers)
                latest = rows["history"][row].as_py()[::-1][:LATEST_CLICKS]
                clicks = [titles[index].as_py() for index in latest]
                [among] = reader_groups(hash_text(rows["user_id"].slice(row, 1))).tolist()
                readers.append(
                    ExampleReader(int(lengths[row]), int(labels.lengths[row]), clicks, among)
                )
        return places, readers


@dataclass(frozen=True)
class _SurveyTask:
    """One task's work."""

    split: str
    columns: Sequence[tuple[str, SegmentColumn]]
    articles: int
    counts_pairs: bool

    def __call__(self, groups: Iterator[RowGroup]) -> str:
        first_views = np.full(self.articles, NEVER)
        counts = [Counter[str]() for _ in self.columns]
        pairs = np.zeros((3, LAST_POSITION, LAST_POSITION), np.int64)
        for group in groups:
            if group.part.shown:
                rows = group.read(["time", "candidates"])
                news = Ragged.from_arrow(rows["candidates"])
                times = np.repeat(rows["time"].cast(pa.int64()).to_numpy(), news.lengths)
                np.minimum.at(first_views, news.values, times)
            if group.part.split == self.split:
                if self.counts_pairs:
                    labels = Ragged.from_arrow(group.read(["labels"])["labels"])
                    pairs += pair_counts(positions_in(group), labels.values > 0)
                for (name, column), total in zip(self.columns, counts, strict=True):
                    total.update(counts_by_value(column.texts(group)))
                    refuse_too_many_values(name, len(total))
        seen = np.flatnonzero(first_views < NEVER)
        values = [dict(each) for each in counts]
        found = _TaskFindings(
            values=values,
            news=seen.tolist(),
            first_views=first_views[seen].tolist(),
            pairs=pairs.ravel().tolist() if self.counts_pairs else [],
        )
        return found.model_dump_json()
