"""Running a study's cells, each in processes of its own. A failed one stops no other."""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event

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
from bigfair.train.presets import REMEDY, unused_by, with_preset
from bigfair.train.runs import architecture_of, code_for, refuse_other_settings
from bigfair.train.settings import TrainSettings
from bigfair.train.start import backbone_for

# Each run is a folder of its own kind, and the report keeps its own list.
STUDY = FolderKind(
    name="study",
    paths=(r"cells/[^/]+\.(toml|log)", r"cache/frozen-\d+-[0-9a-f]{20}(\.safetensors)?"),
    is_one=lambda folder: (folder / LOCK_FILE).is_file() and (folder / "cells").is_folder(),
)
CACHE = "cache"  # a folder, which cells with the same frozen layers fill once
_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Runner:
    dataset: Dataset
    out: Path
    launcher: Sequence[str]  # all that comes before bigfair's own arguments
    plugins: Sequence[Path]
    gpus: Sequence[str] = ()  # to give each cell one of, as CUDA_VISIBLE_DEVICES names them

    def run_of(self, cell: Cell) -> Path:
        return self.out / "runs" / cell.name

    def begun(self, cell: Cell) -> Run | None:
        """Its run, if it has one with the code that its plugins have now."""
        folder = Location.of(self.run_of(cell))
        return Run.open(folder) if RUN.is_one(folder) and not self.edited_in(cell) else None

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
        runs = {cell.name: run for cell in cells if (run := self.begun(cell))}
        former = {c.variant for c in cells if c.name in runs and _recipe_is_gone(runs[c.name])}
        for cell in cells:
            if cell.variant in former and cell.name not in runs:
                raise InputError(
                    f"{self.out} has runs of {cell.variant} by a recipe that no longer exists, so "
                    f"{cell.name} would not be like them.\nLeave it out, or choose another --out."
                )
        is_older = any(predates_remedy(run.record.settings) for run in runs.values())
        off = {name: getattr(TrainSettings(), name) for name in REMEDY if is_older}
        settings = [with_preset(c.preset, off | c.overrides, runs.get(c.name)) for c in cells]
        return [replace(cell, settings=own) for cell, own in zip(cells, settings, strict=True)]

    def work_left(self, cell: Cell) -> list[str]:
        """Which of train and score remain. A cell that was begun with other settings is refused."""
        if not (run := self.begun(cell)):
            return ["train", "score"]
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
        needed: dict[str, str] = {}  # the first backbone with each vocabulary
        for backbone in dict.fromkeys(cell.settings.backbone for cell in cells if cell.is_big):
            with suppress(InputError):  # A resumed or warm run has a tokenizer of its own.
                tokenizer = load_tokenizer(backbone, self.dataset.stored_tokenizer(BERT))
                needed.setdefault(fingerprint(tokenizer), backbone)
        present = {table.fingerprint for table in tables}
        missing = [backbone for vocabulary, backbone in needed.items() if vocabulary not in present]
        if any(not cell.is_big for cell in cells) and all(table.name != WORDS for table in tables):
            missing.append(WORDS)
        return missing

    def add_token_tables(self, tokenizers: Sequence[str]) -> None:
        flags = [f"--tokenizer={name}" for name in tokenizers]
        command = [*BIGFAIR, "etl", "tokenize", self.dataset.location.uri, *flags]
        if flags and run_child(command, "etl tokenize", output=2):
            warn("the token tables could not be added, so the cells that need them will fail.")

    def run(self, cells: Sequence[Cell], jobs: int) -> dict[str, str]:
        """Up to `jobs` cells at a time. Returns why each cell that failed did."""
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cpus() // jobs)))
        shared = {"OMP_NUM_THREADS": threads} if jobs > 1 else {}
        free = SimpleQueue[dict[str, str]]()  # the variables of each job that has no cell
        for job in range(jobs):
            free.put(shared | ({_GPUS: self.gpus[job % len(self.gpus)]} if self.gpus else {}))

        def attempt(cell: Cell) -> tuple[str, str | None, float]:
            variables = free.get()
            began = time.monotonic()
            try:
                failure = None if stop.is_set() else self._train_and_score(cell, variables, stop)
            except Exception:
                stop.set()
                raise
            finally:
                free.put(variables)
            return cell.name, failure, time.monotonic() - began

        failures: dict[str, str] = {}
        with noting_termination() as stop, ThreadPoolExecutor(jobs) as pool:
            attempts = [pool.submit(attempt, cell) for cell in cells]
            for done, ended in enumerate(as_completed(attempts), 1):
                name, failure, seconds = ended.result()
                failures |= {name: failure} if failure else {}
                ending = f"failed: {failure}" if failure else f"done in {duration(seconds)}"
                if not stop.is_set():
                    note(f"[{done}/{len(cells)}] {name}: {ending}")
        if stop.is_set():
            raise BigfairError("stopped by a signal. Repeat the command to resume the study.")
        return failures

    def _train_and_score(self, cell: Cell, variables: dict[str, str], stop: Event) -> str | None:
        """Returns why it failed, if it did."""
        run, dataset = self.run_of(cell), self.dataset.location.uri
        if edited := self.edited_in(cell):
            kept = run.rename(f"{run}.until-{datetime.now(UTC):%Y%m%d-%H%M%S}")
            again = f"{cell.name} trains again. Its old run is {kept}"
            note(f"The {edited[0]} is not as it was, so {again}")
        config, log = (self.out / "cells" / f"{cell.name}.{kind}" for kind in ("toml", "log"))
        cache_folder = cell.settings.cache_folder or str(self.out / CACHE)
        Location.of(config).write(_as_toml(replace(cell.settings, cache_folder=cache_folder)))
        arguments = {
            "train": [dataset, "--out", str(run), "--config", str(config)],
            "score": [str(run), "--dataset", dataset],
        }
        plugins = [f"--plugin={file.absolute()}" for file in self.plugins]
        note(f"Starting {cell.name}. Its log is {log}")
        for step in self.work_left(cell):
            with log.open("ab") as output:
                command, logged = [*self.launcher, step, *arguments[step], *plugins], output.tell()
                with Child(command, output, variables) as child:
                    while child.process.poll() is None and not stop.is_set():
                        time.sleep(0.1)
            if (status := child.process.returncode) or stop.is_set():
                text = log.read_bytes()[logged:].decode(errors="replace")
                error = re.search(r"^error: (.+)", text, re.MULTILINE)
                return error[1] if error else f"exit status {status}"
        return None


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


def _recipe_is_gone(run: Run) -> bool:
    model, stored = architecture_of(run), run.record.settings
    has_basic_mix = model.popularity and not model.has_adaptive_mix
    return bool(retired_recipe(stored)) or (has_basic_mix and not stored.get("init_from"))


def _as_toml(settings: TrainSettings) -> bytes:
    text = partial(json.dumps, ensure_ascii=False)
    values = settings.without({"loss_terms", *unused_by(settings.model)})
    values |= {f"loss_terms.{text(name)}": weight for name, weight in settings.loss_terms.items()}
    lines = [f"{name} = {text(value)}\n" for name, value in values.items() if value is not None]
    return "".join(lines).encode()
