"""`audit`: anyone's scores, beside a dataset or as one flat table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.metrics import COLD_THRESHOLD, estimate_scrolling, is_cold
from bigfair.core.options import listed
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.bootstrap import mean_over_users
from bigfair.evaluate.counted import CountedScores
from bigfair.evaluate.dataset import DatasetSurvey
from bigfair.evaluate.kernel import tally
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.plan import (
    BUILT_IN,
    DAY,
    LOGGED_OUT,
    Buckets,
    CountingPlan,
    ExampleChooser,
    Scope,
    ScoredBatch,
    Segment,
    counts_by_value,
    day_of,
    day_texts,
    logged_out_texts,
    notes_on,
    packed_values,
)
from bigfair.evaluate.predictions import open_predictions, rank_likeness, refuse_ranks
from bigfair.evaluate.results import Evaluation, Unclicked
from bigfair.evaluate.score_table import (
    OPTIONAL,
    REQUIRED,
    FlatTable,
    Numbering,
    refuse_too_many_rows,
)
from bigfair.evaluate.summary import Scored, short_names, summarize
from bigfair.evaluate.workers import added_up, workers_for
from bigfair.inputs.files import list_files
from bigfair.inputs.reader import headers_of, refuse_unused_columns, rows_in_footers
from bigfair.inputs.roles import Roles, parse_columns, places_of, refuse_absent, segment_role
from bigfair.store import Dataset
from bigfair.store.location import Place

_FAR_FEWER = 0.8  # of heavy readers' share of lists with a click


def audit_predictions(place: Place, places: Sequence[str], options: MeasureOptions) -> Evaluation:
    survey = DatasetSurvey.of(dataset := Dataset.open(place), options)
    files = open_predictions([*places, *listed(options.baseline)], options.columns)
    rows = sum(part.impressions.rows for part in dataset.parts(options.split))
    work = survey.impressions + sum(each.cost(rows) for each in files)
    with workers_for(options.master, work) as workers:
        scope, split = survey.run(workers.gather)
        sums = workers.add_up(scope.plan, split, [], files)
    return _summarized(scope, sums, places, options)


def audit_scores(places: Sequence[str], options: MeasureOptions) -> Evaluation:
    """The first table gives the impressions and their segments, and the others only their scores."""
    everything = [*places, *listed(options.baseline)]
    column_names = parse_columns(options.columns, [*REQUIRED, *OPTIONAL])
    whole = Roles(REQUIRED, OPTIONAL, column_names, numeric=["score", "history_length"])
    roles = [whole] * len(places)
    if options.baseline:
        roles.append(whole.making_optional(["user_id", "clicked", "history_length"]))
    for place in everything:
        refuse_too_many_rows(place, rows_in_footers(place))
    refuse_unused_columns(column_names, zip(everything, roles, strict=True))

    news, columns = Numbering(), _segment_columns(places[0], whole, options.segments)
    first = FlatTable.read(places[0], replace(whole, segments=columns), news)
    first.refuse_mixed()
    flat = _FlatImpressions(first, news, options)
    scope = flat.scope(", ".join(places))

    def batches() -> Iterator[ScoredBatch]:
        yield from flat.batches(0, first.place, first.columns["score"], first.has_news)
        for number, place in enumerate(everything[1:], 1):
            other = FlatTable.read(place, roles[number], news)
            has_news = first.has_news and other.has_news
            yield from flat.batches(number, place, first.scores_from(other), has_news)

    evaluation = _summarized(scope, added_up(tally(batches(), scope.plan)), places, options)
    evaluation.unclicked = _uneven_misses(first, evaluation.cold_threshold)
    return evaluation


def _summarized(
    scope: Scope, sums: pa.Table, places: Sequence[str], options: MeasureOptions
) -> Evaluation:
    names = short_names([*places, *listed(options.baseline)])
    counted = [CountedScores.of(scope.plan, sums, number) for number in range(len(names))]
    models = [Scored.of_files(names[: len(places)], counted[: len(places)])]
    if options.baseline:
        models.insert(0, Scored.of_files(names[-1:], counted[-1:]))
    return summarize(scope, counted[0], models)


class _FlatImpressions:
    """A flat table as the kernel takes it. Each array here has a value for each impression."""

    def __init__(self, table: FlatTable, news: Numbering, options: MeasureOptions) -> None:
        self._table, self._news, self._options, rows = table, news, options, table.impressions
        self._times = None
        if table.has_times:
            self._times = np.minimum.reduceat(table.columns["time"][rows.values], rows.starts)
        texts = [(name, self._texts(name)) for name in options.segments]
        if (logged_out := table.first_rows("logged_out")).any():
            texts.append((LOGGED_OUT, logged_out_texts(logged_out)))
        segments = [Segment.of(name, counts_by_value(each)) for name, each in texts]
        self._values = [s.numbers(each) for s, (_, each) in zip(segments, texts, strict=True)]
        self._examples = np.full(len(rows), -1, np.int8)
        if options.effect_override and table.positions is None:
            raise InputError(
                f"--position-effect needs each row's position in {table.place}, as a whole number "
                "that differs within a list.\nName its column with --column position=NAME."
            )
        effect = options.effect_override or table.estimated_position_effect()
        self._plan = CountingPlan(
            Buckets.of(options, COLD_THRESHOLD),
            segments,
            hash_text(news.texts),
            table.first_seen(len(news)),
            effect,
            estimate_scrolling(table.pair_counts(), effect) if effect else 1.0,
        )

    def scope(self, data: str) -> Scope:
        """It draws the examples, which batches mark from then on."""
        table, times, ids = self._table, self._times, self._news.texts
        chooser = ExampleChooser(self._plan.buckets.cold_threshold)
        for some, rows in table.slices():
            if table.has_news and not chooser.has_enough:
                for row, number in chooser.choose(self._shown(some, rows, has_news=False)):
                    self._examples[some.start + row] = number
        titles = pa.array(map(table.titles.get, range(len(ids))), pa.string())
        return Scope(
            data=data,
            split=None,
            days=None if times is None else (day_of(times.min()), day_of(times.max())),
            caveats=[],
            notes=list(notes_on(self._plan, has_positions=table.positions is not None)),
            plan=self._plan,
            has_logged_out=len(self._plan.segments) > len(self._options.segments),
            news_ids=ids,
            titles=pc.coalesce(titles, ids),
            examples=chooser.examples,
            metric=self._options.metric,
        )

    def batches(
        self, source: int, place: str, scores: Array, has_news: bool
    ) -> Iterator[ScoredBatch]:
        """`scores` has one for each of the table's rows."""
        likeness = 0
        for some, rows in self._table.slices():
            likeness += int(rank_likeness(Ragged(scores[rows.values], rows.lengths)).sum())
            yield ScoredBatch(source, self._shown(some, rows, has_news), scores[rows.values])
        refuse_ranks(place, likeness)

    def _shown(self, some: slice, rows: Ragged, has_news: bool) -> pa.Table:
        columns, first = self._table.columns, rows.values[rows.starts]
        shown = {
            "user": columns["user_id"][first].view(np.int64),
            "logged_out": columns["logged_out"][first],
            "history_length": columns["history_length"][first],
            "labels": Ragged(columns["clicked"][rows.values], rows.lengths).to_bytes(np.int8),
            "impression": columns["impression_id"][first].view(np.int64),
            "values": packed_values([each[some] for each in self._values], len(rows)),
            "example": self._examples[some],
        }
        if self._plan.position_effect and (positions := self._table.positions) is not None:
            shown["positions"] = Ragged(positions[rows.values], rows.lengths).to_bytes(np.int16)
        if has_news:
            shown["news"] = Ragged(columns["news_id"][rows.values], rows.lengths).to_bytes(np.int32)
        if self._times is not None:
            shown["time"] = self._times[some]
        return pa.table(shown)

    def _texts(self, name: str) -> pa.Array:
        table = self._table
        if name in table.segment_values:
            return table.segment_values[name].texts.take(table.first_rows(segment_role(name)))
        if not places_of(name, [DAY]):
            return logged_out_texts(table.first_rows("logged_out"))
        if self._times is None:
            raise InputError(
                f"--by {name} needs a time in every row of {table.place}, as ISO text, epoch "
                "seconds or milliseconds.\nName its column with --column time=NAME."
            )
        return day_texts(self._times)


def _uneven_misses(table: FlatTable, cold_threshold: int) -> Unclicked | None:
    """A table may hold a recommender's own top lists, and then one with no click is its miss."""
    rows, users = table.impressions, table.first_rows("user_id")
    has_click = np.maximum.reduceat(table.columns["clicked"][rows.values], rows.starts) > 0
    are_cold = is_cold(table.first_rows("history_length"), cold_threshold)
    if are_cold.all() or not are_cold.any():
        return None
    cold, heavy = (mean_over_users(has_click[each], users[each]) for each in (are_cold, ~are_cold))
    if cold.value >= _FAR_FEWER * heavy.value or (cold - heavy).interval[1] >= 0:
        return None
    return Unclicked(heavy=1 - heavy.value, cold=1 - cold.value)


def _segment_columns(place: str, roles: Roles, asked: Sequence[str]) -> list[str]:
    """Those that are read from the table. Its own column takes the place of a built-in segment."""
    files = list_files(place)
    names = next((header.names for header in headers_of(files, roles)), ()) if asked else ()
    columns = [name for name in asked if places_of(name, names) or not places_of(name, BUILT_IN)]
    refuse_absent(columns, headers_of(files, roles), "--by")
    return columns
