"""Results go to standard output, progress to standard error, and libraries' chatter to a file."""

import codecs
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from bigfair.core.uris import without_secrets

SECONDS_BETWEEN_LOG_LINES = 10

# Control codes, overrides of the writing direction, and the bytes of a name that is not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPELLED_OUT = "bigfair"
_IN_ASCII = {"−": "-", "–": "-", "×": "x", "±": "+-", "≤": "<=", "≥": ">="}

# While chatter is diverted, this holds the standard error that the user really sees.
_visible: list[TextIO] = []


def _screen() -> TextIO:
    return _visible[0] if _visible else sys.stderr


def screen_descriptor() -> int:
    """Where a child process should write its progress."""
    try:
        return _screen().fileno()
    except OSError:  # A notebook's stream has none.
        return 2


def send_progress_to_log() -> None:
    _visible.insert(0, log_file())


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """A user's text must not command the terminal, so such codes are spelled out."""
    return _NOT_TEXT.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def _spelled_out(error: UnicodeError) -> tuple[str, int]:
    """What a terminal's encoding lacks: our own signs in ASCII, and others as JSON escapes them."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(sign) or json.dumps(sign)[1:-1] for sign in lacking), error.end


codecs.register_error(_SPELLED_OUT, _spelled_out)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, _SPELLED_OUT).decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. The command still owes its files and its status.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(result: str = "") -> None:
    _write(printable(result), sys.stdout)


def say_error(message: str) -> None:
    _write(printable(without_secrets(f"error: {message}")), sys.stderr)


def note(message: str) -> None:
    """Tell the user what is going on. Under a launcher, only the first rank speaks."""
    if is_first_rank():
        _write(printable(without_secrets(message)), _screen())


def warn(message: str) -> None:
    note(f"warning: {message}")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds:.0f} s"


def points(fraction: float | None) -> str:
    """A metric as tables show it."""
    return "-" if fraction is None else f"{100 * fraction:z.2f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a result table. Cells stay plain text, and no figure is cut to fit a window."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if position else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell).replace("\n", "\\n")) for cell in row))
    console = Console(width=10_000)
    with console.capture() as drawn:
        console.print(table)
    say(title)
    _write(drawn.get(), sys.stdout)


class Meter:
    """Progress through a known amount of work: a bar on a terminal, plain lines in a log."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._first = label, total, done
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=12),
            TextColumn("{task.description}", markup=False),
            console=Console(file=_screen()),
            disable=not (is_first_rank() and _screen().isatty()),
            redirect_stdout=False,
            redirect_stderr=False,
            transient=True,
        )
        self._task = self._bar.add_task(label, total=total, completed=done)

    def __enter__(self) -> "Meter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make room for other messages and meters."""
        self.__exit__()
        yield
        self.__enter__()

    def update(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        left = (now - self._started) / max(done - self._first, 1) * (self._total - done)
        parts = (f"{self._label} {done:,}/{self._total:,}", detail, f"{duration(left)} left")
        line = "  ".join(filter(None, parts))
        self._bar.update(self._task, completed=done, description=printable(line))
        if self._bar.disable and now - self._last_line >= SECONDS_BETWEEN_LOG_LINES:
            self._last_line = now
            note(line)


@cache
def log_file() -> TextIO:
    """This process's file for Spark's and DeepSpeed's chatter."""
    folder = Path(os.environ.get("BIGFAIR_LOG_DIR") or tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"bigfair-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.log"
    return path.open("a", buffering=1)


@contextmanager
def chatter_to_log() -> Iterator[None]:
    """Divert all other output, also that of native code and of processes started meanwhile."""
    log = log_file()
    with ExitStack() as stack:
        sys.stdout.flush()
        screen = sys.stderr
        if screen is sys.__stderr__:
            screen = stack.enter_context(os.fdopen(os.dup(2), "w"))
        _visible.append(screen)
        stack.callback(_visible.pop)
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.enter_context(redirect_stdout(log))
        stack.enter_context(redirect_stderr(log))
        yield
