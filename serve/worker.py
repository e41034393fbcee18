"""All that one worker's routes share: the models that the production folder names, and the state.

The control answers, and in an experiment a candidate too. A model that fails to load changes nothing.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import listed, paths
from bigfair.events.ids import anonymous_ids, reader_of
from bigfair.model.kernels import limit_threads
from bigfair.model.registry import load_plugins
from bigfair.recommend.catalogue import Catalogue
from bigfair.serve.options import ServeOptions
from bigfair.serve.state import StateAway, StateLog
from bigfair.serve.state.entries import Entry, StoryFields
from bigfair.serve.state.log_writer import LogWriter
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.serve.state.state_copy import open_log
from bigfair.signals.live.events import Receipt
from bigfair.signals.totals import SECONDS_PER_DAY
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import CANDIDATE, CONTROL, Assignment, Experiment, Production
from bigfair.store.service import ServiceLog

SECONDS_BEFORE_ANOTHER_TRY = 10  # A model that failed may have been half copied.

PROBLEMS = {
    "state_away": "The service cannot reach its store, so new articles and clicks are refused.",
    "promoted_model_failed": "The newest model did not load, so an older one is answering.",
    "log_behind": "The log for training cannot be written, or is slow.",
    "counts_old": "No view or click has come for over a day, so what is popular is out of date.",
}


def first_model(place: str, log: StateLog) -> ServedModel:
    """The promoted model, or if it is damaged the latest one that loads, so that a restart works."""
    try:
        return ServedModel(ModelFolder.open(Location.of(place).resolved()), log)
    except InputError:
        for earlier in reversed(Production.read(Location.of(place)).models[:-1]):
            with suppress(InputError):
                return ServedModel(ModelFolder.open(earlier), log)
        raise


def open_replica(options: ServeOptions) -> Replica:
    limit_threads(options.workers)
    load_plugins(paths(options.plugin))
    try:
        (store := open_log(options.state)).head()  # to fail before the model loads
        replica = Replica(store, first_model(options.model, store))
    except StateAway as error:
        # Without its state it would show articles that were withdrawn.
        raise InputError(f"{error}.\nCheck --state, and that its server runs.") from error
    replica.try_writing()
    return replica


class RunningExperiment(NamedTuple):
    """One whose two models this worker has loaded, so that each reader really gets their arm's."""

    plan: Experiment
    candidate: Replica
    since: int  # in microseconds


