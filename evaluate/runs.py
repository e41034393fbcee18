"""`evaluate`: find or make the runs' scores, and have them added up."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from bigfair.core.console import note, screen_descriptor, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import listed, paths
from bigfair.core.process import BIGFAIR, run_child
from bigfair.evaluate.counted import CountedScores
from bigfair.evaluate.dataset import (
    DatasetSurvey,
    Piece,
    SplitReader,
    joined_scores,
    popularity_scores,
    stored_scores,
)
from bigfair.evaluate.options import EvaluateOptions
from bigfair.evaluate.plan import Buckets, Scope
from bigfair.evaluate.predictions import open_predictions
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, Totals, front_page_of, short_names, summarize
from bigfair.evaluate.workers import needs_spark, workers_for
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

_EVALUATED, _VALIDATION, _WHAT_IF, _WITHOUT = "evaluated", "validation", "what if", "without"
_SEEN_BEFORE = "This is not the test split. Training or the choice of checkpoint may have seen it."
_ONLY_A_FLOOR = (
    "Readers could click only what the site showed them, so the front page's hit rate also rewards "
    "copying the site. It is a floor to clear: only an experiment tells what readers gain."
)

# A run's place, a kind, and a step, a number of clicks, or a group of signals.
_Table = tuple[int, str, int | str]
_POPULARITY: _Table = (-1, "popularity", 0)


@dataclass(frozen=True)
class TotalledRuns:
    dataset: Dataset
    evaluation: Evaluation
    buckets: Buckets
    models: list[Scored]


def total_runs(options: EvaluateOptions) -> TotalledRuns:
    """Score what the runs lack, and add up all their scores. A `baseline` must be a path."""
    places, split, baseline = listed(options.runs), options.split, options.baseline
    # A step that is named is the last run's, since the others' steps mean something else.
    last = Selection.of(options)
    if baseline and is_run(baseline):
        places, baseline = [baseline, *places], None
    selections = [*[replace(last, checkpoint=None)] * (len(places) - 1), last]
    runs = [Run.open(place) for place in places]
    dataset = _common_dataset(runs, options.dataset, split)
    survey, identity = DatasetSurvey.of(dataset, options), dataset.identity(split)
    baselines = open_predictions(listed(baseline), options.columns)
    steps = [selection.step_of(run) for run, selection in zip(runs, selections, strict=True)]
    if options.needs_front_page:
        dataset.require_popularity()
    rows = sum(part.impressions.rows for part in dataset.parts(split))
    work = survey.impressions + _scored_impressions(runs, dataset, rows)
    work += sum(files.cost(rows) for files in baselines)
    if needs_spark(options.master, work):
        from bigfair.core.spark import require_java

        require_java(options.master)  # before the scoring, which may take long
    flags = _scoring_flags(options.dataset, split, paths(options.plugin))
    for run, step in zip(runs, steps, strict=True):
        if run.record.status == "unfinished":
            warn(f"{run.location} is unfinished, so only its checkpoints so far are evaluated.")
        if options.needs_front_page and not run.front_pages(identity, step).is_complete():
            _with_torch("score", run, *flags, "--front-page", f"--checkpoint={step}")
        elif run.unscored_steps(identity):
            _with_torch("score", run, *flags)

    # All are measured on the same impressions, also where only some have forgotten a reader.
    forgotten = [Forgotten.read(dataset.location), *(Forgotten.read(run.location) for run in runs)]
    with workers_for(options.master, work) as workers:
        scope, reader = survey.run(workers.gather)
        sources = _sources(runs, steps, dataset, split, reader, forgotten)
        sums = workers.add_up(scope.plan, reader, list(sources.values()), baselines)
    counted = {table: CountedScores.of(scope.plan, sums, n) for n, table in enumerate(sources)}

    def totals(place: int, kind: str) -> Totals:
        return {
            table[2]: each.totals() for table, each in counted.items() if table[:2] == (place, kind)
        }

    names = short_names([*(run.location for run in runs), *(files.place for files in baselines)])
    models = [
        Scored.of_files(names[-1:], [CountedScores.of(scope.plan, sums, len(sources))])
        for _ in baselines
    ]
    for place, (run, step, selection) in enumerate(zip(runs, steps, selections, strict=True)):
        front_page = None
        if options.needs_front_page:
            replayed = without_forgotten(run.front_pages(identity, step).read(), forgotten)
            front_page = front_page_of(replayed, survey.buckets.cold_threshold)
        model = Scored(
            name=names[place],
            totals=dict(sorted(totals(place, _EVALUATED).items())),
            selected_step=step,
            selected_because=selection.rule_for(run),
            selected=counted[place, _EVALUATED, step],
            selected_by_option=(selection.checkpoint, selection.max_heavy_loss) != (None, None),
            validation=totals(place, _VALIDATION),
            settings=run.record.settings,
            parameters=run.record.parameters,
            what_if=totals(place, _WHAT_IF),
            without=totals(place, _WITHOUT),
            what_if_step=default_step(run),
            front_page=front_page,
        )
        models.append(model)
    popularity = counted[_POPULARITY].totals() if _POPULARITY in counted else None
    scope = _with_caveats(scope, runs, dataset, options)
    evaluation = summarize(scope, next(iter(counted.values())), models, popularity)
    return TotalledRuns(dataset, evaluation, survey.buckets, models)


def _scored_impressions(runs: Sequence[Run], dataset: Dataset, rows: int) -> int:
    validated = sum(part.impressions.rows for part in dataset.parts("valid"))
    what_if = len(WHAT_IF_CLICKS) * min(rows, WHAT_IF_IMPRESSIONS)
    without = len([*GROUPS, LANGUAGE_MODEL]) * rows * sum(run.has_ranker for run in runs)
    return without + sum(len(run.steps()) * (rows + validated) + what_if for run in runs)


def _sources(
    runs: Sequence[Run],
    steps: Sequence[int],
    dataset: Dataset,
    split: str,
    reader: SplitReader,
    forgotten: Sequence[Forgotten],
) -> dict[_Table, list[Piece]]:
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

    def stored(table: ScoreTable, kind: str, of: str = identity) -> list[Piece]:
        if (kind, of) in indexes:
            return joined_scores(table, indexes[kind, of])
        return stored_scores(table, forgotten)

    sources: dict[_Table, list[Piece]] = {
        (place, _EVALUATED, step): joined_scores(run.scores(identity, step), index, reader)
        for place, (run, step) in enumerate(zip(runs, steps, strict=True))
    }
    for place, run in enumerate(runs):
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
                sources[place, _WITHOUT, group] = stored(table, _WITHOUT)
    has_signals = all(group.part.signals for group in reader.groups)
    if has_signals and any(run.uses_popularity for run in runs):
        sources[_POPULARITY] = popularity_scores(reader)
    return sources


def _with_caveats(
    scope: Scope, runs: Sequence[Run], dataset: Dataset, options: EvaluateOptions
) -> Scope:
    caveats, notes = list(scope.caveats), list(scope.notes)
    if options.split != "test":
        caveats.append(_SEEN_BEFORE)
    caveats += (
        f"{run.record.settings['model']}: {text}" for run in runs for text in run.record.notes
    )
    if dataset.manifest.popularity and any(run.uses_popularity for run in runs):
        notes.append(dataset.popularity_caveat(options.split))
    if options.max_heavy_loss is not None:
        notes.append(f"The selected checkpoint is {Selection.of(options).rule_for(runs[-1])}.")
    if options.needs_front_page:
        notes.append(_ONLY_A_FLOOR)
    return replace(scope, caveats=list(dict.fromkeys(caveats)), notes=notes)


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


def _scoring_flags(dataset: Place | None, split: str, plugins: Sequence[Path] = ()) -> list[str]:
    on_dataset = ["--dataset", Location.of(dataset).uri] if dataset else []
    return ["--split", split, *on_dataset, *(f"--plugin={file}" for file in plugins)]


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
