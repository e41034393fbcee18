"""`nightly`: take in a day, train, judge and ship. Repeated, each step keeps what is finished."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bigfair.core.console import note, say
from bigfair.core.errors import BigfairError, GateError, InputError, error_of_status
from bigfair.core.options import flag_of, paths
from bigfair.core.process import run_child
from bigfair.core.uris import with_secret
from bigfair.etl.commands import etl_events, etl_prune
from bigfair.evaluate.commands import evaluate
from bigfair.evaluate.gates import DROP_GATES
from bigfair.inputs.files import read_toml
from bigfair.jobs.nightly.settings import (
    NightSettings,
    Step,
    StepOptions,
    StepTable,
    checked_flags,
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

_USUAL: StepTable = {"ranker": True, "last_days": 28}
_LAUNCHER_OF: dict[Step, str] = {
    **dict.fromkeys([etl_events, etl_prune, evaluate], "spark"),
    **dict.fromkeys([train, score], "gpus"),
    **dict.fromkeys([export, promote], "one_machine"),
}


class Night:
    def __init__(self, settings: NightSettings, file: Path, day: str) -> None:
        self.settings, self.options, self.day = settings, StepOptions(settings, file), day
        self.store = Store(settings.store)
        self.model = self.store.model(day)
        self._step = partial(run_step, settings)

    def run(self) -> Location:
        """Returns the day's model, which is then in production."""
        for name, launcher in self.settings.launchers:
            _require_program(launcher, name)
        if self.store.root.is_file():
            raise InputError(f"the store, {self.store.root}, is a file. Name a folder.")
        with locked(self.store.root, "store") as claim:
            try:
                self._work(claim)
            except GateError:
                self._tidy()  # or a site whose nights are held back would fill its disk
                raise
            self._tidy()
        return self.model

    def _work(self, claim: Claim) -> None:
        production = Production.read(self.store.production)
        if production.model == self.model.resolved():
            say(f"{self.model} is in production already: nothing to do.")
            return
        self._refuse_if_over(production)
        if experiment := production.experiment:
            note(f"Experiment {experiment.id} is running. While it lasts, no night is promoted.")
        baseline = baseline_for(self.store, production, self.settings.start_from)
        training, run = Training.of(self.settings, baseline), self.store.run(self.day)
        self._take_in_events(training.new_backbone, baseline.uri if baseline else None)
        if RUN.is_one(run) and not training.continues(Run.open(run), self.store.dataset):
            note(f"{run} began with other settings or samples, so it starts again.")
            discard_night(self.store, self.day, baseline)
        self._step(train, self.store.dataset, "--out", run, *training.flags)
        self._judge(run, baseline)
        if self.settings.refit:
            training = Training.of(self.settings, run, "--refit")
            run = self.store.refit(self.day)
            self._step(train, self.store.dataset, "--out", run, *training.flags)
        chosen = vars(self.options.selection).items()
        flags = [f"{flag_of(name)}={value}" for name, value in chosen if value is not None]
        self._step(export, run, "--dataset", self.store.dataset, "--out", self.model, *flags)
        claim.confirm()
        self._promote(judged_against=production.model)

    def _tidy(self) -> None:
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
        tables = f"--events={settings.events}", f"--news={settings.news}"
        flags = [*self.options.etl, *(f"--tokenizer={name}" for name in tokenizers if name)]
        flags += [f"--until={self.day}", "--check" if settings.check else "--accept-day=all"]
        self._step(etl_events, *tables, "--out", self.store.dataset, *flags)

    def _judge(self, run: Location, baseline: Location | None) -> None:
        runs, dataset = [baseline, run] if baseline else [run], self.store.dataset
        for each in runs:
            flags = []
            if self.options.scores_front_page:
                step = self.options.selection.step_of(Run.open(each))
                flags = ["--front-page", f"--checkpoint={step}"]
            self._step(score, each, "--dataset", dataset, *flags)
        self._step(etl_prune, dataset, f"--keep={self.settings.keep_versions}")
        flags, report = self.options.evaluate, self.store.report(self.day)
        if not baseline:  # These gates compare two runs.
            flags = [flag for flag in flags if flag.partition("=")[0] not in DROP_GATES]
        self._step(evaluate, *runs, "--dataset", dataset, "--out", report, *flags)
        if not (report / PAGE).is_file():
            raise _did_nothing("evaluate", f"there is no {report / PAGE}")

    def _promote(self, judged_against: Location | None) -> None:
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
        gate = ("--dataset", self.store.dataset) if self.settings.check_front_page else ()
        self._step(promote, self.model, "--to", self.store.production, *gate)
        _require_in_production(self.store, self.model)


def go_back(settings: NightSettings) -> Location:
    """Returns the model that is then in production. A night that is running will not promote."""
    store = Store(settings.store)
    _require_program(settings.launchers.one_machine, "one_machine")
    if not (earlier := Production.read(store.production).way_back):
        raise InputError(f"{store.production} has no earlier model to go back to.")
    run_step(settings, promote, "--back", "--to", store.production)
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
            flags, asked = checked_flags(train, table, "[train]", *start, *more)
            return cls(flags, resolve_settings(asked.preset, asked.config, asked.chosen_settings()))

        if source:
            warm = with_defaults(_USUAL, f"--init-from={with_secret(source.uri)}")
            ours, theirs = vars(warm.settings), vars(settings_of(Run.open(source)))
            if not (changed := [name for name in ARCHITECTURAL if ours[name] != theirs[name]]):
                return warm
            note(f"{source} has another {changed[0]}, so this night trains from scratch.")
        has_gpu = night.launchers.gpus or torch.cuda.is_available()
        usual = {"preset": "fast" if has_gpu else "laptop"} | _USUAL
        model = Production.read(Store(night.store).production).model
        if model and (record := ModelFolder.open(model).record).is_starter:
            usual["backbone"] = record.settings["backbone"]  # It suits the site's language.
        return with_defaults(usual)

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


def run_step(settings: NightSettings, step: Step, *arguments: str | Location) -> None:
    """In this process, or through a launcher that starts it on a cluster."""
    words = [with_secret(each.uri) if isinstance(each, Location) else each for each in arguments]
    if _LAUNCHER_OF[step] != "spark":
        words += [f"--plugin={file}" for file in settings.plugins]
    if launcher := getattr(settings.launchers, _LAUNCHER_OF[step]):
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
