"""Running a study's cells, each in processes of its own. A failed one stops no other."""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import torch

from bigfair.core.console import chatter_to_log, duration, note, warn
from bigfair.core.errors import BigfairError, InputError, refuse_changes
from bigfair.core.process import BIGFAIR, Child, noting_termination, run_child, usable_cpus
from bigfair.core.tokenizer import BERT, fingerprint, load_tokenizer
from bigfair.inputs.files import list_files
from bigfair.jobs.study.plan import Cell
from bigfair.recommend.ranker.impressions import vocabulary_of
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.manifest import SPLITS, WORDS
from bigfair.store.migrations import predates_remedy, retired_recipe
from bigfair.store.ownership import LOCK_FILE, FolderKind
from bigfair.store.run import RUN, Run, records_in
from bigfair.train.data.samples import days_to_train_on
from bigfair.train.presets import unused_by
from bigfair.train.runs import architecture_of, code_for, refuse_other_settings
from bigfair.train.settings import TrainSettings
from bigfair.train.start import backbone_for

# Each run is a folder of its own kind, and the report keeps its own list.
STUDY = FolderKind(
    name="study",
    paths=(r"cells/[^/]+\.(toml|log)", r"cache/frozen-\d+-[0-9a-f]{20}(\.safetensors)?"),
    is_one=lambda folder: (folder / LOCK_FILE).is_file() and (folder / "cells").is_folder(),
)
_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Runner:
    dataset: Dataset
    out: Path
    launcher: Sequence[str]  # all that comes before bigfair's own arguments
    plugins: Sequence[Path]
    gpus: Sequence[str] = ()  # to give each cell one of, as CUDA_VISIBLE_DEVICES names them

    @property
    def cache_folder(self) -> Path:
        """Cells with the same frozen layers fill their cache once."""
        return self.out / "cache"

    def run_of(self, cell: Cell) -> Path:
        return self.out / "runs" / cell.name

    def has_begun(self, cell: Cell) -> bool:
        """With the code that its plugins have now."""
        return RUN.is_one(Location.of(self.run_of(cell))) and not self.edited_in(cell)

    def edited_in(self, cell: Cell) -> list[str]:
        """The parts of plugins that its stored run is not known to have had as they are now."""
        if not (record := records_in(Location.of(self.run_of(cell))).current()):
            return []
        code, began = code_for(cell.settings), record.code
        return [part for part in code if began.get(part) != code[part]]

    def like_those_begun(self, cells: Sequence[Cell]) -> list[Cell]:
        """A study that began before the presets had our remedy goes on without it.

        Runs of a recipe that is gone keep their settings. No new run can be their like.
        """
        begun = [cell for cell in cells if self.has_begun(cell)]
        runs = {cell.name: Run.open(self.run_of(cell)) for cell in begun}
        former = {cell.variant for cell in begun if _is_of_a_former_recipe(runs[cell.name])}
        for cell in cells:
            if cell.variant in former and cell.name not in runs:
                raise InputError(
                    f"{self.out} has runs of {cell.variant} by a recipe that no longer exists, so "
                    f"{cell.name} would not be like them.\nLeave it out, or choose another --out."
                )
        is_older = any(predates_remedy(run.record.settings) for run in runs.values())
        cells = [cell.without_presets_remedy() if is_older else cell for cell in cells]
        return [
            cell.as_begun(runs[cell.name]) if cell.variant in former else cell for cell in cells
        ]

    def work_left(self, cell: Cell) -> list[str]:
        """Which of train and score remain. A cell that was begun with other settings is refused."""
        if not self.has_begun(cell):
            return ["train", "score"]
        run = Run.open(self.run_of(cell))
        refuse_other_settings(run, cell.settings)
        began, asked = run.record.dataset.identity, self.dataset.identity(*SPLITS)
        refuse_changes(run.location, {"dataset": began}, {"dataset": asked})
        if run.record.status == "unfinished":
            return ["train", "score"]
        return ["score"] if run.unscored_steps(self.dataset.identity("test")) else []

    def refuse_unsuitable_values(self, cells: Sequence[Cell], file: Path) -> None:
        """Before anything trains, or the study would choose among the values that happened to work."""
        distinct = {
            (name, value, cell.family, cell.settings.trainable_layers): cell
            for cell in cells
            for name, value in cell.values.items()
        }
        for (name, value, *_), cell in distinct.items():
            try:
                _check_value(name, cell.settings, self.dataset)
            except InputError as error:
                raise InputError(f"{file}: {name} = {value}: {error}") from error

    def lacking_files(self, cells: Sequence[Cell]) -> dict[str, str]:
        """Why each of these new cells cannot start, for want of its backbone or its word vectors."""

        @cache
        def fault(backbone: str | None, glove: str | None) -> str | None:
            try:
                if backbone:
                    with chatter_to_log():
                        backbone_for(TrainSettings(backbone=backbone, trainable_layers=0))
                    load_tokenizer(backbone, self.dataset.stored_tokenizer(BERT))
                if glove:
                    list_files(glove)
            except InputError as error:
                warn(f"the cells of {backbone or glove} are left out: {error}")
                return str(error).partition("\n")[0]
            return None

        faults = {
            cell.name: fault(cell.settings.backbone if cell.is_big else None, cell.settings.glove)
            for cell in cells
        }
        return {name: cause for name, cause in faults.items() if cause}

    def missing_tokenizers(self, cells: Sequence[Cell]) -> list[str]:
        tables = self.dataset.manifest.token_tables
        present, missing = {table.fingerprint for table in tables}, []
        for backbone in dict.fromkeys(cell.settings.backbone for cell in cells if cell.is_big):
            with suppress(InputError):  # A resumed or warm run has a tokenizer of its own.
                vocabulary = fingerprint(
                    load_tokenizer(backbone, self.dataset.stored_tokenizer(BERT))
                )
                missing += [] if vocabulary in present else [backbone]
                present.add(vocabulary)
        lacks_words = all(table.name != WORDS for table in tables)
        if lacks_words and not all(cell.is_big for cell in cells):
            missing.append(WORDS)
        return missing

    def add_token_tables(self, tokenizers: Sequence[str]) -> None:
        flags = [f"--tokenizer={name}" for name in tokenizers]
        command = [*BIGFAIR, "etl", "tokenize", self.dataset.location.uri, *flags]
        if flags and run_child(command, "etl tokenize", output=2):
            warn("the token tables could not be added, so the cells that need them will fail.")

    def run(self, cells: Sequence[Cell], jobs: int) -> dict[str, str]:
        """Up to `jobs` cells at a time. Returns why each cell that failed did."""
        waiting = list(reversed(cells))
        failures: dict[str, str] = {}
        running: list[_Attempt] = []
        with noting_termination() as terminated:
            while (waiting or running) and not terminated.is_set():
                while waiting and len(running) < jobs:
                    in_use = [attempt.variables.get(_GPUS) for attempt in running]
                    gpu = min(self.gpus, key=in_use.count, default=None)
                    running.append(self._attempt(waiting.pop(), jobs, gpu))
                for attempt in [each for each in running if not each.advance()]:
                    running.remove(attempt)
                    done = f"[{len(cells) - len(waiting) - len(running)}/{len(cells)}]"
                    note(f"{done} {attempt.name}: {attempt.ending()}")
                    failures |= {attempt.name: attempt.failure} if attempt.failure else {}
                time.sleep(0.1)
            if terminated.is_set():
                for child in filter(None, (attempt.child for attempt in running)):
                    child.stop()
                raise BigfairError("stopped by a signal. Repeat the command to resume the study.")
        return failures

    def _attempt(self, cell: Cell, jobs: int, gpu: str | None) -> "_Attempt":
        if edited := self.edited_in(cell):
            kept = self.run_of(cell).with_name(
                f"{cell.name}.until-{datetime.now(UTC):%Y%m%d-%H%M%S}"
            )
            self.run_of(cell).rename(kept)
            note(
                f"The {edited[0]} is not as it was, so {cell.name} trains again. Its old run is {kept}"
            )
        config, run = self.out / "cells" / f"{cell.name}.toml", str(self.run_of(cell))
        folder = cell.settings.cache_folder or str(self.cache_folder)
        settings = replace(cell.settings, cache_folder=folder)
        Location.of(config).write("".join(_as_toml(settings)).encode())
        dataset = self.dataset.location.uri
        arguments = {
            "train": ["train", dataset, "--out", run, "--config", str(config)],
            "score": ["score", run, "--dataset", dataset],
        }
        plugins = [f"--plugin={file.absolute()}" for file in self.plugins]
        commands = [[*self.launcher, *arguments[step], *plugins] for step in self.work_left(cell)]
        variables = {_GPUS: gpu} if gpu else {}
        if jobs > 1 and "OMP_NUM_THREADS" not in os.environ:
            variables["OMP_NUM_THREADS"] = str(max(1, usable_cpus() // jobs))
        return _Attempt(cell.name, commands, variables, config.with_suffix(".log"))


def launcher_of(command: str | None) -> Sequence[str]:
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


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    return (os.environ.get(_GPUS) or ",".join(map(str, range(count)))).split(",")[:count]


def _check_value(name: str, settings: TrainSettings, dataset: Dataset) -> None:
    """With training's own checks, where it has them apart."""
    if name == "context" and settings.context:
        vocabulary_of(dataset, settings.context)
    elif name == "refit":
        days_to_train_on(dataset, settings)
    elif name == "glove" and settings.glove:
        list_files(settings.glove)
    elif name in ("trainable_layers", "lora_rank") and not settings.init_from:
        with chatter_to_log():
            backbone_for(settings)
    elif name == "fields" and settings.reads_abstracts and not dataset.has_abstracts:
        raise InputError(f"no article of {dataset.location} has an abstract. Leave that value out.")


def _is_of_a_former_recipe(run: Run) -> bool:
    model = architecture_of(run)
    has_basic_mix = model.popularity and not model.has_adaptive_mix
    stored = run.record.settings
    return bool(retired_recipe(stored)) or (has_basic_mix and not stored.get("init_from"))


def _as_toml(settings: TrainSettings) -> Iterator[str]:
    def text(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    unused = {"loss_terms", *unused_by(settings.model)}
    for name, value in settings.without(unused).items():
        if value is not None:
            yield f"{name} = {text(value)}\n"
    for name, weight in settings.loss_terms.items():
        yield f"loss_terms.{text(name)} = {weight}\n"


@dataclass
class _Attempt:
    name: str
    commands: list[list[str]]
    variables: dict[str, str]
    log: Path
    failure: str | None = None
    child: Child | None = None
    _started: float = 0.0
    _logged: int = 0

    def advance(self) -> bool:
        """Start the next command if the last has ended. False once there is nothing to wait for."""
        if self.child and self.child.process.poll() is None:
            return True
        if self.child and (status := self.child.stop()):
            text = self.log.read_bytes()[self._logged :].decode(errors="replace")
            self.failure = next(
                iter(re.findall(r"^error: (.*)", text, re.M)), f"exit status {status}"
            )
        if self.failure or not self.commands:
            return False
        if not self.child:
            self._started = time.monotonic()
            note(f"Starting {self.name}. Its log is {self.log}")
        with self.log.open("ab") as log:
            self._logged = log.tell()
            self.child = Child(self.commands.pop(0), log, self.variables)
        return True

    def ending(self) -> str:
        took = duration(time.monotonic() - self._started)
        return f"failed: {self.failure}" if self.failure else f"done in {took}"
