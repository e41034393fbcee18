"""One SQLite file that several threads and workers write, and that may vanish under them."""

import fcntl
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.serve.state.log import StateAway

_APPLICATION_ID = int.from_bytes(b"bigf")
_SECONDS_TO_WAIT_FOR_A_WRITER = 10
_SMALLEST_DATABASE = 512  # SQLite would take a file of one byte for an empty database.


class SqliteFile:
    def __init__(self, file: Path, tables: Sequence[str]) -> None:
        self._file, self._tables = file.resolve(), tables
        self._journals = [Path(f"{self._file}-{ending}") for ending in ("wal", "shm")]
        self._of_thread = threading.local()
        self._writing = threading.Lock()  # SQLite's own waiting would sleep and try again.
        try:
            with self._exclusively():
                self._open()
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"cannot keep the service's state in {file}: {error}.\n"
                "If it is a damaged state, restore it from a copy. Otherwise give --state the name "
                "of a new file, in a folder that can be written."
            ) from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._reporting_failures(), self._connection() as connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._reporting_failures(), self._writing:
            with self._connection() as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
            if self._inodes() != self._of_thread.inodes:
                raise OSError("it was deleted or replaced during a write")

    def checkpoint(self) -> None:
        """Move the latest writes from the -wal file into the file itself, and empty that."""
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_WRITER
        with self._reporting_failures():
            # It does not wait for another worker's checkpoint, but says that it is busy.
            while self._connection().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise sqlite3.OperationalError("another process is using it")
                time.sleep(0.02)

    def _open(self) -> None:
        if not self._file.exists():
            self._remove_journals()
        elif 0 < self._file.stat().st_size < _SMALLEST_DATABASE:
            raise sqlite3.DatabaseError("it is not a database")
        with (keeper := self._connect()):
            keeper.execute("BEGIN IMMEDIATE")
            [application] = keeper.execute("PRAGMA application_id").fetchone()
            has_tables = keeper.execute("SELECT 1 FROM sqlite_master").fetchone()
            if application != _APPLICATION_ID and (application or has_tables):
                raise sqlite3.DatabaseError("it is another program's database")
            if application != _APPLICATION_ID:
                keeper.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            for table in self._tables:
                keeper.execute(table)
        if keeper.execute("PRAGMA user_version").fetchone() == (0,):
            keeper.execute("VACUUM")  # An earlier release's free pages may still hold readers' ids.
            keeper.execute("PRAGMA user_version = 1")
        keeper.execute("PRAGMA journal_mode = WAL")  # so that readers never wait
        keeper.execute("SELECT 1 FROM sqlite_master").fetchall()
        # While it is open the journals stay in place, and a deleted file can still be read.
        self._kept_open, self._opened = keeper, self._inodes()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._file, _SECONDS_TO_WAIT_FOR_A_WRITER, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA secure_delete = ON")  # What is deleted is overwritten.
        return connection

    def _connection(self) -> sqlite3.Connection:
        own = self._of_thread
        if getattr(own, "inodes", None) != self._inodes():
            with self._exclusively():
                if self._inodes() != self._opened:
                    self._open_again()
                own.connection, own.inodes = self._connect(), self._opened
        connection: sqlite3.Connection = own.connection
        return connection

    def _open_again(self) -> None:
        database, *journals = self._inodes()
        if database in (None, self._opened[0]):
            self._write_anew()
            warn(f"{self._file}, or its journal, was deleted. It is written anew, whole.")
        elif set(journals) & set(self._opened[1:]):  # They belong to the file that was replaced.
            self._remove_journals()
        self._open()

    def _write_anew(self) -> None:
        with tempfile.TemporaryDirectory(prefix=".bigfair-", dir=self._file.parent) as folder:
            with closing(sqlite3.connect(copy := Path(folder, "copy"))) as target:
                self._kept_open.backup(target)
            copy.replace(self._file)
        self._remove_journals()

    def _remove_journals(self) -> None:
        for journal in self._journals:
            journal.unlink(missing_ok=True)

    def _inodes(self) -> list[int | None]:
        return [_inode(each) for each in (self._file, *self._journals)]

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """A lock among threads and workers. It is on the folder, which outlasts the file."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StateAway(f"{self._file}: {error}") from error


def _inode(file: Path) -> int | None:
    try:
        return os.stat(file).st_ino
    except FileNotFoundError:
        return None
