"""Which exported model is in production: a small folder that names it, and those before it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import Field

from bigfair.core.errors import InputError
from bigfair.core.hashing import KEY_BITS, key_of
from bigfair.store.documents import VERSION_PATH, Document, Record, Versions
from bigfair.store.location import Location
from bigfair.store.ownership import FolderKind, was_begun_as

CONTROL, CANDIDATE = "control", "candidate"

_KIND = "production folder"
_COPY = "production.json"
_REMEMBERED_MODELS = 100
_NO_MODEL = ""


class Assignment(NamedTuple):
    """A reader's arm, as the service's log names it. All is None outside an experiment."""

    arm: str | None = None
    arm_share: float | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Experiment:
    """A share of readers gets the candidate. The rest get the model in production, the control."""

    id: str
    candidate: Location
    share: float
    identities: dict[str, str] = field(default_factory=dict)  # by arm. Release 0.3 kept none.

    def require_tested(self, arm: str, identity: str) -> None:
        if self.identities.get(arm, identity) != identity:
            raise InputError(
                f"the {arm}'s folder holds another model than when experiment {self.id} began.\n"
                "Begin a new experiment with promote --share, or end this one with promote --back."
            )

    def assign(self, user_id: str) -> Assignment:
        """The arm is a hash of the ids, so that replicas agree without coordination."""
        if key_of(f"{self.id}\0{user_id}") < self.share * 2**KEY_BITS:
            return Assignment(CANDIDATE, self.share, self.id)
        return Assignment(CONTROL, round(1 - self.share, 15), self.id)


class _StoredExperiment(Record):
    id: str
    candidate: str
    share: float = Field(gt=0, lt=1)
    identities: dict[str, str] = {}


class Promotions(Document):
    """`Production` as it is stored. Format 1 has only the models."""

    NEWEST_FORMAT = 2

    format_version: int = NEWEST_FORMAT
    # Local paths are relative, so that a container can mount them anywhere.
    models: list[str]
    withdrawn: list[str] = []
    runs: dict[str, str] = {}
    has_taken_in_files: bool = False
    experiment: _StoredExperiment | None = None


@dataclass
class Production:
    """The model in production and its history. Locations are resolved, and the latest is last."""

    models: list[Location]  # the one in production, and before it the way back
    withdrawn: list[Location]  # by going back
    runs: dict[Location | None, Location]  # that a user named for a model, or for there being none
    has_taken_in_files: bool  # by `nightly --take-in`
    experiment: Experiment | None

    @classmethod
    def read(cls, folder: Location) -> "Production":
        stored = _promotions(folder) or Promotions(models=[])
        experiment = None
        if plan := stored.experiment:
            candidate = _located(plan.candidate, folder)
            experiment = Experiment(plan.id, candidate, plan.share, plan.identities)
        return cls(
            models=[_located(name, folder) for name in stored.models],
            withdrawn=[_located(name, folder) for name in stored.withdrawn],
            runs={
                None if model == _NO_MODEL else _located(model, folder): _located(run, folder)
                for model, run in stored.runs.items()
            },
            has_taken_in_files=stored.has_taken_in_files,
            experiment=experiment,
        )

    @property
    def model(self) -> Location | None:
        return self.models[-1] if self.models else None

    @property
    def candidates(self) -> list[Location]:
        """The experiment's, or none."""
        return [self.experiment.candidate] if self.experiment else []

    def promote(self, model: Location) -> None:
        self.experiment, model = None, model.resolved()
        self.models = [*self._sound_models(other_than=model), model]
        self.withdrawn = [each for each in self.withdrawn if each != model]

    def begin_experiment(
        self, model: Location, share: float, identities: dict[str, str]
    ) -> Experiment:
        """A repeated command changes nothing. Another share or model is another experiment, drawn anew.

        Within one, readers would move between arms, and the arms would weigh the days unequally.
        """
        model, running = model.resolved(), self.experiment
        if not (running and running == Experiment(running.id, model, share, identities)):
            name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            running = self.experiment = Experiment(name, model, share, identities)
        return running

    @property
    def way_back(self) -> Location | None:
        """The control of an experiment, and otherwise the model before."""
        if self.experiment:
            return self.model
        return next(reversed(self._sound_models(other_than=self.model)), None)

    def go_back(self) -> Location | None:
        if earlier := self.way_back:
            self.withdrawn += self.candidates or self.models[-1:]
            self.promote(earlier)
        return earlier

    def _sound_models(self, other_than: Location | None) -> list[Location]:
        return [each for each in self.models if each not in (other_than, *self.withdrawn)]

    def models_that_must_stay(self, latest: int) -> list[Location]:
        """The `latest` promoted models, at least two so that --back works, and any candidate."""
        return [*self.models[-max(latest, 2) :], *self.candidates]

    def _stored(self, folder: Location) -> Promotions:
        experiment = None
        if plan := self.experiment:
            candidate = _named(plan.candidate, folder)
            experiment = _StoredExperiment.model_validate(vars(plan) | {"candidate": candidate})
        return Promotions(
            models=[_named(model, folder) for model in self.models[-_REMEMBERED_MODELS:]],
            withdrawn=[_named(model, folder) for model in self.withdrawn],
            runs={
                _named(model, folder) if model else _NO_MODEL: (
                    _named(run, folder) if folder.local else run.stored_name
                )
                for model, run in self.runs.items()
            },
            has_taken_in_files=self.has_taken_in_files,
            experiment=experiment,
        )


def _promotions(folder: Location) -> Promotions | None:
    """None for any other kind of folder, though a run or a dataset has a versions/ too."""
    if folder.is_folder() and ((folder / _COPY).exists() or was_begun_as(folder, _KIND)):
        return Versions(folder, _COPY, Promotions).current()
    return None


PRODUCTION = FolderKind(
    name=_KIND,
    paths=(r"production\.json", VERSION_PATH),
    is_one=lambda folder: _promotions(folder) is not None,
)


@contextmanager
def changing_production(folder: Location) -> Iterator[Production]:
    """Yields the record to change, and publishes it in one step when the block ends."""
    with PRODUCTION.claim(folder) as held:
        production = Production.read(folder)
        yield production
        stored = production._stored(folder)
        held.confirm()
        Versions(folder, _COPY, Promotions).publish_and_forget(stored)


def _named(model: Location, folder: Location) -> str:
    if not model.local:
        return model.stored_name
    if not folder.local:
        raise InputError(f"{model} is on this machine, and {folder} is not. Export it to a URI.")
    return os.path.relpath(model.resolved().path, folder.resolved().path)


def _located(name: str, folder: Location) -> Location:
    if "://" in name:
        return Location.stored(name, folder).resolved()
    is_whole = os.path.isabs(name)
    return Location.of(name if is_whole else os.path.join(folder.resolved().path, name)).resolved()
