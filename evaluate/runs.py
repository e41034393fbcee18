"""`evaluate`: find or make the runs' scores, and have Spark total them."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from bigfair.core.console import note, points, screen_descriptor, warn
from bigfair.core.errors import InputError
from bigfair.core.spark import require_java, spark_session, spark_work
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.job import Scores, total_scores
from bigfair.evaluate.popularity import PopularityScores
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, summarize
from bigfair.evaluate.totals import Audience, Totals
from bigfair.store import Dataset
from bigfair.store.location import Place
from bigfair.store.run import Run, best_checkpoint
from bigfair.store.scores import ScoreTable

_POPULARITY = (-1, "popularity", 0)
_SEEN_BEFORE = "This is not the test split. Training or the choice of checkpoint may have seen it."


@dataclass(frozen=True)
class TotalledRuns:
    models: list[Scored]
    buckets: Buckets
    audience: Audience
    dataset: Dataset
    split: str
    caveats: list[str]
    popularity: Totals | None  # alone, if a run uses it

    def evaluation(self) -> Evaluation:
        data = str(self.dataset.location)
        return summarize(
            self.models,
            self.buckets,
            self.audience,
            data,
            self.split,
            self.caveats,
            self.popularity,
        )


def total_runs(
    places: Sequence[Place],
    dataset_place: Place | None = None,
    split: str = "test",
    cold_threshold: int | None = None,
    history_buckets: str | None = None,
    master: str | None = None,
    plugins: Sequence[Path] = (),
    max_heavy_loss: float | None = None,
) -> TotalledRuns:
    runs = [Run.open(place) for place in places]
    dataset = _common_dataset(runs, dataset_place, split)
    dataset.require_labels(split)
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    buckets, identity = Buckets.parse(threshold, history_buckets), dataset.identity(split)
    chosen = [
        None if max_heavy_loss is None else run.chosen_step(None, max_heavy_loss) for run in runs
    ]
    caveats = _caveats(runs, dataset, split, max_heavy_loss)
    require_java()
    for run in runs:
        if run.record.status == "unfinished":
            warn(f"{run.location} is unfinished, so only its checkpoints so far are evaluated.")
        if run.unscored_steps(identity):
            _score(run, dataset_place, split, plugins)

    sources: dict[tuple[int, str, int], Scores] = {
        (number, kind, key): table
        for number, run in enumerate(runs)
        for kind, tables in _tables_of(run, identity).items()
        for key, table in tables.items()
    }
    if any(run.uses_popularity for run in runs):
        sources[_POPULARITY] = PopularityScores(dataset, split)
    with spark_work():
        totals, audience = total_scores(spark_session(master), list(sources.values()), buckets)
    found = dict(zip(sources, totals, strict=True))

    def of(number: int, kind: str) -> dict[int, Totals]:
        return {key[2]: each for key, each in found.items() if key[:2] == (number, kind)}

    models = [
        Scored(
            name=name,
            totals=of(number, "evaluated"),
            validation=of(number, "validation"),
            settings=run.record.settings,
            chosen_step=chosen[number],
            what_if=of(number, "what if"),
            what_if_step=run.selected_step(),
        )
        for number, (run, name) in enumerate(zip(runs, _names(runs), strict=True))
    ]
    return TotalledRuns(models, buckets, audience, dataset, split, caveats, found.get(_POPULARITY))


def _tables_of(run: Run, identity: str) -> dict[str, dict[int, ScoreTable]]:
    """By step, and for the what-if curve by clicks."""
    tables = {"evaluated": {step: run.scores(identity, step) for step in run.steps()}}
    valid = run.record.dataset.valid_identity
    if valid != identity and best_checkpoint(run.record.checkpoints):
        tables["validation"] = {step: run.scores(valid, step) for step in run.steps()}
    if run.has_what_if(identity):
        tables["what if"] = run.what_if(identity, run.selected_step())
    else:
        note(f"{run.location} has no what-if curve on this split. `bigfair score` adds it.")
    return tables


def _caveats(
    runs: Sequence[Run], dataset: Dataset, split: str, max_heavy_loss: float | None
) -> list[str]:
    caveats = [*dataset.manifest.caveats, *([_SEEN_BEFORE] if split != "test" else [])]
    if any(run.uses_popularity for run in runs):
        caveats.append(dataset.popularity_caveat(split))
    if max_heavy_loss is not None:
        caveats.append(
            "The selected checkpoint is the one best for cold users on validation, of those that "
            f"cost heavy users at most {points(max_heavy_loss)} points there."
        )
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


def _names(runs: Sequence[Run]) -> list[str]:
    """Folder names, or whole paths where those would be ambiguous."""
    names = [run.location.name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.location) for run in runs]
    return [name + " (again)" * names[:place].count(name) for place, name in enumerate(names)]


def _score(run: Run, dataset: Place | None, split: str, plugins: Sequence[Path]) -> None:
    """In another process, because this one may be a Spark driver that must not load torch."""
    arguments = ["score", run.location.uri, "--split", split]
    arguments += ["--dataset", str(dataset)] if dataset else []
    arguments += [f"--plugin={file}" for file in plugins]
    if find_spec("torch") is None:
        raise InputError(
            f"{run.location} lacks scores for {split}, and torch is not installed here.\n"
            f"Where it is, run: bigfair {shlex.join(arguments)}"
        )
    command, screen = [sys.executable, "-P", "-m", "bigfair.cli", *arguments], screen_descriptor()
    status = subprocess.run(command, stdout=screen, stderr=screen)
    if status.returncode:
        # It has said why.
        raise SystemExit(status.returncode if status.returncode == InputError.exit_status else 1)
