"""Noticing that another model has been promoted, and keeping the old one unless the new one works."""

import time
from contextlib import suppress

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.serve.state.log import Log
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import promoted_models

SECONDS_BEFORE_ANOTHER_TRY = 10  # A model that failed may have been half copied.


def current_folder(place: str) -> ModelFolder:
    """Past any link, so that all its files are one model's even if the link moves meanwhile."""
    return ModelFolder.open(Location.of(place).resolved())


def first_model(place: str, log: Log) -> ServedModel:
    """If the promoted one is damaged, the latest before it that works. A restart must not fail."""
    try:
        return ServedModel(current_folder(place), log)
    except InputError:
        for earlier in reversed(promoted_models(Location.of(place))[:-1]):
            with suppress(InputError):
                return ServedModel(ModelFolder.open(earlier), log)
        raise


class ModelWatcher:
    def __init__(self, place: str, replica: Replica) -> None:
        self.trouble: str | None = None  # why the promoted model is not the one that is served
        self._place = place
        self._replica = replica
        self._failed: ModelFolder | None = None
        self._failed_at = 0.0

    def look(self) -> None:
        try:
            folder = current_folder(self._place)
            if folder == self._replica.model.folder:
                self.trouble = None
            elif folder != self._failed or self._may_try_again():
                self._swap_to(folder)
        except Exception as error:  # Whatever is wrong with it, the old model serves on.
            if str(error) != self.trouble:
                warn(f"keeping model {self._replica.model.folder.record.identity}: {error}")
            self.trouble = str(error)

    def _may_try_again(self) -> bool:
        return time.monotonic() - self._failed_at > SECONDS_BEFORE_ANOTHER_TRY

    def _swap_to(self, folder: ModelFolder) -> None:
        try:
            self._replica.swap(ServedModel(folder, self._replica.log))
        except Exception:
            self._failed, self._failed_at = folder, time.monotonic()
            raise
        self._failed = self.trouble = None
        note(f"Now serving model {folder.record.identity}, from {folder.location}")
