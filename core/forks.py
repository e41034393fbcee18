"""Staying alive in a forked process, as under gunicorn's --preload or multiprocessing."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_held: list[threading.Lock] = []


def fork_safe_lock() -> threading.Lock:
    """A fork waits for it, so the child finds whole what it guards. Never hold two at once."""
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
