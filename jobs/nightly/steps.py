"""Running a step: in this process, or through a launcher that starts it on a cluster."""

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, TextIO

import typer
from typer.main import get_command

from bigfair.core.command_line import add_command
from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.core.process import noting_termination
from bigfair.core.uris import environment_with_secrets, split_secret, with_secret, without_secrets
from bigfair.jobs.nightly import guard
from bigfair.store.location import Location

Step = Callable[..., object]  # a command's function

_SECONDS_FOR_LAST_LINES = 5  # A launcher may leave a process behind that keeps its output open.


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
    """A step that fails prints its own error. Its exit status decides which error is raised."""
    with (
        noting_termination() as cancelled,
        _started([*launcher, *command.split(), *words]) as process,
    ):
        while process.poll() is None and not cancelled.is_set():
            time.sleep(0.05)
    if cancelled.is_set():
        raise BigfairError(f"stopped by a signal during `{command}`. Repeat the command to go on.")
    if (status := process.returncode) == GateError.exit_status:
        raise GateError(f"`{command}` held the night back.")
    if status:
        kind = InputError if status == InputError.exit_status else BigfairError
        raise kind(f"`{command}` failed with exit status {status}.")


@contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """If the block ends first, or this process dies, a guard stops the command.

    Launchers such as DeepSpeed's print their command line, so a secret in it is filtered out.
    """
    has_secret = any(split_secret(word)[1] for word in command)
    pipe = subprocess.PIPE if has_secret else None
    process = subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment_with_secrets())
    streams = [(process.stdout, sys.stdout), (process.stderr, sys.stderr)] if has_secret else []
    relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in streams]
    for relay in relays:
        relay.start()
    guarding = [sys.executable, "-P", guard.__file__, str(process.pid)]
    with subprocess.Popen(guarding, stdin=subprocess.PIPE, start_new_session=True):
        yield process
    process.wait()
    for relay in relays:
        relay.join(_SECONDS_FOR_LAST_LINES)


def _relay(lines: IO[bytes], screen: TextIO) -> None:
    with lines:
        for line in lines:
            with suppress(OSError):  # The step must not wait for a reader who has gone.
                screen.write(without_secrets(line.decode(errors="replace")))
                screen.flush()
