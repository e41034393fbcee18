"""The log in one SQLite file, which the workers of one machine share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bigfair.core.errors import InputError
from bigfair.serve.state.log import Head, Position, StateAway, Stored

_APPLICATION_ID = int.from_bytes(b"bigf")
_SECONDS_TO_WAIT_FOR_A_WRITER = 10
_TABLES = (
    "CREATE TABLE IF NOT EXISTS head (number INTEGER, stamp TEXT, snapshot_number INTEGER)",
    "CREATE TABLE IF NOT EXISTS snapshot (number INTEGER, stamp TEXT, content BLOB)",
    "CREATE TABLE IF NOT EXISTS entries "
    "(number INTEGER PRIMARY KEY, previous TEXT, stamp TEXT, content BLOB)",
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

    def refill(self, position: Position, snapshot: bytes) -> None:
        with self._transaction() as database:
            if (head := _head(database)) and head.newest.number >= position.number:
                return
            for table in ("head", "snapshot", "entries"):
                database.execute(f"DELETE FROM {table}")
            database.execute("INSERT INTO head VALUES (?, ?, ?)", [*position, position.number])
            database.execute("INSERT INTO snapshot VALUES (?, ?, ?)", [*position, snapshot])

    def append(self, known: int, stamp: str, content: bytes) -> None:
        with self._transaction() as database:
            if (head := _head(database)) and head.newest.number >= known:
                number, previous = head.newest.number + 1, head.newest.stamp
                row = [number, previous, stamp, content]
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
                database.execute("UPDATE head SET number = ?, stamp = ?", [number, stamp])

    def entries_after(self, number: int, most: int) -> list[Stored]:
        with self._transaction(writes=False) as database:
            query = "SELECT * FROM entries WHERE number > ? ORDER BY number LIMIT ?"
            found = database.execute(query, [number, most]).fetchall()
        follows = found and found[0][0] == number + 1
        return [Stored(*row[1:]) for row in found] if follows else []

    def snapshot(self) -> tuple[Position, bytes] | None:
        with self._transaction(writes=False) as database:
            row = database.execute("SELECT * FROM snapshot").fetchone()
        return (Position(row[0], row[1]), row[2]) if row else None

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        with self._transaction() as database:
            query = "SELECT 1 FROM entries WHERE number = ? AND stamp = ?"
            is_of_this_log = database.execute(query, position).fetchone()
            head = _head(database)
            if head and is_of_this_log and head.snapshot_number < position.number:
                database.execute("DELETE FROM snapshot")
                database.execute("INSERT INTO snapshot VALUES (?, ?, ?)", [*position, snapshot])
                database.execute("UPDATE head SET snapshot_number = ?", [position.number])
                database.execute("DELETE FROM entries WHERE number <= ?", [head.snapshot_number])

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
    row = database.execute("SELECT * FROM head").fetchone()
    return Head(Position(row[0], row[1]), row[2]) if row else None
