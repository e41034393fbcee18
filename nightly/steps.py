"""Running each step as a command of its own, so that it can be started on another cluster."""

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TextIO

import psutil

from bigfair.core.command_line import BIGFAIR
from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.core.termination import noting_termination
from bigfair.core.uris import split_secret, without_secrets
from bigfair.store.location import Location
from bigfair.store.signed_uris import environment_with_secrets, with_secret

_SECONDS_TO_SAVE = 120  # Training saves its state when it is told to stop.
_SECONDS_FOR_LAST_LINES = 5  # A launcher may leave a process behind that keeps its output open.


def require_program(launcher: Sequence[str], name: str) -> None:
    if launcher and not shutil.which(launcher[0]):
        raise InputError(
            f"the {name} launcher begins with {launcher[0]}, and there is no such program here.\n"
            "Give its whole path, or put it on PATH."
        )


def run_step(launcher: Sequence[str], command: str, *arguments: str | Location) -> None:
    """A step that fails prints its own error. Its exit status decides which error is raised."""
    words = [with_secret(each.uri) if isinstance(each, Location) else each for each in arguments]
    with (
        noting_termination() as cancelled,
        _started([*(launcher or BIGFAIR), *command.split(), *words]) as process,
    ):
        while process.poll() is None and not cancelled.is_set():
            time.sleep(0.05)
        if cancelled.is_set():
            _stop(process)
            raise Cancelled(f"stopped by a signal during `{command}`. Repeat the command to go on.")
    if (status := process.returncode) == GateError.exit_status:
        raise GateError(f"`{command}` held the night back.")
    if status:
        kind = InputError if status == InputError.exit_status else BigfairError
        raise kind(f"`{command}` failed with exit status {status}.")


@contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Launchers such as DeepSpeed's print their command line, so a secret in it is filtered out."""
    has_secret = any(split_secret(word)[1] for word in command)
    pipe = subprocess.PIPE if has_secret else None
    process = subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment_with_secrets())
    streams = [(process.stdout, sys.stdout), (process.stderr, sys.stderr)] if has_secret else []
    relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in streams]
    for relay in relays:
        relay.start()
    yield process
    for relay in relays:
        relay.join(_SECONDS_FOR_LAST_LINES)


def _relay(lines: IO[bytes], screen: TextIO) -> None:
    with lines:
        for line in lines:
            with suppress(OSError):  # The step must not wait for a reader who has gone.
                screen.write(without_secrets(line.decode(errors="replace")))
                screen.flush()


class Cancelled(BigfairError):
    pass


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Not every launcher passes a signal on, so each process below it gets its own."""
    if process.poll() is not None:
        return
    launcher = psutil.Process(process.pid)
    family = [launcher, *launcher.children(recursive=True)]
    for each in family:
        with suppress(psutil.Error):
            each.terminate()
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while any(map(_is_at_work, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for each in family:
        with suppress(psutil.Error):
            each.kill()
    process.wait()


def _is_at_work(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
