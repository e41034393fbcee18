"""A flat table of scores, as the kernel takes it, with its segments and examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.metrics import COLD_THRESHOLD
from bigfair.core.position import PositionEffect, estimate_scrolling
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.sources.checks import rank_likeness, refuse_ranks
from bigfair.evaluate.sources.scope import (
    ExampleChooser,
    ExampleReader,
    Scope,
    caveats_on,
    reader_groups,
)
from bigfair.evaluate.sources.score_table import FlatTable, Numbering
from bigfair.evaluate.sources.segments import (
    DAY,
    LOGGED_OUT,
    Buckets,
    Segment,
    counts_by_value,
    logged_out_texts,
)
from bigfair.evaluate.sources.shown import NEVER, CountingPlan, ScoredBatch, packed_values
from bigfair.inputs.roles import places_of, segment_role
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.manifest import EPOCH


@dataclass(frozen=True)
class FlatImpressions:
    table: FlatTable
    scope: Scope
    times: Array | None  # These three have a value for each impression.
    values: Sequence[Array]
    examples: Array

    @classmethod
    def of(
        cls, table: FlatTable, news: Numbering, options: MeasureOptions, data: str
    ) -> "FlatImpressions":
        buckets, times = Buckets.of(options, COLD_THRESHOLD), None
        if table.has_times:
            rows = table.impressions
            times = np.minimum.reduceat(table.columns["time"][rows.values], rows.starts)
        logged_out = table.first_rows("logged_out")
        texts = [(name, _texts(table, name, times)) for name in options.segments]
        if logged_out.any():
            texts.append((LOGGED_OUT, logged_out_texts(logged_out)))
        segments = [Segment.of(name, counts_by_value(each)) for name, each in texts]
        examples, readers = _examples(table, buckets)
        effect = _position_effect(table, options)
        plan = CountingPlan(
            buckets, segments, hash_text(news.texts), _born(table, len(news)), effect
        )
        if effect:
            plan = replace(plan, scrolling=estimate_scrolling(table.pair_counts(), effect))
        titles = pa.array(map(table.titles.get, range(len(news))), pa.string())
        scope = Scope(
            data=data,
            split=None,
            days=None if times is None else (_day(times.min()), _day(times.max())),
            caveats=list(caveats_on(plan, has_positions=table.positions is not None)),
            plan=plan,
            has_logged_out=bool(logged_out.any()),
            news_ids=news.texts,
            titles=pc.coalesce(titles, news.texts),
            readers=readers,
            metric=options.metric,
        )
        values = [segment.numbers(each) for segment, (_, each) in zip(segments, texts, strict=True)]
        return cls(table, scope, times, values, examples)

    def batches(
        self, source: int, place: str, scores: Array, has_news: bool
    ) -> Iterator[ScoredBatch]:
        """`scores` has one for each of the table's rows."""
        columns, likeness = self.table.columns, 0
        for some, rows in self.table.slices():
            first = rows.values[rows.starts]
            shown = {
                "user": columns["user_id"][first].view(np.int64),
                "logged_out": columns["logged_out"][first],
                "history_length": columns["history_length"][first],
                "labels": Ragged(columns["clicked"][rows.values], rows.lengths).to_bytes(np.int8),
                "impression": columns["impression_id"][first].view(np.int64),
                "values": packed_values([each[some] for each in self.values], len(rows)),
                "example": self.examples[some],
            }
            if self.scope.plan.position_effect and self.table.positions is not None:
                positions = Ragged(self.table.positions[rows.values], rows.lengths)
                shown["positions"] = positions.to_bytes(np.int16)
            if has_news:
                news = Ragged(columns["news_id"][rows.values], rows.lengths)
                shown["news"] = news.to_bytes(np.int32)
            if self.times is not None:
                shown["time"] = self.times[some]
            likeness += int(rank_likeness(Ragged(scores[rows.values], rows.lengths)).sum())
            yield ScoredBatch(source, pa.table(shown), scores[rows.values])
        refuse_ranks(place, likeness)


def _position_effect(table: FlatTable, options: MeasureOptions) -> PositionEffect | None:
    if options.effect_override and table.positions is None:
        raise InputError(
            f"--position-effect needs each row's position in {table.place}, as a whole number "
            "that differs within a list.\nName its column with --column position=NAME."
        )
    return options.effect_override or table.estimated_position_effect()


def _texts(table: FlatTable, name: str, times: Array | None) -> pa.Array:
    if name in table.segment_values:
        return table.segment_values[name].texts.take(table.first_rows(segment_role(name)))
    if not places_of(name, [DAY]):
        return logged_out_texts(table.first_rows("logged_out"))
    if times is None:
        raise InputError(
            f"--by {name} needs a time in every row of {table.place}, as ISO text, epoch seconds "
            "or milliseconds.\nName its column with --column time=NAME."
        )
    days = (times // MICROSECONDS_PER_DAY).astype(np.int32)
    return pa.array(days).cast(pa.date32()).cast(pa.string())


def _day(microseconds: int) -> date:
    return EPOCH + timedelta(int(microseconds) // MICROSECONDS_PER_DAY)


def _born(table: FlatTable, articles: int) -> Array:
    published, first_view = np.full(articles, NEVER), np.full(articles, NEVER)
    for role, earliest in (("published", published), ("time", first_view)):
        if table.has_news and role in table.columns:
            np.minimum.at(earliest, table.columns["news_id"], table.columns[role])
    return np.where(published < NEVER, published, first_view)


def _examples(table: FlatTable, buckets: Buckets) -> tuple[Array, list[ExampleReader]]:
    chooser, columns = ExampleChooser(buckets.cold_threshold), table.columns
    examples, readers = np.full(len(table.impressions), -1, np.int8), list[ExampleReader]()
    for some, rows in table.slices():
        if chooser.has_enough or not table.has_news:
            break
        first = rows.values[rows.starts]
        labels = Ragged(columns["clicked"][rows.values], rows.lengths)
        lots, lengths = columns["impression_id"][first], columns["history_length"][first]
        for row in chooser.choose(lots, columns["logged_out"][first], lengths, labels):
            examples[some.start + row] = len(readers)
            [group] = reader_groups(columns["user_id"][first[[row]]]).tolist()
            readers.append(ExampleReader(int(lengths[row]), int(rows.lengths[row]), (), group))
    return examples, readers
