"""The log in one SQLite file, which the workers of one machine share, and which may vanish under them.

SQLite overwrites what is deleted. But when it rebalances a table it moves rows, and leaves their old
bytes in the page. It never moves a row's overflow, so personal content is `padded` into that.
"""

import fcntl
import json
import os
import sqlite3
import stat
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.serve.state import Change, LogHead, LogPosition, StateAway, StoredEntry
from bigfair.store.forgotten import ErasureList
from bigfair.store.location import Location
from bigfair.store.service import APPLICATION_ID

_SECONDS_TO_WAIT_FOR_A_WRITER = 10
_SMALLEST_DATABASE = 512  # SQLite would take a file of one byte for an empty database.
_PAGE_BYTES = 1_024
_LAYOUT = 2  # the first with padding and pages of that size

_TABLES = (
    "CREATE TABLE IF NOT EXISTS head (number INTEGER, stamp TEXT, snapshot_number INTEGER)",
    "CREATE TABLE IF NOT EXISTS snapshot (number INTEGER, stamp TEXT, content BLOB)",
    "CREATE TABLE IF NOT EXISTS entries "
    "(number INTEGER PRIMARY KEY, previous TEXT, stamp TEXT, content BLOB)",
    "CREATE TABLE IF NOT EXISTS trial (id INTEGER PRIMARY KEY, content BLOB)",
    "CREATE TABLE IF NOT EXISTS vectors (model TEXT, id TEXT, content BLOB, PRIMARY KEY (model, id))",
    "CREATE TABLE IF NOT EXISTS readers (key TEXT PRIMARY KEY, expires INTEGER, content BLOB)",
    "CREATE INDEX IF NOT EXISTS readers_by_expiry ON readers (expires)",
)
_AMONG = "IN (SELECT value FROM json_each(?))"
_ROWS_AT_ONCE = 1_000  # so that no other write waits for long


class SqliteFile:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()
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
    def connected(self) -> Iterator[sqlite3.Connection]:
        """This thread's connection, to the file that has our name now."""
        own = self._of_thread
        try:
            if getattr(own, "inodes", None) != self._inodes():
                with self._exclusively():
                    if self._inodes() != self._opened:
                        self._open_again()
                    own.connection, own.inodes = self._connect(), self._opened
            yield own.connection
        except (OSError, sqlite3.Error) as error:
            raise StateAway(f"{self._file}: {error}") from error

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.connected() as connection:
            with self._exclusively(), connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
            if self._inodes() != self._of_thread.inodes:
                raise OSError("it was deleted or replaced during a write")

    def checkpoint(self) -> None:
        """Move the latest writes from the -wal file into the file itself, and empty that."""
        with self.connected() as connection, self._exclusively():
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
            for table in _TABLES:
                keeper.execute(table)
        self._make_private()
        if keeper.execute("PRAGMA user_version").fetchone()[0] < _LAYOUT:
            keeper.execute("PRAGMA journal_mode = DELETE")  # or pages keep their size
            keeper.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            for table in ("entries", "readers"):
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

    def _open_again(self) -> None:
        database, *journals = self._inodes()
        if database in (None, self._opened[0]):
            with tempfile.TemporaryDirectory(prefix=".bigfair-", dir=self._file.parent) as folder:
                with closing(sqlite3.connect(copy := Path(folder, "copy"))) as target:
                    self._kept_open.backup(target)
                copy.chmod(0o600)
                copy.replace(self._file)
            self._remove_journals()
            warn(f"{self._file}, or its journal, was deleted. It is written anew, whole.")
        elif set(journals) & set(self._opened[1:]):  # They belong to the file that was replaced.
            self._remove_journals()
        self._open()

    def _remove_journals(self) -> None:
        for journal in self._journals:
            journal.unlink(missing_ok=True)

    def _inodes(self) -> list[int | None]:
        return [_inode(each) for each in (self._file, *self._journals)]

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """A lock among threads and workers. It is on the folder, which outlasts the file.

        SQLite up to 3.51.2 can lose commits if one connection writes while another checkpoints.
        """
        self._file.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)


def unpadded(content: bytes) -> bytes:
    return content.lstrip(b"\0")


def _inode(file: Path) -> int | None:
    try:
        return os.stat(file).st_ino
    except FileNotFoundError:
        return None


