"""Running each step as a command of its own, so that it can be started on another cluster."""

import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.core.termination import noting_termination
from bigfair.store.location import Location

_BIGFAIR = (sys.executable, "-P", "-m", "bigfair.cli")
_SECONDS_TO_SAVE = 120  # Training saves its state when it is told to stop.


def require_program(launcher: Sequence[str], name: str) -> None:
    if launcher and not shutil.which(launcher[0]):
        raise InputError(
            f"the {name} launcher begins with {launcher[0]}, and there is no such program here.\n"
            "Give its whole path, or put it on PATH."
        )


def run_step(launcher: Sequence[str], command: str, *arguments: str | Location) -> None:
    """A step that fails has said why. Its exit status decides which error is raised."""
    words = [each.uri if isinstance(each, Location) else each for each in arguments]
    with noting_termination() as cancelled:
        process = subprocess.Popen([*(launcher or _BIGFAIR), *command.split(), *words])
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
