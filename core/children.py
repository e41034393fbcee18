"""Running a child process, such as a launcher, so that neither it nor any below it outlives us.

Each child has a guard: this module, run as a program. The guard waits for its own input to close,
which the kernel does when we die, however we die. It then stops the child and all below it.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self, TextIO

import psutil

from bigfair.core.errors import BigfairError
from bigfair.core.process import noting_termination
from bigfair.core.uris import environment_with_secrets, split_secret, without_secrets

PYTHON = (sys.executable, "-P", "-m")  # A module's name follows.
BIGFAIR = (*PYTHON, "bigfair.cli")

_SECONDS_TO_SAVE = 120  # Training saves its state when it is told to stop.
_SECONDS_FOR_LAST_LINES = 5  # A launcher may leave a process behind that keeps its output open.
_SECONDS_BETWEEN_LOOKS = 0.05


class Child:
    """It starts at once, and knows the secrets of our URIs. `stop` it, or use it in a `with`."""

    def __init__(
        self,
        command: Sequence[str],
        output: IO[Any] | int | None = None,  # for both of its streams; by default they are ours
        variables: Mapping[str, str] | None = None,  # to add to our environment
        seconds_to_stop: float = _SECONDS_TO_SAVE,  # between SIGTERM and SIGKILL
    ) -> None:
        # Launchers such as DeepSpeed's print their command line, so a secret in it is filtered out.
        is_filtered = output is None and any(split_secret(word)[1] for word in command)
        output = subprocess.PIPE if is_filtered else output
        environment = environment_with_secrets() | dict(variables or {})
        self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        guard = [*PYTHON, __name__, str(self.process.pid), str(seconds_to_stop)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
        pipes = [(self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)]
        self._relays = [
            threading.Thread(target=_relay, args=pair, daemon=True) for pair in pipes if is_filtered
        ]
        for relay in self._relays:
            relay.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> int:
        """End it, unless it has ended, and return its exit status."""
        if self.process.poll() is not None:
            self._guard.kill()
        self._guard.communicate()
        for relay in self._relays:
            relay.join(_SECONDS_FOR_LAST_LINES)
        return self.process.wait()


def run_child(command: Sequence[str], name: str, output: IO[Any] | int | None = None) -> int:
    """Returns its exit status. On SIGTERM or Ctrl-C it is stopped first, and then we fail."""
    with noting_termination() as cancelled, Child(command, output) as child:
        while child.process.poll() is None and not cancelled.is_set():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    if cancelled.is_set():
        raise BigfairError(f"stopped by a signal during `{name}`. Repeat the command to go on.")
    return child.process.returncode


def _relay(lines: IO[bytes], screen: TextIO) -> None:
    with lines:
        for line in lines:
            with suppress(OSError):  # The child must not wait for a reader who has gone.
                screen.write(without_secrets(line.decode(errors="replace")))
                screen.flush()


def _stop_family(child: psutil.Process, seconds: float) -> None:
    """Not every launcher passes a signal on, so each process below it gets its own."""
    family = [child]
    with suppress(psutil.Error):
        family += child.children(recursive=True)
    for each in family:
        with suppress(psutil.Error):
            each.terminate()
    deadline = time.monotonic() + seconds
    while any(map(_is_at_work, family)) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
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
        guarded = psutil.Process(int(sys.argv[1]))
        sys.stdin.read()
        _stop_family(guarded, float(sys.argv[2]))
