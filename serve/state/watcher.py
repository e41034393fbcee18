"""Following the production folder: another model, or an experiment. One that fails changes nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.serve.state.arms import Arm, RunningExperiment
from bigfair.serve.state.log import Log, StateAway
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import Experiment, Production, promoted_models

SECONDS_BEFORE_ANOTHER_TRY = 10  # A model that failed may have been half copied.


def first_model(place: str, log: Log) -> ServedModel:
    """If the promoted one is damaged, the latest before it that works. A restart must not fail."""
    try:
        return ServedModel(ModelFolder.open(Location.of(place).resolved()), log)
    except InputError:
        for earlier in reversed(promoted_models(Location.of(place))[:-1]):
            with suppress(InputError):
                return ServedModel(ModelFolder.open(earlier), log)
        raise


class _Failure(NamedTuple):
    folder: ModelFolder
    cause: str
    until: float


class ModelWatcher:
    def __init__(self, place: str, control: Arm) -> None:
        self.trouble: str | None = None  # why what was promoted is not what is served
        # None until both of its models are loaded, so that no reader is given an arm in name only.
        self.experiment: RunningExperiment | None = None
        self._place, self._control, self._log = place, control, control.replica.log
        self._failure: _Failure | None = None
        self._encoder_before: list[str] = []  # of the model that `--back` would return to

    def arms(self) -> list[Arm]:
        running = self.experiment
        return [self._control, running.candidate] if running else [self._control]

    def look(self) -> None:
        try:
            self._follow_production()
        except Exception as error:  # Whatever is wrong with it, the old model serves on.
            if str(error) != self.trouble:
                warn(f"keeping model {self._control.replica.model.identity}: {error}")
            self.trouble = str(error)
        else:
            self.trouble = None

    def _follow_production(self) -> None:
        """Past any link, so that all files are one model's even if the link moves meanwhile."""
        production = Production.read(location := Location.of(self._place).resolved())
        if self.experiment and self.experiment.plan != production.experiment:
            note(f"Experiment {self.experiment.plan.id} is over.")
            self.experiment = None
        self._keep_current(self._control, ModelFolder.open(production.model or location))
        if plan := production.experiment:
            candidate = ModelFolder.open(plan.candidate)
            if self.experiment:  # `forget` changes a model where it lies.
                self._keep_current(self.experiment.candidate, candidate)
            else:
                self._begin(plan, candidate)

    def _keep_current(self, arm: Arm, folder: ModelFolder) -> None:
        if folder == arm.replica.model.folder:
            return
        before = arm.replica.model.recommender.encoders.identity
        with self._trying(folder):
            arm.replica.swap(ServedModel(folder, self._log))
        self._encoder_before = [before]
        self._remove_unused_vectors()
        note(f"Now serving model {folder.record.identity}, from {folder.location}")

    def _begin(self, plan: Experiment, folder: ModelFolder) -> None:
        with self._trying(folder):
            candidate = Arm(Replica(self._log, ServedModel(folder, self._log)))
        self._control.show_changes()  # It may have been swapped a moment ago.
        # From a whole second, since many trackers give no finer time.
        self.experiment = RunningExperiment(plan, candidate, since=int(time.time()) * 10**6)
        self._remove_unused_vectors()
        note(
            f"Experiment {plan.id}: {100 * plan.share:g}% of readers get model "
            f"{folder.record.identity}, from {folder.location}"
        )

    @contextmanager
    def _trying(self, folder: ModelFolder) -> Iterator[None]:
        failure = self._failure
        if failure and failure.folder == folder and time.monotonic() < failure.until:
            raise BigfairError(failure.cause)
        try:
            yield
        except Exception as error:
            until = time.monotonic() + SECONDS_BEFORE_ANOTHER_TRY
            self._failure = _Failure(folder, str(error), until)
            raise

    def _remove_unused_vectors(self) -> None:
        used = [arm.replica.model.recommender.encoders.identity for arm in self.arms()]
        with suppress(StateAway):
            self._log.remove_vectors(but_of=[*used, *self._encoder_before])
