"""The log in one SQLite file, which the workers of one machine share."""

import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bigfair.core.errors import InputError
from bigfair.serve.service.log import Head, Position, StateAway

_APPLICATION_ID = int.from_bytes(b"bigf")
_SECONDS_TO_WAIT_FOR_A_WRITER = 10
_TABLES = (
    "CREATE TABLE IF NOT EXISTS head (log TEXT, newest INTEGER, snapshot_entry INTEGER)",
    "CREATE TABLE IF NOT EXISTS snapshot (content BLOB)",
    "CREATE TABLE IF NOT EXISTS entries (number INTEGER PRIMARY KEY, content BLOB)",
)


class SqliteLog:
    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self._of_thread = threading.local()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._claim()
        except (OSError, sqlite3.Error, StateAway) as error:
            raise InputError(
                f"cannot keep the service's state in {file}: {error.__cause__ or error}.\n"
                "Give --state the name of a new file, in a folder that can be written."
            ) from error

    def _claim(self) -> None:
        with self._transaction() as database:
            [application] = database.execute("PRAGMA application_id").fetchone()
            has_tables = database.execute("SELECT 1 FROM sqlite_master").fetchone()
            if application != _APPLICATION_ID and (application or has_tables):
                raise sqlite3.DatabaseError("it is another program's database")
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            for table in _TABLES:
                database.execute(table)
        self._connection().execute("PRAGMA journal_mode = WAL")  # so that readers never wait

    def head(self) -> Head | None:
        with self._transaction(writes=False) as database:
            return _head(database)

    def begin(self, replaced: str | None, snapshot: bytes) -> None:
        with self._transaction() as database:
            if (head := _head(database)) and head.newest.log != replaced:
                return
            for table in ("head", "snapshot", "entries"):
                database.execute(f"DELETE FROM {table}")
            database.execute("INSERT INTO head VALUES (?, 0, 0)", [uuid.uuid4().hex])
            database.execute("INSERT INTO snapshot VALUES (?)", [snapshot])

    def append(self, log: str, entry: bytes) -> int | None:
        with self._transaction() as database:
            if not (head := _head(database)) or head.newest.log != log:
                return None
            number = head.newest.entry + 1
            database.execute("INSERT INTO entries VALUES (?, ?)", [number, entry])
            database.execute("UPDATE head SET newest = ?", [number])
            return number

    def entries_after(self, position: Position, most: int) -> list[bytes]:
        with self._transaction(writes=False) as database:
            found = database.execute(
                "SELECT number, content FROM entries, head "
                "WHERE log = ? AND number > ? ORDER BY number LIMIT ?",
                [*position, most],
            ).fetchall()
        follows = found and found[0][0] == position.entry + 1
        return [content for _, content in found] if follows else []

    def snapshot(self) -> tuple[Position, bytes] | None:
        with self._transaction(writes=False) as database:
            row = database.execute(
                "SELECT log, snapshot_entry, content FROM head, snapshot"
            ).fetchone()
        return (Position(row[0], row[1]), row[2]) if row else None

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        with self._transaction() as database:
            head = _head(database)
            if head and head.newest.log == position.log and head.snapshot_entry < position.entry:
                database.execute("UPDATE snapshot SET content = ?", [snapshot])
                database.execute("UPDATE head SET snapshot_entry = ?", [position.entry])
                database.execute("DELETE FROM entries WHERE number <= ?", [head.snapshot_entry])

    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._of_thread, "connection"):
            self._of_thread.connection = sqlite3.connect(
                self.name, _SECONDS_TO_WAIT_FOR_A_WRITER, isolation_level=None
            )
        connection: sqlite3.Connection = self._of_thread.connection
        return connection

    @contextmanager
    def _transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection() as connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except sqlite3.Error as error:
            raise StateAway(f"{self.name}: {error}") from error


def _head(database: sqlite3.Connection) -> Head | None:
    row = database.execute("SELECT log, newest, snapshot_entry FROM head").fetchone()
    return Head(Position(row[0], row[1]), row[2]) if row else None
