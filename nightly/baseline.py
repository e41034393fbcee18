"""The run that a night starts from, and is judged against."""

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.nightly.layout import Store
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import Production
from bigfair.store.run import RUN, Run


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