class SqliteLog:
    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self._file = SqliteFile(file)
        stem = str(file.resolve()).removesuffix(".db")
        self.erasures = ErasureList(Location.of(f"{stem}.erased"))

    def head(self) -> LogHead | None:
        with self._file.connected() as database:
            return _head(database)

    def refill(self, position: LogPosition, snapshot: bytes) -> None:
        with self._file.writing() as database:
            if (head := _head(database)) and head.newest.number >= position.number:
                return
            for table in ("head", "snapshot", "entries"):
                database.execute(f"DELETE FROM {table}")
            database.execute("INSERT INTO head VALUES (?, ?, ?)", [*position, position.number])
            database.execute("INSERT INTO snapshot VALUES (?, ?, ?)", [*position, snapshot])

    def append(self, known: int, stamp: str, content: bytes) -> None:
        with self._file.writing() as database:
            if (head := _head(database)) and head.newest.number >= known:
                number, previous = head.newest.number + 1, head.newest.stamp
                row = [number, previous, stamp, content]
                database.execute("INSERT INTO entries VALUES (?, ?, ?, padded(?))", row)
                database.execute("UPDATE head SET number = ?, stamp = ?", [number, stamp])

    def entries_after(self, number: int, most: int) -> list[StoredEntry]:
        with self._file.connected() as database:
            query = "SELECT * FROM entries WHERE number > ? ORDER BY number LIMIT ?"
            found = database.execute(query, [number, most]).fetchall()
        follows = found and found[0][0] == number + 1
        return [StoredEntry(row[1], row[2], unpadded(row[3])) for row in found] if follows else []

    def snapshot(self) -> tuple[LogPosition, bytes] | None:
        with self._file.connected() as database:
            row = database.execute("SELECT * FROM snapshot").fetchone()
        return (LogPosition(row[0], row[1]), row[2]) if row else None

    def save_snapshot(self, position: LogPosition, snapshot: bytes) -> None:
        with self._file.writing() as database:
            query = "SELECT 1 FROM entries WHERE number = ? AND stamp = ?"
            is_of_this_log = database.execute(query, position).fetchone()
            head = _head(database)
            if head and is_of_this_log and head.snapshot_number < position.number:
                database.execute("DELETE FROM snapshot")
                database.execute("INSERT INTO snapshot VALUES (?, ?, ?)", [*position, snapshot])
                database.execute("UPDATE head SET snapshot_number = ?", [position.number])
                database.execute("DELETE FROM entries WHERE number <= ?", [head.snapshot_number])

    def try_writing(self, size: int) -> None:
        with self._file.writing() as database:
            database.execute("REPLACE INTO trial VALUES (0, randomblob(?))", [size])

    def vectors(self, model: str, ids: Sequence[str]) -> list[bytes | None]:
        with self._file.connected() as database:
            query = f"SELECT id, content FROM vectors WHERE model = ? AND id {_AMONG}"
            found = dict(database.execute(query, [model, json.dumps(ids)]).fetchall())
        return [found.get(news_id) for news_id in ids]

    def save_vectors(self, model: str, vectors: Mapping[str, bytes | None]) -> None:
        kept = [(model, news_id, each) for news_id, each in vectors.items() if each]
        removed = [(model, news_id) for news_id, each in vectors.items() if not each]
        with self._file.writing() as database:
            database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", kept)
            database.executemany("DELETE FROM vectors WHERE model = ? AND id = ?", removed)

    def remove_vectors(self, but_of: Collection[str]) -> None:
        some = f"SELECT rowid FROM vectors WHERE model NOT {_AMONG} LIMIT {_ROWS_AT_ONCE}"
        removal, removed = f"DELETE FROM vectors WHERE rowid IN ({some})", _ROWS_AT_ONCE
        while removed == _ROWS_AT_ONCE:
            with self._file.writing() as database:
                removed = database.execute(removal, [json.dumps(list(but_of))]).rowcount

    def reader(self, key: str) -> bytes | None:
        with self._file.connected() as database:
            return _reader(database, key)

    def change_readers(self, keys: Sequence[str], change: Change, seconds: int) -> None:
        with self._file.writing() as database:
            stored, expires = [_reader(database, key) for key in keys], int(time.time() + seconds)
            for key, before, content in zip(keys, stored, change(stored), strict=True):
                if not content:
                    database.execute("DELETE FROM readers WHERE key = ?", [key])
                elif content != before:
                    row = [key, expires, content]
                    database.execute("REPLACE INTO readers VALUES (?, ?, padded(?))", row)

    def tidy(self) -> None:
        with self._file.writing() as database:
            expired = f"SELECT rowid FROM readers WHERE expires <= ? LIMIT {_ROWS_AT_ONCE}"
            database.execute(f"DELETE FROM readers WHERE rowid IN ({expired})", [time.time()])

    def erase_entries(self, up_to: int) -> None:
        with self._file.writing() as database:
            covered = "min(?, (SELECT snapshot_number FROM head))"
            database.execute(f"DELETE FROM entries WHERE number <= {covered}", [up_to])
        self._file.checkpoint()

    def finish(self) -> None:
        self._file.checkpoint()


def _reader(database: sqlite3.Connection, key: str) -> bytes | None:
    query = "SELECT content FROM readers WHERE key = ? AND expires > ?"
    row = database.execute(query, [key, time.time()]).fetchone()
    return unpadded(row[0]) if row else None


def _head(database: sqlite3.Connection) -> LogHead | None:
    row = database.execute("SELECT * FROM head").fetchone()
    return LogHead(LogPosition(row[0], row[1]), row[2]) if row else None
