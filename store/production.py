"""Which exported model is in production: a small folder that names it, and those before it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bigfair.core.errors import InputError
from bigfair.store.location import Location
from bigfair.store.lock import was_begun_as
from bigfair.store.ownership import FolderKind
from bigfair.store.records import Document
from bigfair.store.versions import VERSION_PATH, Versions

_KIND = "production folder"
_COPY = "production.json"
_REMEMBERED_MODELS = 100


class Promotions(Document):
    # The latest is last. Local paths are relative, so that a container can mount them anywhere.
    models: list[str]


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
    promotions = _promotions(folder)
    return [_located(name, folder) for name in promotions.models] if promotions else []


def promoted_to(folder: Location) -> Location | None:
    return next(reversed(promoted_models(folder)), None)


@contextmanager
def changing_promotions(folder: Location) -> Iterator[list[Location]]:
    """The list is published as it is left, in one step."""
    with PRODUCTION.claim(folder) as held:
        models = promoted_models(folder)
        yield models
        names = [_named(model, folder) for model in models[-_REMEMBERED_MODELS:]]
        held.confirm()
        _promotions_in(folder).publish_and_forget(Promotions(models=names))


def _named(model: Location, folder: Location) -> str:
    if not model.local:
        return model.uri
    if not folder.local:
        raise InputError(f"{model} is on this machine, and {folder} is not. Export it to a URI.")
    return os.path.relpath(model.resolved().path, folder.resolved().path)


def _located(name: str, folder: Location) -> Location:
    return Location.of(name if "://" in name else os.path.join(folder.resolved().path, name))
