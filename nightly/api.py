"""The function behind `nightly`."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.keywords import PathOrUri
from bigfair.serve.api import Model


def nightly(file: PathOrUri, *, day: date | str | None = None, back: bool = False) -> Model:
    """Go from the events before `day` to production, or go `back` one model.

    Returns the model that is then in production. A night that is held back raises `GateError`.

    Args:
        file: The night's TOML file, which docs/nightly.md explains.
        day: The first UTC day whose events are left out. By default today.

    Example:
        api.nightly("night.toml", day="2024-03-31").folder
    """
    from bigfair.inputs.times import day_number
    from bigfair.nightly.job import go_back, run_night
    from bigfair.store.manifest import EPOCH
    from bigfair.store.model import ModelFolder

    if back:
        if day is not None:
            raise InputError("--back withdraws whichever model is in production. Leave out --day.")
        return Model.of(ModelFolder.open(go_back(Path(file))))
    number = day_number(day, "--day")
    night = datetime.now(UTC).date() if number is None else EPOCH + timedelta(number)
    model, was_there = run_night(Path(file), night)
    if was_there:
        say(f"{model} is in production already: nothing to do.")
    return Model.of(ModelFolder.open(model))
