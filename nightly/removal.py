"""Removing the runs and models of old nights."""

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.nightly.layout import Store
from bigfair.store.location import Location
from bigfair.store.lock import LOCK_FILE, locked, was_begun_as
from bigfair.store.model import CARD_FILE, MODEL, MODEL_FILE, is_edited_card
from bigfair.store.ownership import FolderKind
from bigfair.store.production import changing_production
from bigfair.store.run import RUN


def remove_old_nights(store: Store, keep: int, start_from: str | None) -> None:
    """All but the latest `keep`, and those whose models must stay."""
    if not (old := store.days()[:-keep]):
        return
    # The record changes first, so that going back never meets a model that is half removed.
    with changing_production(store.production) as production:
        staying = production.models_that_must_stay(keep)
        runs = [store.run_of(model, production) for model in (production.model, *staying)]
        needed = [*staying, *runs, Location.of(start_from) if start_from else None]
        kept = {each.resolved() for each in needed if each}
        going = [
            (kind, folder)
            for day in old
            for kind, folder in [
                (MODEL, store.model(day)),
                (RUN, store.refit(day)),
                (RUN, store.run(day)),
            ]
            if folder.resolved() not in kept and _is_removable(kind, folder)
        ]
        gone = {folder.resolved() for _, folder in going}
        production.models = [model for model in production.models if model not in gone]
    for kind, folder in going:
        try:
            _remove(kind, folder)
        except InputError as error:  # The night itself has succeeded, and the next tries again.
            warn(f"{folder} stays: {error}")


def _is_removable(kind: FolderKind, folder: Location) -> bool:
    if folder.is_link() or not folder.is_folder():
        return False
    return was_begun_as(folder, kind.name) or kind.is_one(folder)


def _remove(kind: FolderKind, folder: Location) -> None:
    """The lock's file goes last, so that a removal that was killed is finished by the next."""
    with locked(folder, kind.name):
        paths = kind.own_files(folder)
        if kind is MODEL and is_edited_card(folder / CARD_FILE):
            paths = [path for path in paths if path != CARD_FILE]
        kind.remove(folder, sorted(paths, key=lambda path: path != MODEL_FILE))
        (folder / LOCK_FILE).remove()
    folder.remove_if_empty()
    note(f"Removed {folder}" + (", but for files that are not bigfair's" * folder.exists()))
