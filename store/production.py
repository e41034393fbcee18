"""Which exported model is in production: a small folder that names it, and those before it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

from bigfair.core.errors import InputError
from bigfair.store.location import Location
from bigfair.store.lock import was_begun_as
from bigfair.store.ownership import FolderKind
from bigfair.store.records import Document
from bigfair.store.versions import VERSION_PATH, Versions

_KIND = "production folder"
_COPY = "production.json"
_REMEMBERED_MODELS = 100
_NO_MODEL = ""


class Promotions(Document):
    """`Production` as it is stored. Format 1 has only the models."""

    NEWEST_FORMAT = 2

    # Local paths are relative, so that a container can mount them anywhere.
    models: list[str]
    withdrawn: list[str] = []
    runs: dict[str, str] = {}
    held: date | None = None
    has_taken_in_files: bool = False


@dataclass
class Production:
    """All its locations are resolved, and in each list the latest is last."""

    models: list[Location]  # the one in production, and before it the way back
    withdrawn: list[Location]  # by going back
    runs: dict[Location | None, Location]  # that a user named for a model, or for there being none
    held: date | None  # a night that failed its health checks, until its events are taken in
    has_taken_in_files: bool  # those of deploy/nightly.sh, which once were the record

    @classmethod
    def read(cls, folder: Location) -> "Production":
        stored = _promotions(folder) or Promotions(models=[])
        return cls(
            models=[_located(name, folder) for name in stored.models],
            withdrawn=[_located(name, folder) for name in stored.withdrawn],
            runs={
                None if model == _NO_MODEL else _located(model, folder): _located(run, folder)
                for model, run in stored.runs.items()
            },
            held=stored.held,
            has_taken_in_files=stored.has_taken_in_files,
        )

    @property
    def model(self) -> Location | None:
        return self.models[-1] if self.models else None

    def promote(self, model: Location) -> None:
        if (model := model.resolved()) != self.model:
            self.models.append(model)
        self.withdrawn = [each for each in self.withdrawn if each != model]

    def go_back(self) -> None:
        self.withdrawn.append(self.models.pop())
        self.promote(self.models[-1])

    def models_that_must_stay(self, latest: int) -> list[Location]:
        """The one that is served and the way back: the `latest` promoted, and never just one."""
        return self.models[-max(latest, 2) :]

    def _stored(self, folder: Location) -> Promotions:
        stored = Promotions(
            models=[_named(model, folder) for model in self.models[-_REMEMBERED_MODELS:]],
            withdrawn=[_named(model, folder) for model in self.withdrawn],
            runs={
                _named(model, folder) if model else _NO_MODEL: (
                    _named(run, folder) if folder.local else run.uri
                )
                for model, run in self.runs.items()
            },
            held=self.held,
            has_taken_in_files=self.has_taken_in_files,
        )
        # For as long as format 1 holds it all, replicas of an earlier release can follow it.
        records_more = stored != Promotions(models=stored.models)
        return stored.model_copy(update={"format_version": 2 if records_more else 1})


def _promotions(folder: Location) -> Promotions | None:
    """A run or a dataset has a versions/ too, which is none of our business."""
    if folder.is_folder() and ((folder / _COPY).exists() or was_begun_as(folder, _KIND)):
        return _promotions_in(folder).current()
    return None


def _promotions_in(folder: Location) -> Versions[Promotions]:
    return Versions(folder, _COPY, Promotions)


PRODUCTION = FolderKind(
    name=_KIND,
    paths=(r"production\.json", VERSION_PATH),
    is_one=lambda folder: _promotions(folder) is not None,
)


def promoted_models(folder: Location) -> list[Location]:
    return Production.read(folder).models


def promoted_to(folder: Location) -> Location | None:
    return Production.read(folder).model


@contextmanager
def changing_production(folder: Location) -> Iterator[Production]:
    """It is published as it is left, in one step."""
    with PRODUCTION.claim(folder) as held:
        production = Production.read(folder)
        yield production
        stored = production._stored(folder)
        held.confirm()
        _promotions_in(folder).publish_and_forget(stored)


def _named(model: Location, folder: Location) -> str:
    if not model.local:
        return model.uri
    if not folder.local:
        raise InputError(f"{model} is on this machine, and {folder} is not. Export it to a URI.")
    return os.path.relpath(model.resolved().path, folder.resolved().path)


def _located(name: str, folder: Location) -> Location:
    is_whole = "://" in name or os.path.isabs(name)
    return Location.of(name if is_whole else os.path.join(folder.resolved().path, name)).resolved()
