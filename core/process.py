"""This process: its share of the machine, its end, and staying alive after a fork."""

import math
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

# Under a millisecond, which bridges the gap between two operators. OpenMP's default spins thirty
# times as long, on a core that the thread it waits for may need. A fifth of this costs 5% when idle.
_SPINS_BEFORE_SLEEP = "10000"


Value = TypeVar("Value")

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
    limits = [_limit_of(group) for group in _control_groups(root, "cpu")]
    return max(1, math.floor(min([cpus, *limits])))


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or its container's limit if that is lower."""
    names = ("memory.max", "memory.limit_in_bytes")
    files = [group / name for group in _control_groups(root, "memory") for name in names]
    texts = [file.read_text().strip() for file in files if file.is_file()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(text) for text in texts if text.isdecimal())])


def _control_groups(root: Path, resource: str) -> list[Path]:
    """The folders of this process's control group and of those around it, in version 1 or 2."""
    memberships = root / "proc/self/cgroup"
    if not memberships.is_file():
        return []
    folders = []
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or resource in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (resource if controllers else "")
            own = Path(path.lstrip("/"))
            folders += [mount / group for group in (own, *own.parents)]
    return folders


def _limit_of(group: Path) -> float:
    if (group / "cpu.max").is_file():
        quota, period = (group / "cpu.max").read_text().split()
    elif (group / "cpu.cfs_quota_us").is_file():
        quota = (group / "cpu.cfs_quota_us").read_text().strip()
        period = (group / "cpu.cfs_period_us").read_text()
    else:
        return math.inf
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)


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
