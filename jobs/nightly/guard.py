"""A program that stops a launcher, and all below it, when its own input closes."""

import sys
import time
from contextlib import suppress

import psutil

_SECONDS_TO_SAVE = 120  # Training saves its state when it is told to stop.


def _stop(launcher: psutil.Process) -> None:
    """Not every launcher passes a signal on, so each process below it gets its own."""
    family = [launcher]
    with suppress(psutil.Error):
        family += launcher.children(recursive=True)
    for each in family:
        with suppress(psutil.Error):
            each.terminate()
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while any(map(_is_at_work, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for each in family:
        with suppress(psutil.Error):
            each.kill()


def _is_at_work(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        watched = psutil.Process(int(sys.argv[1]))
        sys.stdin.read()  # The kernel closes it when the night dies, however it dies.
        _stop(watched)
