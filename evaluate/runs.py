"""Finds the scores for a dataset, of runs or in anyone's files, and has them added up."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pyarrow as pa

from bigfair.core.console import note, screen_descriptor, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import listed, paths
from bigfair.core.process import BIGFAIR, run_child
from bigfair.evaluate.bootstrap import MetricTotals
from bigfair.evaluate.dataset import (
    DatasetSplit,
    Piece,
    joined_scores,
    popularity_scores,
    stored_scores,
)
from bigfair.evaluate.kernel import TALLIES, ScoredBatch, Tallies, tally
from bigfair.evaluate.options import EvaluateOptions, MeasureOptions
from bigfair.evaluate.plan import CountingPlan
from bigfair.evaluate.predictions import PredictionFiles, count_predictions, open_predictions
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, front_page_of, short_names, summarize, summarize_files
from bigfair.evaluate.workers import Step, Workers, needs_spark, workers_for
from bigfair.signals.definitions import GROUPS, LANGUAGE_MODEL
from bigfair.store import Dataset
from bigfair.store.dataset import DATASET
from bigfair.store.forgotten import Forgotten, without_forgotten
from bigfair.store.location import Location, Place
from bigfair.store.model import MODEL
from bigfair.store.production import PRODUCTION
from bigfair.store.run import (
    RUN,
    WHAT_IF_CLICKS,
    WHAT_IF_IMPRESSIONS,
    Run,
    Selection,
    best_checkpoint,
    default_step,
)
from bigfair.store.scores import RowGroupIndex, ScoreTable, row_groups

_SEEN_BEFORE = "This is not the test split. Training or the choice of checkpoint may have seen it."
_ONLY_A_FLOOR = (
    "Readers could click only what the site showed them, so the front page's hit rate also rewards "
    "copying the site. It is a floor to clear: only an experiment tells what readers gain."
)


@dataclass(frozen=True)
class TotalledRuns:
    dataset: Dataset
    evaluation: Evaluation
    models: list[Scored]


def audit_predictions(place: Place, places: Sequence[str], options: MeasureOptions) -> Evaluation:
    split = DatasetSplit(Dataset.open(place), options)
    everything = [*places, *listed(options.baseline)]
    files = open_predictions(everything, options.columns)
    with workers_for(options.master, _work_for(split, [], files)) as workers:
        scope = split.survey(options, workers)
        totals = count_predictions(files, split, Tallies(scope.plan), workers)
    return summarize_files(scope, everything, totals, has_baseline=bool(options.baseline))


def total_runs(options: EvaluateOptions) -> TotalledRuns:
    """Score what the runs lack, and add up all their scores. A `baseline` must be a path."""
    places, baseline = listed(options.runs), options.baseline
    # A step that is named is the last run's, since the others' steps mean something else.
    last = Selection.of(options)
    if baseline and is_run(baseline):
        places, baseline = [baseline, *places], None
    selections = [*[replace(last, checkpoint=None)] * (len(places) - 1), last]
    runs = [Run.open(place) for place in places]
    dataset = _common_dataset(runs, options.dataset, options.split)
    split = DatasetSplit(dataset, options)
    baselines = open_predictions(listed(baseline), options.columns)
    steps = [selection.step_of(run) for run, selection in zip(runs, selections, strict=True)]
    if options.needs_front_page:
        dataset.require_popularity()
    if needs_spark(options.master, work := _work_for(split, runs, baselines)):
        from bigfair.core.spark import require_java

        require_java(options.master)  # before the scoring, which may take long
    for run, step in zip(runs, steps, strict=True):
        _score_if_needed(run, step, dataset.identity(split.name), options)

    names = short_names([*(run.location for run in runs), *listed(baseline)])
    with workers_for(options.master, work) as workers:
        scope = split.survey(options, workers)
        sources = _Sources(split, runs, scope.plan, options.needs_front_page)
        models = list(map(sources.of_run, runs, names, steps, selections))
        popularity = None
        if any(run.uses_popularity for run in runs) and all(g.part.signals for g in split.groups):
            popularity = sources.add(popularity_scores(split))
        if totals := count_predictions(baselines, split, sources.tallies, workers):
            models.insert(0, Scored.of_files(names[-1:], totals))
        sources.count(workers)
    _add_caveats(scope.about, runs, dataset, options)
    return TotalledRuns(dataset, summarize(scope, models, popularity), models)


class _Sources:
    """Collects the runs' tables of scores, so that one job can count them all."""

    def __init__(
        self, split: DatasetSplit, runs: Sequence[Run], plan: CountingPlan, front_page: bool
    ):
        self.tallies, self._split, self._with_front_page = Tallies(plan), split, front_page
        self._pieces: list[tuple[int, Piece]] = []
        places = [split.dataset.location, *(run.location for run in runs)]
        # All are measured on the same impressions, also where only some have forgotten a reader.
        self._forgotten = [Forgotten.read(each) for each in places]
        self._index = RowGroupIndex(split.groups, self._forgotten)
        self._heavy_index = self._valid_index = None
        if split.position_effect:
            validated = row_groups(split.dataset.location, split.dataset.parts("valid"))
            self._heavy_index = RowGroupIndex(split.groups, self._forgotten, only_heavy=True)
            self._valid_index = RowGroupIndex(validated, self._forgotten)

    def add(self, pieces: Sequence[Piece]) -> MetricTotals:
        source = next(self.tallies.sources)
        self._pieces += ((source, piece) for piece in pieces)
        return MetricTotals(self.tallies, source)

    def _stored(self, table: ScoreTable, index: RowGroupIndex | None) -> MetricTotals:
        """Scores do not hold their positions, so where those count, an index finds them."""
        if index and self._split.position_effect:
            return self.add(joined_scores(table, index))
        return self.add(stored_scores(table, self._forgotten))

    def of_run(self, run: Run, name: str, step: int, selection: Selection) -> Scored:
        dataset, usual = self._split.dataset, default_step(run)
        identity, valid = dataset.identity(self._split.name), run.record.dataset.valid_identity
        # The selected checkpoint comes first, since readers are counted in the first source.
        tables = {each: run.scores(identity, each) for each in run.steps()}
        totals = {step: self.add(joined_scores(tables.pop(step), self._index, self._split))}
        totals |= {each: self._stored(table, self._index) for each, table in tables.items()}
        model = Scored(name, dict(sorted(totals.items())), step, selection.rule_for(run))
        model.selected_by_option = (selection.checkpoint, selection.max_heavy_loss) != (None, None)
        model.settings, model.parameters = run.record.settings, run.record.parameters
        model.what_if_step = usual
        if valid != identity and best_checkpoint(run.record.checkpoints):
            # Validation scores of another dataset's days have no positions, and count plainly.
            index = self._valid_index if valid == dataset.identity("valid") else None
            model.validation = {n: self._stored(run.scores(valid, n), index) for n in run.steps()}
        if run.has_what_if(identity, usual):
            for clicks, table in run.what_if(identity, usual).items():
                model.what_if[clicks] = self._stored(table, self._heavy_index)
        else:
            note(f"{run.location} has no what-if curve on this split. `bigfair score` adds it.")
        for group, table in run.without_each(identity, usual).items():
            if table.is_complete():
                model.without[group] = self._stored(table, self._index)
        if self._with_front_page:
            replayed = without_forgotten(run.front_pages(identity, step).read(), self._forgotten)
            model.front_page = front_page_of(replayed, self.tallies.plan.cold_threshold)
        return model

    def count(self, workers: Workers) -> None:
        plan = self.tallies.plan

        def work(pieces: Iterator[tuple[int, Piece]]) -> Iterator[pa.Table]:
            return tally(plan, (ScoredBatch(n, *pair) for n, read in pieces for pair in read()))

        self.tallies.count(workers, self._pieces, Step(work, TALLIES))


