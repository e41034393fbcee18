"""Release 0.1.0 kept a store's record in files. `--take-in` moves it to production/."""

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.jobs.nightly.store import Store
from bigfair.store.location import Location
from bigfair.store.model import MODEL
from bigfair.store.production import Production, changing_production
from bigfair.store.run import RUN

_LONGEST_LINE = 4_096


def take_in(path: str, store: Store) -> None:
    """`path` names the run in production. Beside it may lie PATH.withdrawn."""
    if Production.read(store.production).has_taken_in_files:
        note(f"{store.production} has taken in its files already. Leave out --take-in.")
        return
    run, withdrawn = _line(path), _line(f"{path}.withdrawn")
    if not (run or withdrawn):
        raise InputError(f"{path} is missing or empty. Give --take-in your PRODUCTION_FILE.")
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
