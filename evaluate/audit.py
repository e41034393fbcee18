"""`audit`: anyone's scores, beside a dataset or as one flat table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bigfair.core.metrics import is_cold
from bigfair.evaluate.counting.kernel import tally
from bigfair.evaluate.counting.workers import added_up, workers_for
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.results import Evaluation, Unclicked
from bigfair.evaluate.sources import score_table
from bigfair.evaluate.sources.flat import FlatImpressions
from bigfair.evaluate.sources.matching import Predictions
from bigfair.evaluate.sources.predictions import open_predictions
from bigfair.evaluate.sources.scope import Scope
from bigfair.evaluate.sources.score_table import FlatTable, Numbering
from bigfair.evaluate.sources.segments import BUILT_IN
from bigfair.evaluate.sources.shown import ScoredBatch
from bigfair.evaluate.sources.survey import DatasetSurvey
from bigfair.evaluate.statistics.counted import CountedScores
from bigfair.evaluate.statistics.scored import Scored, short_names
from bigfair.evaluate.statistics.summary import summarize
from bigfair.evaluate.statistics.totals import mean_over_users
from bigfair.inputs.files import list_files
from bigfair.inputs.reader import headers_of, refuse_unused_columns, rows_in_footers
from bigfair.inputs.roles import Roles, parse_columns, places_of, refuse_absent
from bigfair.store import Dataset
from bigfair.store.location import Place

_FAR_FEWER = 0.8  # of heavy readers' share of lists with a click


def audit_predictions(
    dataset_place: Place, places: Sequence[str], options: MeasureOptions
) -> Evaluation:
    dataset = Dataset.open(dataset_place)
    survey = DatasetSurvey.of(dataset, options)
    files = open_predictions(_with_baseline(places, options), options.columns)
    rows = sum(part.impressions.rows for part in dataset.parts(options.split))
    work = survey.impressions + sum(each.cost(rows) for each in files)
    with workers_for(options.master, work) as workers:
        scope, split = survey.run(workers.gather)
        predictions = {number: Predictions(each, split) for number, each in enumerate(files)}
        sums = workers.add_up(scope.plan, {}, predictions)
    counted = [CountedScores.of(scope.plan, sums, number) for number in predictions]
    return _summarized(scope, counted, places, options)


def audit_scores(places: Sequence[str], options: MeasureOptions) -> Evaluation:
    """The first table gives the impressions and their segments, and the others only their scores."""
    everything = _with_baseline(places, options)
    column_names = parse_columns(options.columns, [*score_table.REQUIRED, *score_table.OPTIONAL])
    whole = Roles(
        score_table.REQUIRED,
        score_table.OPTIONAL,
        column_names,
        numeric=["score", "history_length"],
    )
    roles = [whole] * len(places)
    if options.baseline:
        roles.append(whole.making_optional(["user_id", "clicked", "history_length"]))
    for place in everything:
        score_table.refuse_too_many_rows(place, rows_in_footers(place))
    refuse_unused_columns(column_names, zip(everything, roles, strict=True))

    news, columns = Numbering(), _segment_columns(places[0], whole, options.segments)
    first = FlatTable.read(places[0], replace(whole, segments=columns), news)
    first.refuse_mixed()
    flat = FlatImpressions.of(first, news, options, ", ".join(places))

    def batches() -> Iterator[ScoredBatch]:
        yield from flat.batches(0, first.place, first.columns["score"], first.has_news)
        for number, place in enumerate(everything[1:], 1):
            other = FlatTable.read(place, roles[number], news)
            has_news = first.has_news and other.has_news
            yield from flat.batches(number, place, first.scores_from(other), has_news)

    sums = added_up(tally(batches(), flat.scope.plan))
    counted = [CountedScores.of(flat.scope.plan, sums, number) for number in range(len(everything))]
    evaluation = _summarized(flat.scope, counted, places, options)
    evaluation.unclicked = _uneven_misses(first, evaluation.cold_threshold)
    return evaluation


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


def _with_baseline(places: Sequence[str], options: MeasureOptions) -> list[str]:
    return [*places, options.baseline] if options.baseline else list(places)


def _summarized(
    scope: Scope, counted: Sequence[CountedScores], places: Sequence[str], options: MeasureOptions
) -> Evaluation:
    names = short_names(_with_baseline(places, options))
    models = [Scored.of_files(names[: len(places)], counted[: len(places)])]
    if options.baseline:
        models.insert(0, Scored.of_files(names[-1:], counted[-1:]))
    return summarize(scope, counted[0], models)
