"""`nightly`: take in a day, train, judge and ship. Repeated, each step keeps what is finished."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import torch

from bigfair.core.console import note
from bigfair.core.errors import BigfairError, GateError, InputError, error_of_status
from bigfair.core.options import paths
from bigfair.core.process import run_child
from bigfair.core.uris import with_secret
from bigfair.etl.commands import etl_events, etl_prune
from bigfair.evaluate.commands import evaluate
from bigfair.inputs.files import read_toml
from bigfair.jobs.nightly.settings import (
    TRAIN,
    NightSettings,
    Step,
    StepOptions,
    StepTable,
    parser_of,
)
from bigfair.jobs.nightly.store import Store, baseline_for, discard_night, remove_old_nights
from bigfair.model.registry import find_model, load_plugins
from bigfair.recommend.commands import export
from bigfair.report.page import PAGE
from bigfair.serve.commands import promote
from bigfair.store.dataset import Dataset
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.ownership import Claim, locked
from bigfair.store.production import Production
from bigfair.store.run import RUN, Run
from bigfair.train.commands import score, train
from bigfair.train.presets import resolve_settings, settings_of
from bigfair.train.runs import edited_parts, refuse_other_settings
from bigfair.train.settings import ARCHITECTURAL, TrainSettings

_USUAL = {"ranker": True, "last_days": 28}


def run_night(settings: NightSettings, file: Path, day: date) -> tuple[Location, bool]:
    """The day's model, which is in production, and whether it was there before."""
    options, store = StepOptions.of(settings, file), Store.at(settings.store)
    for name, launcher in settings.launchers:
        _require_program(launcher, name)
    if store.root.is_file():
        raise InputError(f"the store, {store.root}, is a file. Name a folder.")
    with locked(store.root, "store") as claim:
        night = _Night(settings, options, store, str(day), claim)
        if not (was_there := night.is_in_production()):
            try:
                night.work()
            except GateError:
                night.tidy()  # or a site whose nights are held back would fill its disk
                raise
        night.tidy()
    return night.model, was_there


def go_back(settings: NightSettings) -> Location:
    """Returns the model that is then in production. A night that is running will not promote."""
    store, launcher = Store.at(settings.store), settings.launchers.one_machine
    _require_program(launcher, "one_machine")
    if not (earlier := Production.read(store.production).way_back):
        raise InputError(f"{store.production} has no earlier model to go back to.")
    run_step(launcher, promote, "--back", "--to", store.production, *_plugins(settings))
    _require_in_production(store, earlier)
    return earlier


@dataclass(frozen=True)
class Training:
    flags: list[str]
    settings: TrainSettings

    @classmethod
    def of(cls, night: NightSettings, source: Location | None, *more: str) -> "Training":
        load_plugins(paths(night.plugins))
        in_config = read_toml(Path(night.train["config"])) if "config" in night.train else {}

        def with_defaults(usual: StepTable, *start: str) -> "Training":
            table = {name: usual[name] for name in usual if name not in in_config} | night.train
            flags = [*TRAIN.flags(table, "[train]"), *start, *more]
            asked = TRAIN.parsed(flags, "[train]")
            return cls(flags, resolve_settings(asked.preset, asked.config, asked.chosen_settings()))

        if source:
            warm = with_defaults(_USUAL, f"--init-from={with_secret(source.uri)}")
            ours, theirs = vars(warm.settings), vars(settings_of(Run.open(source)))
            if not (changed := [name for name in ARCHITECTURAL if ours[name] != theirs[name]]):
                return warm
            note(f"{source} has another {changed[0]}, so this night trains from scratch.")
        has_gpu = night.launchers.gpus or torch.cuda.is_available()
        preset = {"preset": "fast" if has_gpu else "laptop"}
        return with_defaults(preset | _USUAL | _backbone_of_starter(night))

    @property
    def new_backbone(self) -> str | None:
        is_fresh, reads = not self.settings.init_from, find_model(self.settings.model).reads
        return self.settings.backbone if is_fresh and reads == "backbone" else None

    def continues(self, run: Run, dataset: Location) -> bool:
        """Whether the run began with these settings and plugins, and on the samples of today."""
        try:
            refuse_other_settings(run, self.settings)
            has_samples = run.dataset().sample_files() == Dataset.open(dataset).sample_files()
            return has_samples and not edited_parts(run.record, self.settings)
        except InputError:
            return False


def _backbone_of_starter(night: NightSettings) -> StepTable:
    """It was chosen for the site's language, which a preset's may not know."""
    model = Production.read(Store.at(night.store).production).model
    record = ModelFolder.open(model).record if model else None
    return {"backbone": record.settings["backbone"]} if record and record.is_starter else {}


