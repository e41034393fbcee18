"""`evaluate`: find or make the runs' scores, and have them added up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.keywords import listed, paths
from bigfair.evaluate.counting.workers import Scores, needs_spark, workers_for
from bigfair.evaluate.options import EvaluateOptions
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.sources.matching import Predictions
from bigfair.evaluate.sources.predictions import open_predictions
from bigfair.evaluate.sources.scope import Scope
from bigfair.evaluate.sources.scoring import is_run, scoring_flags, with_torch
from bigfair.evaluate.sources.split import SplitReader
from bigfair.evaluate.sources.stored import (
    JoinedScores,
    PopularityScores,
    StoredScores,
)
from bigfair.evaluate.sources.survey import DatasetSurvey
from bigfair.evaluate.statistics.counted import CountedScores
from bigfair.evaluate.statistics.front_page import CAVEAT as FRONT_PAGE_CAVEAT
from bigfair.evaluate.statistics.front_page import front_page_of
from bigfair.evaluate.statistics.scored import Scored, short_names
from bigfair.evaluate.statistics.summary import summarize
from bigfair.evaluate.statistics.totals import MetricTotals
from bigfair.signals.definitions import GROUPS, LANGUAGE_MODEL
from bigfair.store import Dataset
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Place
from bigfair.store.run import (
    WHAT_IF_CLICKS,
    WHAT_IF_IMPRESSIONS,
    Run,
    Selection,
    best_checkpoint,
    default_step,
)
from bigfair.store.scores import RowGroupIndex, ScoreTable, row_groups

_EVALUATED, _VALIDATION, _WHAT_IF, _WITHOUT = "evaluated", "validation", "what if", "without"
_SEEN_BEFORE = "This is not the test split. Training or the choice of checkpoint may have seen it."

# A run's place, a kind, and a step, a number of clicks, or a place among `_GROUPS`.
_Table = tuple[int, str, int]
_GROUPS = (*GROUPS, LANGUAGE_MODEL)
_POPULARITY: _Table = (-1, "popularity", 0)


@dataclass(frozen=True)
class TotalledRuns:
    dataset: Dataset
    scope: Scope
    first: CountedScores  # which has the users
    models: list[Scored]
    popularity: MetricTotals | None  # alone, if a run uses it

    def evaluation(self) -> Evaluation:
        return summarize(self.scope, self.first, self.models, self.popularity)


@dataclass(frozen=True)
class _Entry:
    run: Run
    step: int
    because: str


def total_runs(options: EvaluateOptions) -> TotalledRuns:
    """Score what the runs lack, and add up all their scores. A `baseline` must be a path."""
    places, split, selection = listed(options.runs), options.split, Selection.of(options)
    baseline, front_page = options.baseline, options.needs_front_page
    if baseline and is_run(baseline):
        places, baseline = [baseline, *places], None
    runs = [Run.open(place) for place in places]
    dataset = _common_dataset(runs, options.dataset, split)
    survey = DatasetSurvey.of(dataset, options)
    baselines = open_predictions(listed(baseline), options.columns)
    entries = _selected(runs, selection)
    caveats = _caveats(runs, dataset, split)
    if selection.max_heavy_loss is not None:
        caveats.append(f"The selected checkpoint is {entries[-1].because}.")
    if front_page:
        dataset.require_popularity()
        caveats.append(FRONT_PAGE_CAVEAT)
    rows = sum(part.impressions.rows for part in dataset.parts(split))
    work = survey.impressions + _scored_impressions(runs, dataset, rows)
    work += sum(files.cost(rows) for files in baselines)
    if needs_spark(options.master, work):
        from bigfair.core.spark import require_java

        require_java(options.master)  # before the scoring, which may take long
    flags = scoring_flags(options.dataset, split, paths(options.plugin))
    for run, step in ((entry.run, entry.step) for entry in entries):
        if run.record.status == "unfinished":
            warn(f"{run.location} is unfinished, so only its checkpoints so far are evaluated.")
        if front_page and not run.front_pages(dataset.identity(split), step).is_complete():
            with_torch("score", run, *flags, "--front-page", f"--checkpoint={step}")
        elif run.unscored_steps(dataset.identity(split)):
            with_torch("score", run, *flags)

    # All are measured on the same impressions, also where only some have forgotten a reader.
    forgotten = [Forgotten.read(dataset.location), *(Forgotten.read(run.location) for run in runs)]
    with workers_for(options.master, work) as workers:
        scope, reader = survey.run(workers.gather)
        sources = _sources(entries, dataset, split, reader, forgotten)
        predictions = {len(sources): Predictions(files, reader) for files in baselines}
        sums = workers.add_up(scope.plan, dict(enumerate(sources.values())), predictions)
    counted = {
        table: CountedScores.of(scope.plan, sums, number) for number, table in enumerate(sources)
    }

    names = short_names([*(run.location for run in runs), *(files.place for files in baselines)])
    models = [
        Scored.of_files(names[-1:], [CountedScores.of(scope.plan, sums, n)]) for n in predictions
    ]
    for place, entry in enumerate(entries):
        models.append(_model(names[place], place, entry, counted))
        if front_page:
            replayed = entry.run.front_pages(dataset.identity(split), entry.step).read()
            replayed = without_forgotten(replayed, forgotten)
            models[-1] = replace(
                models[-1], front_page=front_page_of(replayed, survey.buckets.cold_threshold)
            )
    return TotalledRuns(
        dataset=dataset,
        scope=replace(scope, caveats=[*scope.caveats, *caveats]),
        first=next(iter(counted.values())),
        models=models,
        popularity=counted[_POPULARITY].totals() if _POPULARITY in counted else None,
    )


def _selected(runs: Sequence[Run], selection: Selection) -> list[_Entry]:
    """A step that is named is the last run's, since the others' steps mean something else."""
    selections = [*[replace(selection, checkpoint=None)] * (len(runs) - 1), selection]
    return [
        _Entry(run, each.step_of(run), each.rule_for(run))
        for run, each in zip(runs, selections, strict=True)
    ]


def _scored_impressions(runs: Sequence[Run], dataset: Dataset, rows: int) -> int:
    validated = sum(part.impressions.rows for part in dataset.parts("valid"))
    what_if = len(WHAT_IF_CLICKS) * min(rows, WHAT_IF_IMPRESSIONS)
    without = len(_GROUPS) * rows * sum(run.has_ranker for run in runs)
    return without + sum(len(run.steps()) * (rows + validated) + what_if for run in runs)


def _sources(
    entries: Sequence[_Entry],
    dataset: Dataset,
    split: str,
    reader: SplitReader,
    forgotten: Sequence[Forgotten],
) -> dict[_Table, Scores]:
    """The selected checkpoints come first."""
    identity, index = dataset.identity(split), RowGroupIndex(reader.groups, forgotten)
    # Scores do not hold their positions, so these find them in the dataset.
    # Validation scores of another dataset's days have none, and count plainly.
    indexes: dict[tuple[str, str], RowGroupIndex] = {}
    if reader.reads_positions:
        validated = row_groups(dataset.location, dataset.parts("valid"))
        indexes = {
            (_EVALUATED, identity): index,
            (_WITHOUT, identity): index,
            (_WHAT_IF, identity): RowGroupIndex(reader.groups, forgotten, only_heavy=True),
            (_VALIDATION, dataset.identity("valid")): RowGroupIndex(validated, forgotten),
        }

    def stored(table: ScoreTable, kind: str, of: str = identity) -> Scores:
        if (kind, of) in indexes:
            return JoinedScores(table, indexes[kind, of])
        return StoredScores(table, forgotten)

    sources: dict[_Table, Scores] = {
        (place, _EVALUATED, each.step): JoinedScores(
            each.run.scores(identity, each.step), index, reader
        )
        for place, each in enumerate(entries)
    }
    for place, run in enumerate(entry.run for entry in entries):
        identities = {_EVALUATED: identity}
        valid = run.record.dataset.valid_identity
        if valid != identity and best_checkpoint(run.record.checkpoints):
            identities[_VALIDATION] = valid
        for kind, own in identities.items():
            for step in run.steps():
                sources.setdefault((place, kind, step), stored(run.scores(own, step), kind, own))
        if run.has_what_if(identity, default_step(run)):
            for clicks, table in run.what_if(identity, default_step(run)).items():
                sources[place, _WHAT_IF, clicks] = stored(table, _WHAT_IF)
        else:
            note(f"{run.location} has no what-if curve on this split. `bigfair score` adds it.")
        for group, table in run.without_each(identity, default_step(run)).items():
            if table.is_complete():
                sources[place, _WITHOUT, _GROUPS.index(group)] = stored(table, _WITHOUT)
    has_signals = all(group.part.signals for group in reader.groups)
    if has_signals and any(entry.run.uses_popularity for entry in entries):
        sources[_POPULARITY] = PopularityScores(reader)
    return sources


def _model(name: str, place: int, entry: _Entry, counted: dict[_Table, CountedScores]) -> Scored:
    def totals(kind: str) -> dict[int, MetricTotals]:
        own = sorted(table for table in counted if table[:2] == (place, kind))
        return {table[2]: counted[table].totals() for table in own}

    return Scored(
        name=name,
        totals=totals(_EVALUATED),
        selected_step=entry.step,
        selected_because=entry.because,
        selected=counted[place, _EVALUATED, entry.step],
        validation=totals(_VALIDATION),
        settings=entry.run.record.settings,
        what_if=totals(_WHAT_IF),
        without={_GROUPS[number]: each for number, each in totals(_WITHOUT).items()},
        what_if_step=default_step(entry.run),
    )


def _caveats(runs: Sequence[Run], dataset: Dataset, split: str) -> list[str]:
    caveats = [_SEEN_BEFORE] if split != "test" else []
    if dataset.manifest.popularity and any(run.uses_popularity for run in runs):
        caveats.append(dataset.popularity_caveat(split))
    notes = (f"{run.record.settings['model']}: {text}" for run in runs for text in run.record.notes)
    return [*caveats, *dict.fromkeys(notes)]


def _common_dataset(runs: Sequence[Run], place: Place | None, split: str) -> Dataset:
    first, *others = (run.dataset(place) for run in runs)
    for run, dataset in zip(runs[1:], others, strict=True):
        if dataset.identity(split) != first.identity(split):
            raise InputError(
                f"{runs[0].location} and {run.location} have different {split} data, so they "
                "cannot be compared.\nEvaluate both on one dataset with --dataset."
            )
    return first