def _work_for(
    split: DatasetSplit, runs: Sequence[Run], predictions: Sequence[PredictionFiles]
) -> int:
    """How many impressions are read: the survey's, and those of every table of scores."""
    dataset, rows = split.dataset, split.impressions
    validated = sum(part.impressions.rows for part in dataset.parts("valid"))
    what_if = len(WHAT_IF_CLICKS) * min(rows, WHAT_IF_IMPRESSIONS)
    without = len([*GROUPS, LANGUAGE_MODEL]) * rows * sum(run.has_ranker for run in runs)
    scored = without + sum(len(run.steps()) * (rows + validated) + what_if for run in runs)
    surveyed = sum(part.impressions.rows for part in dataset.manifest.parts)
    return surveyed + scored + sum(files.cost(rows) for files in predictions)


def _score_if_needed(run: Run, step: int, identity: str, options: EvaluateOptions) -> None:
    flags = _scoring_flags(options.dataset, options.split)
    flags += (f"--plugin={file}" for file in paths(options.plugin))
    if run.record.status == "unfinished":
        warn(f"{run.location} is unfinished, so only its checkpoints so far are evaluated.")
    if options.needs_front_page and not run.front_pages(identity, step).is_complete():
        _with_torch("score", run, *flags, "--front-page", f"--checkpoint={step}")
    elif run.unscored_steps(identity):
        _with_torch("score", run, *flags)


