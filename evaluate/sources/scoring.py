"""Getting a run's scores. Another process makes them, since a Spark driver must not load torch."""

import shlex
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from bigfair.core.console import screen_descriptor
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.process import BIGFAIR
from bigfair.core.uris import environment_with_secrets
from bigfair.store.dataset import DATASET
from bigfair.store.location import Location, Place
from bigfair.store.model import MODEL
from bigfair.store.production import PRODUCTION
from bigfair.store.run import RUN, Run


def is_run(baseline: Place) -> bool:
    """Whether it is a run or a table. A dataset or a model holds no scores, and is refused."""
    folder = Location.of(baseline)
    if not folder.is_folder():
        return False
    for kind in (MODEL, PRODUCTION, DATASET):
        if kind.is_one(folder):
            raise InputError(
                f"--baseline {folder} is a {kind.name}, which holds no scores.\n"
                "Give the run that `bigfair train --out` wrote, or a table of scores."
            )
    return RUN.is_one(folder)


def scoring_flags(dataset: Place | None, split: str, plugins: Sequence[Path] = ()) -> list[str]:
    on_dataset = ["--dataset", Location.of(dataset).uri] if dataset else []
    return ["--split", split, *on_dataset, *(f"--plugin={file}" for file in plugins)]


def with_torch(command: str, run: Run, *options: str) -> None:
    arguments = [command, run.location.uri, *options]
    if find_spec("torch") is None:
        raise InputError(
            f"{run.location} lacks scores, and torch is not installed here.\n"
            f"Where it is, run: bigfair {shlex.join(arguments)}"
        )
    screen = screen_descriptor()
    command_line, variables = [*BIGFAIR, *arguments], environment_with_secrets()
    if status := subprocess.run(
        command_line, stdout=screen, stderr=screen, env=variables
    ).returncode:
        kind = InputError if status == InputError.exit_status else BigfairError
        raise kind(f"{run.location} could not be scored, for the cause above.")
