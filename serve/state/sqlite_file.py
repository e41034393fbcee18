"""One SQLite file that several threads and workers write, and that may vanish under them.

SQLite overwrites what is deleted. But when it rebalances a table it moves rows, and leaves their old
bytes in the page. It never moves a row's overflow, so personal content is `padded` into that.
"""

import fcntl
import os
import sqlite3
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.serve.state.log import StateAway
from bigfair.store.service import APPLICATION_ID

_SECONDS_TO_WAIT_FOR_A_WRITER = 10
_SMALLEST_DATABASE = 512  # SQLite would take a file of one byte for an empty database.
_PAGE_BYTES = 1_024
_LAYOUT = 2  # the first with padding and pages of that size


class SqliteFile:
    def __init__(self, file: Path, tables: Sequence[str], padded: Sequence[str]) -> None:
        """`padded` names the tables whose `content` is."""
        self._file, self._tables, self._padded = file.resolve(), tables, padded
        self._journals = [Path(f"{self._file}-{ending}") for ending in ("wal", "shm")]
        self._of_thread = threading.local()
        try:
            with self._exclusively():
                self._open()
        except (OSError, sqlite3.Error) as error:
            remedy = (
                "Stop the program that has it open, such as a service of an earlier release."
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                else "If it is a damaged state, restore it from a copy. Otherwise give --state the "
                "name of a new file, in a folder that can be written."
            )
            raise InputError(
                f"cannot keep the service's state in {file}: {error}.\n{remedy}"
            ) from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._reporting_failures(), self._connection() as connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._reporting_failures():
            with self._alone() as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
            if self._inodes() != self._of_thread.inodes:
                raise OSError("it was deleted or replaced during a write")

    def checkpoint(self) -> None:
        """Move the latest writes from the -wal file into the file itself, and empty that."""
        with self._reporting_failures(), self._alone() as connection:
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("another process is using it")

    def _open(self) -> None:
        if not self._file.exists():
            self._remove_journals()
            self._file.touch(0o600)
        elif 0 < self._file.stat().st_size < _SMALLEST_DATABASE:
            raise sqlite3.DatabaseError("it is not a database")
        with (keeper := self._connect()):
            keeper.execute("BEGIN IMMEDIATE")
            [application] = keeper.execute("PRAGMA application_id").fetchone()
            has_tables = keeper.execute("SELECT 1 FROM sqlite_master").fetchone()
            if application != APPLICATION_ID and (application or has_tables):
                raise sqlite3.DatabaseError("it is another program's database")
            if application != APPLICATION_ID:
                keeper.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            for table in self._tables:
                keeper.execute(table)
        self._make_private()
        if keeper.execute("PRAGMA user_version").fetchone()[0] < _LAYOUT:
            keeper.execute("PRAGMA journal_mode = DELETE")  # or pages keep their size
            keeper.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            for table in self._padded:
                keeper.execute(f"UPDATE {table} SET content = padded(content)")
            keeper.execute("VACUUM")  # which also drops the bytes that were left behind so far
            keeper.execute(f"PRAGMA user_version = {_LAYOUT}")
        keeper.execute("PRAGMA journal_mode = WAL")  # so that readers never wait
        keeper.execute("SELECT 1 FROM sqlite_master").fetchall()
        # While it is open the journals stay in place, and a deleted file can still be read.
        self._kept_open, self._opened = keeper, self._inodes()

    def _make_private(self) -> None:
        """A restored copy too. A group keeps its rights only if it was given the right to write."""
        for file in (self._file, *self._journals):
            with suppress(FileNotFoundError, PermissionError):
                mode = file.stat().st_mode
                file.chmod(mode & (0o770 if mode & stat.S_IWGRP else 0o700))

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._file, _SECONDS_TO_WAIT_FOR_A_WRITER, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA secure_delete = ON")  # What is deleted is overwritten.
        connection.create_function("padded", 1, lambda each: bytes(_PAGE_BYTES) + unpadded(each))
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
            copy.chmod(0o600)
            copy.replace(self._file)
        self._remove_journals()

    def _remove_journals(self) -> None:
        for journal in self._journals:
            journal.unlink(missing_ok=True)

    def _inodes(self) -> list[int | None]:
        return [_inode(each) for each in (self._file, *self._journals)]

    @contextmanager
    def _alone(self) -> Iterator[sqlite3.Connection]:
        """SQLite up to 3.51.2 can lose commits if one connection writes while another checkpoints."""
        connection = self._connection()
        with self._exclusively():
            yield connection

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


def unpadded(content: bytes) -> bytes:
    return content.lstrip(b"\0")


def _inode(file: Path) -> int | None:
    try:
        return os.stat(file).st_ino
    except FileNotFoundError:
        return None
