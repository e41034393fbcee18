"""The three files of deploy/nightly.sh. They are taken in once, and then only mirror the record."""

from dataclasses import dataclass
from datetime import date

from bigfair.core.errors import InputError
from bigfair.nightly.store import Store
from bigfair.store.location import Location
from bigfair.store.model import MODEL
from bigfair.store.production import Production, changing_production
from bigfair.store.run import RUN

_LONGEST_LINE = 4_096


@dataclass(frozen=True)
class ScriptFiles:
    path: str  # of the one that names the run in production
    store: Store
    store_spelling: str  # The files have always spelled it as the user did.

    def take_in(self) -> None:
        run, withdrawn, held = (self._line(ending) for ending in ("", ".withdrawn", ".held"))
        if Production.read(self.store.production).has_taken_in_files:
            return
        with changing_production(self.store.production) as production:
            self._take_in_withdrawals(production, run, withdrawn)
            if run:
                self._take_in_run(production, Location.of(run))
            if held:
                production.held = self._day(held)
            production.has_taken_in_files = True

    def mirror(self) -> None:
        production = Production.read(self.store.production)
        withdrawn = filter(None, map(self.store.day_of, reversed(production.withdrawn)))
        run, day = self.store.run_of(production.model, production), next(withdrawn, None)
        lines = {
            "": run and self._spelled(run),
            ".withdrawn": day and self._spelled(self.store.run(day)),
            ".held": production.held and str(production.held),
        }
        for ending, line in lines.items():
            if line:
                self._file(ending).write(f"{line}\n".encode())
            elif self._line(ending):
                self._file(ending).remove()

    def _take_in_withdrawals(self, production: Production, run: str, withdrawn: str) -> None:
        """The script recorded only its latest withdrawal. Earlier ones left models that are unlisted."""
        store = self.store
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

    def _take_in_run(self, production: Production, run: Location) -> None:
        """Records the run of the model in production, unless the store's layout already tells it."""
        store, model = self.store, production.model
        if day := store.day_of(run):
            is_withdrawn = store.model(day).resolved() in production.withdrawn
            if is_withdrawn or (model and store.day_of(model)):
                return
        if not RUN.is_one(run):
            raise InputError(
                f"{self.path} should name the run in production, but {run} is not a run.\n"
                "Correct it, or remove the file."
            )
        production.runs[model] = run.resolved()

    def _day(self, text: str) -> date:
        try:
            return date.fromisoformat(text)
        except ValueError:
            raise InputError(f"{self.path}.held holds {text!r}, and no day. Remove it.") from None

    def _spelled(self, run: Location) -> str:
        day = self.store.day_of(run)
        has_query = not run.local and "?" in self.store_spelling
        return f"{self.store_spelling}/runs/{day}" if day and not has_query else run.uri

    def _file(self, ending: str) -> Location:
        return Location.of(self.path + ending)

    def _line(self, ending: str) -> str:
        """A file that holds more is somebody else's, and must not be replaced."""
        if not (file := self._file(ending)).exists():
            return ""
        if file.is_file() and file.size() <= _LONGEST_LINE:
            line = file.read().decode("utf-8-sig", errors="replace").strip()
            if line.isprintable():
                return line
        raise InputError(f"{file} is not a file of one line. Choose another PRODUCTION_FILE.")
