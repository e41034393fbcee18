"""The command that a scheduler calls. This module must import quickly."""

import os
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.options import Argument, Option, Options, PathOrUri, command
from bigfair.recommend.commands import ExportedModel


@dataclass(frozen=True)
class NightlyOptions(Options):
    file: Annotated[
        PathOrUri, Argument("The logs, the store and each step's options.", "FILE.toml")
    ]
    _: KW_ONLY
    day: Annotated[
        date | str | None,
        Option("Take in the events before this UTC day. By default today.", "DAY", convert=str),
    ] = None
    back: Annotated[bool, Option("Instead, withdraw the model in production for good.")] = False
    take_in: Annotated[
        PathOrUri | None,
        Option("First take in the PRODUCTION_FILE of release 0.1.0, once.", "PATH"),
    ] = None


def _print_production(model: ExportedModel, _: object) -> None:
    say(f"Model {model.identity} is in production: {model.folder}")


@command(NightlyOptions, _print_production)
def nightly(options: NightlyOptions) -> ExportedModel:
    """Take in the new events, train, judge, and promote. Exit 3 if the night is held back.

    Example:
        in_production = api.nightly("night.toml", day="2024-03-31").folder
    """
    from bigfair.events.times import day_number
    from bigfair.jobs.nightly.job import Night, go_back
    from bigfair.jobs.nightly.settings import read_settings
    from bigfair.jobs.nightly.store import Store, take_in
    from bigfair.store.manifest import EPOCH
    from bigfair.store.model import ModelFolder

    if options.back and options.day is not None:
        raise InputError("--back withdraws whichever model is in production. Leave out --day.")
    number, settings = day_number(options.day, "--day"), read_settings(file := Path(options.file))
    if options.take_in:
        take_in(os.fspath(options.take_in), Store(settings.store))
    day = datetime.now(UTC).date() if number is None else EPOCH + timedelta(number)
    model = go_back(settings) if options.back else Night(settings, file, str(day)).run()
    return ExportedModel.of(ModelFolder.open(model))