def _add_caveats(
    about: Evaluation, runs: Sequence[Run], dataset: Dataset, options: EvaluateOptions
) -> None:
    own = [_SEEN_BEFORE] if options.split != "test" else []
    own += (f"{run.record.settings['model']}: {text}" for run in runs for text in run.record.notes)
    about.caveats = list(dict.fromkeys([*about.caveats, *own]))
    if dataset.manifest.popularity and any(run.uses_popularity for run in runs):
        about.notes.append(dataset.popularity_caveat(options.split))
    if options.max_heavy_loss is not None:
        rule = Selection.of(options).rule_for(runs[-1])
        about.notes.append(f"The selected checkpoint is {rule}.")
    if options.needs_front_page:
        about.notes.append(_ONLY_A_FLOOR)


def _common_dataset(runs: Sequence[Run], place: Place | None, split: str) -> Dataset:
    first, *others = (run.dataset(place) for run in runs)
    for run, dataset in zip(runs[1:], others, strict=True):
        if dataset.identity(split) != first.identity(split):
            raise InputError(
                f"{runs[0].location} and {run.location} have different {split} data, so they "
                "cannot be compared.\nEvaluate both on one dataset with --dataset."
            )
    return first


def is_run(baseline: Place) -> bool:
    """Whether it is a run or a table. A dataset or a model holds no scores, and is refused."""
    folder = Location.of(baseline)
    if not folder.is_folder():
        return False
    for kind in (MODEL, PRODUCTION, DATASET):
        if kind.is_one(folder):
            raise InputError(
                f"--baseline {folder} is a {kind.name}, which holds no scores.\n"
                "Give the run that `bigfair train --out` wrote, or a table of scores."
            )
    return RUN.is_one(folder)


def predicted_by(place: Place, folder: str, dataset: Place | None, split: str) -> str:
    """A run's scores as `predict` writes them, in a folder that bears the run's name."""
    run, written = Run.open(place), os.path.join(folder, "run.parquet")
    _with_torch("predict", run, "--out", written, *_scoring_flags(dataset, split))
    named = os.path.join(folder, "runs", run.location.name)
    os.renames(written, os.path.join(named, "scores.parquet"))
    return named


def _scoring_flags(dataset: Place | None, split: str) -> list[str]:
    return ["--split", split, *(["--dataset", Location.of(dataset).uri] if dataset else [])]


def _with_torch(command: str, run: Run, *options: str) -> None:
    """Another process makes the scores, since a Spark driver must not load torch."""
    arguments = [command, run.location.uri, *options]
    if find_spec("torch") is None:
        raise InputError(
            f"{run.location} lacks scores, and torch is not installed here.\n"
            f"Where it is, run: bigfair {shlex.join(arguments)}"
        )
    if status := run_child([*BIGFAIR, *arguments], command, screen_descriptor()):
        kind = InputError if status == InputError.exit_status else BigfairError
        raise kind(f"{run.location} could not be scored, for the cause above.")