@dataclass(frozen=True)
class _Night:
    settings: NightSettings
    options: StepOptions
    store: Store
    day: str
    claim: Claim

    @property
    def model(self) -> Location:
        return self.store.model(self.day)

    def is_in_production(self) -> bool:
        return Production.read(self.store.production).model == self.model.resolved()

    def work(self) -> None:
        production = Production.read(self.store.production)
        self._refuse_if_over(production)
        if experiment := production.experiment:
            note(f"Experiment {experiment.id} is running. While it lasts, no night is promoted.")
        baseline = baseline_for(self.store, production, self.settings.start_from)
        training, run = Training.of(self.settings, baseline), self.store.run(self.day)
        self._take_in_events(training.new_backbone, baseline.uri if baseline else None)
        if RUN.is_one(run) and not training.continues(Run.open(run), self.store.dataset):
            note(f"{run} began with other settings or samples, so it starts again.")
            discard_night(self.store, self.day, baseline)
        self._train(run, training)
        self._judge(baseline)
        self._export()
        self._promote(production.model)

    def tidy(self) -> None:
        if keep := self.settings.keep_nights:
            remove_old_nights(self.store, keep, self.settings.start_from)

    def _refuse_if_over(self, production: Production) -> None:
        by_hand = f"bigfair promote {self.model} --to {self.store.production}"
        model = self.model.resolved()
        if model in production.candidates:  # A new export would change that arm.
            raise GateError(
                f"the night of {self.day} is done, and its model is the candidate of an "
                f"experiment. To give it to all readers: {by_hand}"
            )
        if model in production.withdrawn:
            raise GateError(
                f"the night of {self.day} was withdrawn. To promote it anyway: {by_hand}"
            )
        if model in production.models:
            raise InputError(
                f"the night of {self.day} is done, and {production.model} has replaced its model. "
                f"To return to it: {by_hand}"
            )

    def _take_in_events(self, *tokenizers: str | None) -> None:
        settings = self.settings
        places = f"--events={settings.events}", f"--news={settings.news}", "--out"
        flags = [*self.options.etl, *(f"--tokenizer={name}" for name in tokenizers if name)]
        flags += [f"--until={self.day}", "--check" if settings.check else "--accept-day=all"]
        run_step(settings.launchers.spark, etl_events, *places, self.store.dataset, *flags)

    def _train(self, run: Location, training: Training) -> None:
        flags = *training.flags, *_plugins(self.settings)
        run_step(self.settings.launchers.gpus, train, self.store.dataset, "--out", run, *flags)

    def _judge(self, baseline: Location | None) -> None:
        launchers, options, store = self.settings.launchers, self.options, self.store
        runs = [*filter(None, [baseline]), store.run(self.day)]
        dataset = "--dataset", store.dataset
        for run in runs:
            flags = _plugins(self.settings)
            if options.scores_front_page:
                step = options.selection.step_of(Run.open(run))
                flags += ["--front-page", f"--checkpoint={step}"]
            run_step(launchers.gpus, score, run, *dataset, *flags)
        keep = f"--keep={self.settings.keep_versions}"
        run_step(launchers.spark, etl_prune, store.dataset, keep)
        gates = options.evaluate if baseline else options.evaluate_alone
        report = store.report(self.day)
        run_step(launchers.spark, evaluate, *runs, *dataset, "--out", report, *gates)
        if not (report / PAGE).is_file():
            raise _did_nothing("evaluate", f"there is no {report / PAGE}")

    def _export(self) -> None:
        run, selection = self.store.run(self.day), self.options.selection
        if self.settings.refit:
            self._train(self.store.refit(self.day), Training.of(self.settings, run, "--refit"))
            run = self.store.refit(self.day)
        chosen = {name.replace("_", "-"): value for name, value in vars(selection).items()}
        flags = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
        places = run, "--dataset", self.store.dataset, "--out", self.model
        launcher = self.settings.launchers.one_machine
        run_step(launcher, export, *places, *flags, *_plugins(self.settings))

    def _promote(self, judged_against: Location | None) -> None:
        self.claim.confirm()
        production = Production.read(self.store.production)
        if experiment := production.experiment:
            raise GateError(
                f"{self.model} has passed its gates, but is not promoted while experiment "
                f"{experiment.id} runs. Both of its arms stay.\nEnd it with `bigfair promote "
                f"{experiment.candidate} --to {self.store.production}`, or with --back."
            )
        if (model := production.model) != judged_against:
            raise GateError(
                f"{model} was put in production while this night ran, so {self.model} is not "
                "promoted. The next night starts from what is in production."
            )
        note(f"Promoting {self.model}")
        launcher, plugins = self.settings.launchers.one_machine, _plugins(self.settings)
        gate = ("--dataset", self.store.dataset) if self.settings.check_front_page else ()
        run_step(launcher, promote, self.model, "--to", self.store.production, *gate, *plugins)
        _require_in_production(self.store, self.model)


def _plugins(settings: NightSettings) -> list[str]:
    return [f"--plugin={file}" for file in settings.plugins]


def _require_in_production(store: Store, model: Location) -> None:
    production = Production.read(store.production)
    if production.model != model.resolved():
        raise _did_nothing("promote", f"{store.production} does not name {model}")
    if production.experiment:
        raise _did_nothing("promote", f"experiment {production.experiment.id} goes on")


def _did_nothing(command: str, sign: str) -> BigfairError:
    return BigfairError(
        f"`{command}` exited with 0, but {sign}.\n"
        "Its launcher must wait for the step, pass on its exit status and see the same store."
    )


def _require_program(launcher: Sequence[str], name: str) -> None:
    if launcher and not shutil.which(launcher[0]):
        raise InputError(
            f"the {name} launcher begins with {launcher[0]}, and there is no such program here.\n"
            "Give its whole path, or put it on PATH."
        )


def run_step(launcher: Sequence[str], step: Step, *arguments: str | Location) -> None:
    """In this process, or through a launcher that starts it on a cluster."""
    words = [with_secret(each.uri) if isinstance(each, Location) else each for each in arguments]
    if launcher:
        command = step.__name__.replace("_", " ")
        status = run_child([*launcher, *command.split(), *words], command)
        if status == GateError.exit_status:
            raise GateError(f"`{command}` held the night back.")
        if status:
            raise error_of_status(status)(f"`{command}` failed with exit status {status}.")
        return
    parser = parser_of(step)
    try:  # Here Spark and torch start once a night, and no step can outlive it.
        parser.invoke(parser.make_context("", words))
    except BigfairError as error:
        error.result = None  # The step has printed it, and it is not the night's.
        raise