class Worker:
    """Its `replica` is the control's, and takes the writes."""

    def __init__(self, options: ServeOptions) -> None:
        log = ServiceLog(Location.of(options.log)) if options.log else None
        self.replica = open_replica(options)
        self.options, self.histories = options, self.replica.histories
        self.experiment: RunningExperiment | None = None
        self.log_writer: LogWriter | None = None
        self._anonymous = anonymous_ids(listed(options.anonymous))
        self._model_trouble: str | None = None  # why what was promoted is not what is served
        self._failed: tuple[ModelFolder | None, str, float] = None, "", 0  # what, why, until when
        self._encoder_before: list[str] = []  # of the model that `--back` would return to
        if log:
            self.log_writer = LogWriter(log, self.replica, options.log_days, self.models)
            self.replica.erasure_lists.append(log.erasures)
        # The state may be a restored backup, so this comes before the first request.
        self.replica.restore_erasures()
        if self.log_writer:
            self.log_writer.restore_edits()
            self.replica.apply_edits()

    def arms(self) -> list[Replica]:
        running = self.experiment
        return [self.replica, running.candidate] if running else [self.replica]

    def models(self) -> list[ServedModel]:
        return [arm.model for arm in self.arms()]

    def arm_for(self, user_id: str | None) -> tuple[Replica, Assignment]:
        if not (user_id and (running := self.experiment)):
            return self.replica, Assignment()
        assignment = running.plan.assign(user_id)
        return running.candidate if assignment.arm == CANDIDATE else self.replica, assignment

    def reader(self, user_id: str | None) -> str | None:
        """None for one who is logged out."""
        return reader_of(user_id, self._anonymous)

    def catalogue_for(self, news_id: str) -> Catalogue:
        """The control's, unless only the candidate's export has the article."""
        catalogues = [model.recommender.catalogue for model in self.models()]
        return next((each for each in catalogues if news_id in each), catalogues[0])

    def article_id(self, written: str) -> str:
        return self.catalogue_for(written).own_id(written)

    def story(self, news_id: str) -> StoryFields | None:
        stories = (model.story(news_id, self.replica.state.edits) for model in self.models())
        return next(filter(None, stories), None)

    def unknown(self, ids: Iterable[str]) -> list[str]:
        """The ids that no arm has a row for."""
        for model in self.models():
            ids = model.recommender.catalogue.unknown(ids)
        return sorted(ids)

    def problems(self) -> dict[str, bool]:
        return {
            "state_away": bool(self.replica.trouble),
            "promoted_model_failed": bool(self._model_trouble),
            "log_behind": bool(self.log_writer and self.log_writer.is_behind),
            "counts_old": self.replica.answering.counts_age() > SECONDS_PER_DAY,
        }

    def write(self, entry: Entry) -> Receipt:
        """When this returns, the entry is stored, and each arm's state has it."""
        receipt = self.replica.write(entry)
        if running := self.experiment:
            running.candidate.follow()
        return receipt

    def follow(self) -> None:
        for arm in self.arms():
            arm.follow()

    def apply_edits(self) -> None:
        for arm in self.arms():
            arm.apply_edits()

    def keep_prepared(self) -> None:
        for arm in self.arms():
            arm.keep_prepared()

    def restore(self) -> None:
        """Write again the erasures and edits that the store lacks, at the next call if it is away."""
        with suppress(OSError, BigfairError):
            for arm in self.arms():
                arm.restore_from_memory()
            self.replica.restore_erasures()

    def follow_production(self) -> None:
        try:
            self._load_promoted_models()
        except Exception as error:  # Whatever is wrong with it, the old model serves on.
            if str(error) != self._model_trouble:
                warn(f"keeping model {self.replica.model.identity}: {error}")
            self._model_trouble = str(error)
        else:
            self._model_trouble = None

    def _load_promoted_models(self) -> None:
        """Links are resolved first, so that all files are one model's even if a link moves meanwhile."""
        production = Production.read(location := Location.of(self.options.model).resolved())
        if self.experiment and self.experiment.plan != production.experiment:
            note(f"Experiment {self.experiment.plan.id} is over.")
            self.experiment = None
        control = ModelFolder.open(production.model or location)
        if self.experiment:
            self._require_tested(self.experiment.plan, CONTROL, control)
        self._keep_current(self.replica, control)
        if plan := production.experiment:
            self._require_tested(plan, CONTROL, control)
            self._require_tested(plan, CANDIDATE, candidate := ModelFolder.open(plan.candidate))
            if self.experiment:  # `forget` changes a model where it lies.
                self._keep_current(self.experiment.candidate, candidate)
            else:
                self._begin(plan, candidate)

    def _require_tested(self, plan: Experiment, arm: str, folder: ModelFolder) -> None:
        """An arm is one model. If its folder holds another, no reader has an arm any more."""
        try:
            plan.require_tested(arm, folder.record.first_identity)
        except InputError:
            self.experiment = None
            raise

    def _keep_current(self, arm: Replica, folder: ModelFolder) -> None:
        if folder != arm.model.folder:
            with self._loading(folder) as model:
                before = arm.model.encoders.identity
                arm.swap(model)
                self._encoder_before = [before]
            note(f"Now serving model {model.identity}, from {folder.location}")

    def _begin(self, plan: Experiment, folder: ModelFolder) -> None:
        with self._loading(folder) as model:
            candidate = Replica(self.replica.log, model)
            self.replica.show_changes()  # It may have been swapped a moment ago.
            # From a whole second, since many trackers give no finer time.
            self.experiment = RunningExperiment(plan, candidate, since=int(time.time()) * 10**6)
        note(
            f"Experiment {plan.id}: {100 * plan.share:g}% of readers get model "
            f"{model.identity}, from {folder.location}"
        )

    @contextmanager
    def _loading(self, folder: ModelFolder) -> Iterator[ServedModel]:
        """Once the block has put the model to use, the vectors of unused ones are removed."""
        failed, cause, until = self._failed
        if folder == failed and time.monotonic() < until:
            raise BigfairError(cause)
        try:
            yield ServedModel(folder, self.replica.log)
        except Exception as error:
            self._failed = folder, str(error), time.monotonic() + SECONDS_BEFORE_ANOTHER_TRY
            raise
        used = [model.encoders.identity for model in self.models()]
        with suppress(StateAway):
            self.replica.log.remove_vectors(but_of=[*used, *self._encoder_before])
