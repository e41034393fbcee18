"""Stopping at a moment of the program's own choosing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
