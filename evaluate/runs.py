"""`evaluate`: find or make the runs' scores, and have Spark total them."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from bigfair.core.console import screen_descriptor, warn
from bigfair.core.errors import InputError
from bigfair.core.spark import require_java, spark_session, spark_work
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.job import total_scores
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, summarize
from bigfair.evaluate.totals import Audience
from bigfair.store import Dataset
from bigfair.store.location import Place
from bigfair.store.run import Run

_SEEN_BEFORE = "This is not the test split. Training or the choice of checkpoint may have seen it."


@dataclass(frozen=True)
class TotalledRuns:
    models: list[Scored]
    buckets: Buckets
    audience: Audience
    dataset: Dataset
    split: str
    caveats: list[str]

    def evaluation(self) -> Evaluation:
        data = str(self.dataset.location)
        return summarize(self.models, self.buckets, self.audience, data, self.split, self.caveats)


def total_runs(
    places: Sequence[Place],
    dataset_place: Place | None = None,
    split: str = "test",
    cold_threshold: int | None = None,
    history_buckets: str | None = None,
    master: str | None = None,
    plugins: Sequence[Path] = (),
) -> TotalledRuns:
    runs = [Run.open(place) for place in places]
    dataset = _common_dataset(runs, dataset_place, split)
    dataset.require_labels(split)
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    buckets, identity = Buckets.parse(threshold, history_buckets), dataset.identity(split)
    require_java()
    for run in runs:
        if run.record.status == "unfinished":
            warn(f"{run.location} is unfinished, so only its checkpoints so far are evaluated.")
        if run.unscored_steps(identity):
            _score(run, dataset_place, split, plugins)

    wanted = [
        (number, scored_on, step)
        for number, run in enumerate(runs)
        for scored_on in (identity, *_validation_split(run, identity))
        for step in run.steps()
    ]
    sources = [runs[number].scores(scored_on, step) for number, scored_on, step in wanted]
    with spark_work():
        totals, audience = total_scores(spark_session(master), sources, buckets)
    found = dict(zip(wanted, totals, strict=True))

    models = [
        Scored(
            name=name,
            totals={step: found[number, identity, step] for step in run.steps()},
            validation={
                step: found[number, valid, step]
                for valid in _validation_split(run, identity)
                for step in run.steps()
            },
            settings=run.record.settings,
        )
        for number, (run, name) in enumerate(zip(runs, _names(runs), strict=True))
    ]
    caveats = [*dataset.manifest.caveats, *([_SEEN_BEFORE] if split != "test" else [])]
    caveats += dict.fromkeys(
        f"{run.record.settings['model']}: {text}" for run in runs for text in run.record.notes
    )
    return TotalledRuns(models, buckets, audience, dataset, split, caveats)


def _common_dataset(runs: Sequence[Run], place: Place | None, split: str) -> Dataset:
    first, *others = (run.dataset(place) for run in runs)
    for run, dataset in zip(runs[1:], others, strict=True):
        if dataset.identity(split) != first.identity(split):
            raise InputError(
                f"{runs[0].location} and {run.location} have different {split} data, so they "
                "cannot be compared.\nEvaluate both on one dataset with --dataset."
            )
    return first


def _validation_split(run: Run, evaluated: str) -> list[str]:
    """The identity of the run's own validation split, unless it is empty or is being evaluated."""
    valid = run.record.dataset.valid_identity
    measured = any(checkpoint.overall is not None for checkpoint in run.record.checkpoints)
    return [valid] if measured and valid != evaluated else []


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
