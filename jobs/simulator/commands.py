"""The command that writes simulated logs. This module must import quickly."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from bigfair.core.console import note, say
from bigfair.core.errors import InputError
from bigfair.core.options import Option, Options, PathOrUri, command


@dataclass(frozen=True)
class SimulateOptions(Options):
    out: Annotated[PathOrUri, Option("The folder to write.", "DIR")]
    users: Annotated[int, Option("How many users there are.", ge=10, le=20_000_000)]
    _: KW_ONLY
    format: Annotated[str, Option("The logs' layout.", "mind|events|live")] = "mind"
    seed: Annotated[int, Option("The same seed gives the same logs.", ge=0, le=2**63)] = 0
    articles: Annotated[
        int | None, Option("By default, in MIND's proportion to the users.", ge=500, le=10**9)
    ] = None
    days: Annotated[int, Option("The days that the logs span.", ge=2, le=366)] = 7
    service: Annotated[str | None, Option("Let live readers visit it for a day.", "URL")] = None


def _print_simulated(_: Path, options: SimulateOptions) -> None:
    if options.format != "live":
        say(f"Simulated logs of {options.users:,} users are in {options.out}")
    elif not options.service:
        say(f"The articles that a simulated site begins with are in {options.out}/news.parquet")


@command(SimulateOptions, _print_simulated)
def simulate(options: SimulateOptions) -> Path:
    """Write simulated logs with MIND's shape, or play the readers of a live service.

    The format live writes only articles. With --service, its readers then play their next day.

    Example:
        logs = api.simulate("out/logs", users=3000)
    """
    from bigfair.jobs.simulator.writing import play_next_day, write_simulation

    if options.service and options.format != "live":
        raise InputError("--service needs --format live.")
    size = options.users, options.articles, options.days
    folder = write_simulation(options.out, options.format, *size, options.seed)
    if options.service:
        day, visits = play_next_day(folder, options.service)
        clicks = sum(visit.clicks for visit in visits)
        note(f"{day}: simulated readers saw {len(visits):,} lists, and clicked {clicks:,} times.")
    return folder
