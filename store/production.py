"""Which exported model is in production: a small folder that names it, and those before it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator

from bigfair.core.errors import InputError
from bigfair.core.hashing import KEY_BITS, key_of
from bigfair.store.documents import VERSION_PATH, Document, Versions
from bigfair.store.location import Location
from bigfair.store.ownership import FolderKind, was_begun_as

CONTROL, CANDIDATE = "control", "candidate"

_KIND = "production folder"
_COPY = "production.json"
_REMEMBERED_MODELS = 100


def _name_of(place: Location | None, stored: Any) -> str:
    """Local paths are relative to the folder, so that a container can mount them anywhere."""
    if place and place.local and stored.context.local:
        return os.path.relpath(place.resolved().path, stored.context.resolved().path)
    return place.stored_name if place else ""


def _place_of(name: str, stored: Any) -> Location | None:
    if "://" in name:
        return Location.stored(name, stored.context).resolved()
    folder = stored.context.resolved().path
    return Location.of(os.path.join(folder, name)).resolved() if name else None


_Place = Annotated[Location, PlainValidator(_place_of), PlainSerializer(_name_of)]
_PlaceOrNone = Annotated[Location | None, PlainValidator(_place_of), PlainSerializer(_name_of)]


class Assignment(NamedTuple):
    """A reader's arm, as the service's log names it. All is None outside an experiment."""

    arm: str | None = None
    arm_share: float | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Experiment:
    """A share of readers gets the candidate. The rest get the model in production, the control."""

    id: str
    candidate: _Place
    share: Annotated[float, Field(gt=0, lt=1)]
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


class Production(Document):
    """The model in production and its history, with the latest last. Format 1 has only the models."""

    model_config = ConfigDict(frozen=False)
    NEWEST_FORMAT = 2

    format_version: int = NEWEST_FORMAT
    models: list[_Place]  # the one in production, and the way back
    withdrawn: list[_Place] = []  # by going back
    # The run that a user named for a model, or for there being none.
    runs: dict[_PlaceOrNone, _Place] = {}
    has_taken_in_files: bool = False  # by `nightly --take-in`
    experiment: Experiment | None = None

    @classmethod
    def read(cls, folder: Location) -> "Production":
        return _published_in(folder) or cls(models=[])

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


def _published_in(folder: Location) -> Production | None:
    """None for any other kind of folder, though a run or a dataset has a versions/ too."""
    if folder.is_folder() and ((folder / _COPY).exists() or was_begun_as(folder, _KIND)):
        return Versions(folder, _COPY, Production).current()
    return None


PRODUCTION = FolderKind(
    name=_KIND,
    paths=(r"production\.json", VERSION_PATH),
    is_one=lambda folder: _published_in(folder) is not None,
)


@contextmanager
def changing_production(folder: Location) -> Iterator[Production]:
    """Yields the record to change, and publishes it in one step when the block ends."""
    with PRODUCTION.claim(folder) as held:
        production = Production.read(folder)
        yield production
        for model in [*production.models, *production.candidates]:
            if model.local and not folder.local:
                raise InputError(
                    f"{model} is on this machine, and {folder} is not. Export it to a URI."
                )
        production.format_version = Production.NEWEST_FORMAT
        del production.models[:-_REMEMBERED_MODELS]
        held.confirm()
        Versions(folder, _COPY, Production).publish_and_forget(production)
