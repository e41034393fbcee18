"""This process: its share of the machine, its signals and forks, and the children that it runs."""

import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Generic, Self, TextIO, TypeVar

from bigfair.core.errors import BigfairError
from bigfair.core.uris import environment_with_secrets, split_secret, without_secrets

PYTHON = (sys.executable, "-P", "-m")  # A module's name follows.
BIGFAIR = (*PYTHON, "bigfair.cli")

Value = TypeVar("Value")

# Under a millisecond, which bridges the gap between two operators. OpenMP's default spins thirty
# times as long, on a core that the thread it waits for may need. A fifth of this costs 5% when idle.
_SPINS_BEFORE_SLEEP = "10000"
_SECONDS_TO_SAVE = 120  # Training saves its state when it is told to stop.
_SECONDS_FOR_LAST_LINES = 5  # A launcher may leave a process behind that keeps its output open.
_SECONDS_BETWEEN_LOOKS = 0.05

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_held: list[threading.Lock] = []


def let_idle_threads_sleep() -> None:
    """OpenMP reads this once, so call it before torch is imported. The user's own choice stands."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS_BEFORE_SLEEP)
        os.environ.setdefault("KMP_BLOCKTIME", "0")


def usable_cpus(root: Path = Path("/")) -> int:
    """Those that this process may run on, or its container's limit if that is lower."""
    on_linux = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if on_linux else os.cpu_count() or 1
    limits = _limits(root, "cpu", "cpu.max")
    limits += _limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return max(1, min([cpus, *(quota // period for quota, period in limits)]))


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or its container's limit if that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _limits(root, "memory", "memory.max")
    limits += _limits(root, "memory", "memory.limit_in_bytes")
    return min([physical, *(limit for [limit] in limits)])


def _limits(root: Path, resource: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for this process's control group and each around it that sets any."""
    limits = []
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.is_file() else ():
        _, controllers, path = line.split(":", 2)  # Version 2 names no controllers.
        if not controllers or resource in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and resource), Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # No limit is no file, `max` or -1.
                    words = " ".join((mount / group / file).read_text() for file in files).split()
                    limits.append(list(map(int, words)))
    return [numbers for numbers in limits if min(numbers, default=0) > 0]


def yield_to_other_threads() -> None:
    """Lower the calling thread's priority, for good. Only Linux has one for each thread."""
    if sys.platform == "linux":
        os.nice(10)


@contextmanager
def noting_termination() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a flag. A second Ctrl-C interrupts at once."""
    flag = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and flag.is_set():
            raise KeyboardInterrupt
        flag.set()

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield flag
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def fork_safe_lock() -> threading.Lock:
    """A fork, as under gunicorn's --preload, waits for it, so the child finds whole what it guards.

    Never hold two at once.
    """
    _locks.add(lock := threading.Lock())
    return lock


class lazy(Generic[Value]):
    """A cached property with no lock. Python 3.11's has one, which a forked child may find held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: object, _kind: object = None) -> Value:
        if owner is None:
            raise AttributeError(self._compute.__name__)
        vars(owner)[self._compute.__name__] = value = self._compute(owner)
        return value


def _take_locks() -> None:
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _give_locks_back() -> None:
    while _held:
        _held.pop().release()


def _begin_child() -> None:
    _give_locks_back()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would wait for the parent's threads, which are not here.


os.register_at_fork(
    before=_take_locks, after_in_parent=_give_locks_back, after_in_child=_begin_child
)


class Child:
    """A process, such as a launcher, that ends with ours, as do all below it.

    It starts at once, and knows the secrets of our URIs. `stop` it, or use it in a `with`.
    """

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


def _guard(child: int, seconds: float) -> None:
    """Wait for our input to close, which the kernel does when the parent dies, however it dies.

    Then stop the child. Not every launcher passes a signal on, so each process below gets its own.
    """
    import psutil  # Here, since every command and Spark task imports this module.

    def is_at_work(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    family = []
    with suppress(psutil.Error):
        family.append(psutil.Process(child))
        sys.stdin.read()
        family += family[0].children(recursive=True)
    for each in family:
        with suppress(psutil.Error):
            each.terminate()
    deadline = time.monotonic() + seconds
    while any(map(is_at_work, family)) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    for each in family:
        with suppress(psutil.Error):
            each.kill()


if __name__ == "__main__":  # as `Child` runs it
    _guard(int(sys.argv[1]), float(sys.argv[2]))
