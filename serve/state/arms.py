"""The models that answer, as the production folder names them: the control, and any candidate.

Each has a replica of its own. So both see every write, and neither can change the other's counts.
A promoted model that fails to load changes nothing.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.recommend.arguments import microseconds_now
from bigfair.recommend.lists import Lister
from bigfair.serve.state.log import StateAway, StateLog
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import CANDIDATE, CONTROL, Experiment, Production

_IDLE_SECONDS = 600  # After so long without a request, as in a replay, nothing is kept prepared.
_PAUSE_FACTOR = 9  # It pauses nine times as long as it worked, and so takes a tenth of a core.

SECONDS_BEFORE_ANOTHER_TRY = 10  # A model that failed may have been half copied.


class Prepared(NamedTuple):
    """What requests rank with. It is built in the background, so none waits for an edit or event."""

    model: ServedModel
    lister: Lister
    counter: PopularityCounter
    changes: int  # the counter's
    minute: int


class ServedArm:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._prepared: Prepared | None = None
        self._preparing = threading.Lock()
        self._last_request = self._paused_until = -math.inf

    @property
    def answering(self) -> ServedModel:
        prepared = self._prepared
        return prepared.model if prepared else self.replica.model

    def prepared_for_request(self) -> Prepared | None:
        self._last_request = time.monotonic()
        return self._prepared

    def show_changes(self) -> None:
        """When this returns, answers have the replica's model and edits."""
        self.replica.apply_edits()
        if self._prepared:
            self.prepare()

    def keep_prepared(self) -> None:
        if time.monotonic() > self._last_request + _IDLE_SECONDS:
            self._prepared = None
        else:
            self.prepare(with_late_events=time.monotonic() > self._paused_until)

    def prepare(self, with_late_events: bool = True) -> Prepared:
        with self._preparing:
            began, model, prepared = time.thread_time(), self.replica.model, self._prepared
            recommender, minute = model.recommender, microseconds_now() // MICROSECONDS_PER_MINUTE
            counter, changes = recommender.counter, recommender.counter.changes
            if (
                prepared
                and (prepared.counter, prepared.minute) == (counter, minute)
                and prepared.lister.catalogue is recommender.catalogue
                and (prepared.changes == changes or not with_late_events)
            ):
                return prepared
            lister, now = recommender.lister_at(None)
            lister.warm_up(now)
            prepared = self._prepared = Prepared(model, lister, counter, changes, minute)
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)
            return prepared

    def is_behind(self, counter: PopularityCounter, changes: int) -> bool:
        """Whether requests would miss some of the counter's first `changes`."""
        prepared = self._prepared
        return prepared is not None and prepared.counter is counter and prepared.changes < changes


def first_model(place: str, log: StateLog) -> ServedModel:
    """The promoted model, or if it is damaged the latest one that loads, so that a restart works."""
    try:
        return ServedModel(ModelFolder.open(Location.of(place).resolved()), log)
    except InputError:
        for earlier in reversed(Production.read(Location.of(place)).models[:-1]):
            with suppress(InputError):
                return ServedModel(ModelFolder.open(earlier), log)
        raise


class RunningExperiment(NamedTuple):
    """An experiment whose two models this worker has loaded."""

    plan: Experiment
    candidate: ServedArm
    since: int  # in microseconds


class _Failure(NamedTuple):
    folder: ModelFolder
    cause: str
    until: float


class ModelWatcher:
    def __init__(self, place: str, control: ServedArm) -> None:
        self.trouble: str | None = None  # why what was promoted is not what is served
        # None until both of its models are loaded, so that each reader really gets their arm's.
        self.experiment: RunningExperiment | None = None
        self._place, self._control, self._log = place, control, control.replica.log
        self._failure: _Failure | None = None
        self._encoder_before: list[str] = []  # of the model that `--back` would return to

    def arms(self) -> list[ServedArm]:
        running = self.experiment
        return [self._control, running.candidate] if running else [self._control]

    def poll(self) -> None:
        try:
            self._follow_production()
        except Exception as error:  # Whatever is wrong with it, the old model serves on.
            if str(error) != self.trouble:
                warn(f"keeping model {self._control.replica.model.identity}: {error}")
            self.trouble = str(error)
        else:
            self.trouble = None

    def _follow_production(self) -> None:
        """Links are resolved first, so that all files are one model's even if a link moves meanwhile."""
        production = Production.read(location := Location.of(self._place).resolved())
        if self.experiment and self.experiment.plan != production.experiment:
            note(f"Experiment {self.experiment.plan.id} is over.")
            self.experiment = None
        control = ModelFolder.open(production.model or location)
        if self.experiment:
            self._require_tested(self.experiment.plan, CONTROL, control)
        self._keep_current(self._control, control)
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

    def _keep_current(self, arm: ServedArm, folder: ModelFolder) -> None:
        if folder == arm.replica.model.folder:
            return
        before = arm.replica.model.recommender.encoders.identity
        with self._backing_off(folder):
            arm.replica.swap(ServedModel(folder, self._log))
        self._encoder_before = [before]
        self._remove_unused_vectors()
        note(f"Now serving model {folder.record.identity}, from {folder.location}")

    def _begin(self, plan: Experiment, folder: ModelFolder) -> None:
        with self._backing_off(folder):
            candidate = ServedArm(Replica(self._log, ServedModel(folder, self._log)))
        self._control.show_changes()  # It may have been swapped a moment ago.
        # From a whole second, since many trackers give no finer time.
        self.experiment = RunningExperiment(plan, candidate, since=int(time.time()) * 10**6)
        self._remove_unused_vectors()
        note(
            f"Experiment {plan.id}: {100 * plan.share:g}% of readers get model "
            f"{folder.record.identity}, from {folder.location}"
        )

    @contextmanager
    def _backing_off(self, folder: ModelFolder) -> Iterator[None]:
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
