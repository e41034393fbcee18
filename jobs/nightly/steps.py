"""Running a step: in this process, or through a launcher that starts it on a cluster."""

import shutil
from collections.abc import Callable, Sequence
from typing import Any

import typer
from typer.main import get_command

from bigfair.core.command_line import add_command
from bigfair.core.errors import BigfairError, GateError, InputError, error_of_status
from bigfair.core.process import run_child
from bigfair.core.uris import with_secret
from bigfair.store.location import Location

Step = Callable[..., object]  # a command's function


def require_program(launcher: Sequence[str], name: str) -> None:
    if launcher and not shutil.which(launcher[0]):
        raise InputError(
            f"the {name} launcher begins with {launcher[0]}, and there is no such program here.\n"
            "Give its whole path, or put it on PATH."
        )


def parser_of(step: Step) -> Any:
    add_command(app := typer.Typer(add_completion=False), step)
    return get_command(app)


def run_step(launcher: Sequence[str], step: Step, *arguments: str | Location) -> None:
    words = [with_secret(each.uri) if isinstance(each, Location) else each for each in arguments]
    if launcher:
        _launch(launcher, step.__name__.replace("_", " "), words)
        return
    parser = parser_of(step)
    try:  # Here Spark and torch start once a night, and no step can outlive it.
        parser.invoke(parser.make_context("", words))
    except BigfairError as error:
        error.result = None  # The step has printed it, and it is not the night's.
        raise


def _launch(launcher: Sequence[str], command: str, words: list[str]) -> None:
    status = run_child([*launcher, *command.split(), *words], command)
    if status == GateError.exit_status:
        raise GateError(f"`{command}` held the night back.")
    if status:
        raise error_of_status(status)(f"`{command}` failed with exit status {status}.")
