"""The nights in a store: where their files lie, which is the baseline, and removing old ones.

A night's model and its run share their day's name.
"""

import re
from datetime import date, timedelta

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.store.location import Location
from bigfair.store.manifest import DAY
from bigfair.store.model import CARD_FILE, MODEL, MODEL_FILE, ModelFolder, is_edited_card
from bigfair.store.ownership import LOCK_FILE, FolderKind, locked, was_begun_as
from bigfair.store.production import Production, changing_production
from bigfair.store.run import RUN, Run

_LONGEST_LINE = 4_096


class Store:
    def __init__(self, place: str) -> None:
        self.root = Location.of(place)
        self.dataset, self.production = self.root / "dataset", self.root / "production"

    def run(self, day: str) -> Location:
        return self.root / "runs" / day

    def refit(self, day: str) -> Location:
        return self.root / "runs" / f"{day}-refit"

    def report(self, day: str) -> Location:
        return self.root / "reports" / day

    def model(self, day: str) -> Location:
        return self.root / "models" / day

    def work_of(self, day: str) -> list[tuple[FolderKind, Location]]:
        return [(MODEL, self.model(day)), (RUN, self.refit(day)), (RUN, self.run(day))]

    def days(self) -> list[str]:
        """Of the nights that have a run or a model, oldest first."""
        names = [*(self.root / "runs").names(), *(self.root / "models").names()]
        days = {name.removesuffix("-refit") for name in names}
        return sorted(day for day in days if re.fullmatch(DAY, day))

    def day_of(self, place: Location) -> str | None:
        """Of the night that made this run or model, if one did."""
        if not re.fullmatch(DAY, day := place.name):
            return None
        is_ours = place.resolved() in (self.run(day).resolved(), self.model(day).resolved())
        return day if is_ours else None

    def run_of(self, model: Location | None, production: Production) -> Location | None:
        """The one that was judged, and not its refit, which has seen the test days."""
        if named := production.runs.get(model):
            return named
        return self.run(day) if model and (day := self.day_of(model)) else None


def baseline_for(store: Store, production: Production, start_from: str | None) -> Location | None:
    model = production.model
    run = store.run_of(model, production)
    if run and RUN.is_one(run):
        return run
    if start_from:
        return Run.open(start_from).location
    if run:
        raise InputError(
            f"{run}, the run of the model in production, is missing or damaged.\n"
            "Restore it, or name another run with start_from."
        )
    if not model or ModelFolder.open(model).record.is_starter:
        note("No trained model is in production, so this night trains from scratch.")
        return None
    # A model that was promoted by hand must not switch off the comparison with what went before.
    earlier = (store.run_of(each, production) for each in reversed(production.models))
    run = next((each for each in earlier if each and RUN.is_one(each)), None)
    instead = f"starts from {run}" if run else "trains from scratch, and is compared with no run"
    warn(f"no night made {model}, so this night {instead}. Name its run with start_from.")
    return run


def discard_night(store: Store, day: str, baseline: Location | None) -> None:
    """For one that is repeated. The run goes last, so that nothing made from it outlives it."""
    for kind, folder in store.work_of(day):
        if _is_removable(kind, folder) and folder.resolved() != (baseline and baseline.resolved()):
            _remove(kind, folder)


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
            for kind, folder in store.work_of(day)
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
    note(f"Removed {folder}" + (", except for your own files" if folder.exists() else ""))


def take_in(path: str, store: Store) -> None:
    """Move the record of release 0.1.0 to production/.

    `path` names the run in production. Beside it may lie PATH.withdrawn and PATH.held.
    """
    if Production.read(store.production).has_taken_in_files:
        note(f"{store.production} has taken in its files already. Leave out --take-in.")
        return
    run, withdrawn, held = (_line(path + ending) for ending in ("", ".withdrawn", ".held"))
    if not (run or withdrawn or held):
        raise InputError(f"{path} is missing or empty. Give --take-in your PRODUCTION_FILE.")
    if held:  # That release would have trained on the failed day next. A dataset keeps it out.
        try:
            last_day = date.fromisoformat(held) - timedelta(1)
        except (ValueError, OverflowError):
            raise InputError(
                f"{path}.held holds {held!r}, which is no day. Remove the file."
            ) from None
        warn(
            f"a health check held back the night of {held}. Later nights take in its events and are "
            "not held by them, but leave a day that still fails out of every split. If its last day "
            f"is sound, put accept_day = [{last_day}] under [etl]."
        )
    with changing_production(store.production) as production:
        _take_in_withdrawals(store, production, run, withdrawn)
        if run:
            _take_in_run(store, production, Location.of(run), path)
        production.has_taken_in_files = True


def _take_in_withdrawals(store: Store, production: Production, run: str, withdrawn: str) -> None:
    """The file has only the latest withdrawal. Earlier ones left models that are unlisted."""
    current, latest = (store.day_of(Location.of(e)) if e else None for e in (run, withdrawn))
    oldest = min(filter(None, map(store.day_of, production.models)), default="")
    unlisted = [
        day
        for day in reversed(store.days())
        if day > oldest and MODEL.is_one(store.model(day))
        if store.model(day).resolved() not in production.models
    ]
    # With no sign that anyone went back, such a model only failed to be promoted.
    if withdrawn or current in unlisted:
        for day in filter(None, [*unlisted, latest]):
            model = store.model(day).resolved()
            if model not in (*production.models, *production.withdrawn):
                production.withdrawn.append(model)


def _take_in_run(store: Store, production: Production, run: Location, path: str) -> None:
    """Records the run of the model in production, unless the store's layout already tells it."""
    model = production.model
    if day := store.day_of(run):
        is_withdrawn = store.model(day).resolved() in production.withdrawn
        if is_withdrawn or (model and store.day_of(model)):
            return
    if not RUN.is_one(run):
        raise InputError(
            f"{path} should name the run in production, but {run} is not a run. Correct it."
        )
    production.runs[model] = run.resolved()


def _line(path: str) -> str:
    if not (file := Location.of(path)).exists():
        return ""
    if file.is_file() and file.size() <= _LONGEST_LINE:
        line = file.read().decode("utf-8-sig", errors="replace").strip()
        if line.isprintable():
            return line
    raise InputError(f"{file} is not a file of one line. Give --take-in your PRODUCTION_FILE.")
