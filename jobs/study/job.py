"""`study`: plan the cells, run what is left of them, and report on all that are done."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.keywords import PathOrUri, paths
from bigfair.core.process import BIGFAIR
from bigfair.core.spark import require_java
from bigfair.evaluate.options import EvaluateOptions
from bigfair.evaluate.runs import total_runs
from bigfair.inputs.files import list_files
from bigfair.jobs.study.commands import StudyOptions, StudyResult
from bigfair.jobs.study.cost import Cost, Costs
from bigfair.jobs.study.plan import Cell, StudyFile, read_study
from bigfair.jobs.study.report import choices_of, verdicts_of, write_study_report
from bigfair.jobs.study.results import findings_of
from bigfair.jobs.study.runner import Runner, visible_gpus
from bigfair.jobs.study.tables import tables_of
from bigfair.model.registry import load_plugins
from bigfair.recommend.ranker.impressions import vocabulary_of
from bigfair.report.tables import Table
from bigfair.store import Dataset
from bigfair.store.location import Location, local_folder
from bigfair.store.ownership import LOCK_FILE, FolderKind
from bigfair.store.run import Run
from bigfair.train.data.days import days_to_train_on
from bigfair.train.settings import TrainSettings
from bigfair.train.state.start import backbone_for

# Each run is a folder of its own kind, and the report keeps its own list.
_STUDY = FolderKind(
    name="study",
    paths=(r"cells/[^/]+\.(toml|log)", r"cache/frozen-\d+-[0-9a-f]{20}(\.safetensors)?"),
    is_one=lambda folder: (folder / LOCK_FILE).is_file() and (folder / "cells").is_folder(),
)


def run_study(options: StudyOptions) -> StudyResult:
    load_plugins(plugins := paths(options.plugin))
    study, cells = read_study(file := Path(options.file))
    if not (place := options.dataset or study.dataset):
        raise InputError(f'{file} names no dataset. Add dataset = "PATH", or give --dataset.')
    folder = local_folder(options.out, "a study, which its launcher's nodes share,")
    launcher = _launcher(options.launcher or study.launcher)
    gpus = visible_gpus() if launcher is BIGFAIR else []  # A launcher chooses its own.
    runner = Runner(Dataset.open(place), folder, launcher, plugins, gpus)
    runner.dataset.require_labels("test")
    if any(cell.settings.popularity for cell in cells):
        runner.dataset.require_popularity()
    cells = runner.like_those_begun(cells)
    left = [cell for cell in cells if runner.work_left(cell)]
    _refuse_unsuitable_values(left, runner.dataset, file)
    new = [cell for cell in left if not (runner.has_begun(cell) or cell.settings.init_from)]
    failed = runner.lacking_files(new)
    left = [cell for cell in left if cell.name not in failed]
    tokenizers = runner.missing_tokenizers(left)
    jobs = options.jobs or len(gpus) or 1
    if options.dry_run:
        return _list_work(runner, cells, failed, tokenizers, jobs)

    require_java()
    with _STUDY.claim(Location.of(folder), [file, *plugins]):
        note(f"{len(cells) - len(left)} of {len(cells)} cells are done already.")
        runner.add_token_tables(tokenizers)
        failed |= runner.run(left, jobs)
        edited = [cell.name for cell in cells if runner.edited_in(cell)]
        failed = dict.fromkeys(edited, "its plugin was edited while the study ran") | failed
        if not failed:
            _STUDY.clear(Location.of(folder), runner.cache_folder.name)
        done = [cell for cell in cells if cell.name not in failed]
        result = _report(runner, place, done, failed, study) if done else StudyResult([], [])
    if failed:
        listed = "".join(f"  {name}: {cause}\n" for name, cause in failed.items())
        raise BigfairError(
            f"{len(failed)} of {len(cells)} cells failed:\n{listed}"
            f"Their logs are in {folder / 'cells'}. Mend the cause and repeat the command.",
            result,
        )
    return result


def _launcher(command: str | None) -> Sequence[str]:
    """Split as a shell would, but never run by one."""
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise InputError(f"the launcher {command!r} cannot be read: {error}.") from error
    if not words:
        return BIGFAIR
    if not shutil.which(words[0]):
        raise InputError(f"the launcher {words[0]} is not on the PATH.")
    if any(Path(word).name in ("bigfair", "bigfair.cli", "cli.py") for word in words):
        return words
    runs_modules = Path(words[0]).name in ("deepspeed", "torchrun")
    return [*words, *(("--module", "bigfair.cli") if runs_modules else BIGFAIR)]


def _list_work(
    runner: Runner,
    cells: Sequence[Cell],
    lacking: dict[str, str],
    tokenizers: Sequence[str],
    jobs: int,
) -> StudyResult:
    costs, rows, priced = Costs(runner.dataset), [], []
    doubts = [f"Some cells cannot start: {cause}" for cause in lacking.values()]
    for cell in cells:
        work, figures = runner.work_left(cell), ["-"] * 4
        if cell.name in lacking:
            work = ["cannot start"]
        elif "train" in work:
            try:
                priced.append(costs.of(cell.settings))
                figures = priced[-1].texts()
            except InputError as error:
                doubts.append(f"The cost of {cell.variant} is not known: {error}")
        rows.append([cell.name, ", ".join(work) or "done", *figures])
    rows.append(["All", "", *Cost(*map(sum, zip(Cost(), *priced, strict=True))).texts()])
    header = ["Cell", "Work left", "Steps", "Tokens", "Disk", "Time"]
    table = Table(f"{len(cells)} cells on {runner.dataset.location}", header, rows)
    sentences = [
        f"Times are for one {costs.device.type.upper()} device like this machine's, and {jobs} "
        f"{'cell runs' if jobs == 1 else 'cells run'} at a time.",
        *dict.fromkeys(doubts),
        *(f"A token table will be added for {name}." for name in tokenizers),
        f"Each step starts with: {shlex.join(runner.launcher)}",
    ]
    return StudyResult([table], sentences)


def _report(
    runner: Runner,
    dataset: PathOrUri,
    cells: Sequence[Cell],
    failed: dict[str, str],
    study: StudyFile,
) -> StudyResult:
    runs = [runner.run_of(cell) for cell in cells]
    totalled = total_runs(
        EvaluateOptions(runs, dataset=dataset, max_heavy_loss=study.max_heavy_loss)
    )
    parameters = [Run.open(run).record.parameters for run in runs]
    findings = findings_of(cells, totalled, failed, parameters, study)
    published = study.published and not totalled.popularity
    if published != study.published:
        warn("the published figures are left out, since a run with popularity does not compare.")
    tables = tables_of(findings, published)
    page = write_study_report(findings, tables, published, runner.out)
    verdicts = [verdict.sentence for verdict in verdicts_of(findings)]
    sentences = [*choices_of(findings), *verdicts, *findings.caveats]
    return StudyResult(list(tables.values()), sentences, str(page), findings.chosen)


def _refuse_unsuitable_values(cells: Sequence[Cell], dataset: Dataset, file: Path) -> None:
    """Before anything trains, or the study would choose among the values that happened to work."""
    distinct = {
        (name, value, cell.family, cell.settings.trainable_layers): cell
        for cell in cells
        for name, value in cell.values.items()
    }
    for (name, value, *_), cell in distinct.items():
        try:
            _check_value(name, cell.settings, dataset)
        except InputError as error:
            raise InputError(f"{file}: {name} = {value}: {error}") from error


def _check_value(name: str, settings: TrainSettings, dataset: Dataset) -> None:
    """With training's own checks, where it has them apart."""
    if name == "context" and settings.context:
        vocabulary_of(dataset, settings.context)
    elif name == "refit":
        days_to_train_on(dataset, settings)
    elif name == "glove" and settings.glove:
        list_files(settings.glove)
    elif name in ("trainable_layers", "lora_rank") and not settings.init_from:
        backbone_for(settings)
    elif name == "fields" and settings.reads_abstracts and not dataset.has_abstracts:
        raise InputError(f"no article of {dataset.location} has an abstract. Leave that value out.")
