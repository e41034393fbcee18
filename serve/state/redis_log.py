"""The log on a Redis or Valkey server, which replicas on any machines share.

All of it lies in one hash, so a server that evicts or loses anything loses it whole.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bigfair.core.errors import InputError
from bigfair.serve.state.log import Head, Position, StateAway, Stored

KEY = "bigfair:state"

_SECONDS_FOR_A_GLANCE = 0.5  # A request may be waiting for it.
_SECONDS_FOR_ENTRIES = 3
_SECONDS_FOR_A_SNAPSHOT = 60

# An entry lies in the field of its number, as "PREVIOUS STAMP CONTENT".
_REFILL = """
if tonumber(redis.call('HGET', KEYS[1], 'number') or -1) >= tonumber(ARGV[1]) then return end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'number', ARGV[1], 'stamp', ARGV[2], 'trimmed', ARGV[1],
           'snapshot_number', ARGV[1], 'snapshot_stamp', ARGV[2], 'snapshot', ARGV[3])
"""
_APPEND = """
local number, previous = unpack(redis.call('HMGET', KEYS[1], 'number', 'stamp'))
if tonumber(number or -1) < tonumber(ARGV[1]) then return end
local entry = previous .. ' ' .. ARGV[2] .. ' ' .. ARGV[3]
redis.call('HSET', KEYS[1], 'number', number + 1, 'stamp', ARGV[2], number + 1, entry)
"""
_SAVE_SNAPSHOT = """
local entry, before, trimmed = unpack(redis.call('HMGET', KEYS[1], ARGV[1], 'snapshot_number', 'trimmed'))
if not entry or entry:match('^%S* (%S*)') ~= ARGV[2] then return end
if tonumber(before) >= tonumber(ARGV[1]) then return end
redis.call('HSET', KEYS[1], 'snapshot_number', ARGV[1], 'snapshot_stamp', ARGV[2],
           'snapshot', ARGV[3], 'trimmed', before)
for number = trimmed + 1, tonumber(before) do redis.call('HDEL', KEYS[1], number) end
"""


class RedisLog:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._glance = _client(url, _SECONDS_FOR_A_GLANCE)
            self._entries = _client(url, _SECONDS_FOR_ENTRIES)
            self._snapshots = _client(url, _SECONDS_FOR_A_SNAPSHOT)
        except ValueError:  # Its text may quote a password.
            raise InputError("--state is no valid URL. Write redis://HOST:PORT/DATABASE.") from None

    def head(self) -> Head | None:
        with self._naming_failures():
            number, stamp, snapshot = self._glance.hmget(KEY, "number", "stamp", "snapshot_number")
        return Head(Position(int(number), stamp.decode()), int(snapshot)) if number else None

    def refill(self, position: Position, snapshot: bytes) -> None:
        with self._naming_failures():
            self._snapshots.eval(_REFILL, 1, KEY, *position, snapshot)

    def append(self, known: int, stamp: str, content: bytes) -> None:
        with self._naming_failures():
            self._entries.eval(_APPEND, 1, KEY, known, stamp, content)

    def entries_after(self, number: int, most: int) -> list[Stored]:
        with self._naming_failures():
            entries = self._entries.hmget(KEY, list(range(number + 1, number + 1 + most)))
        parts = (entry.split(b" ", 2) for entry in itertools.takewhile(bool, entries))
        return [
            Stored(previous.decode(), own.decode(), content) for previous, own, content in parts
        ]

    def snapshot(self) -> tuple[Position, bytes] | None:
        fields = ("snapshot_number", "snapshot_stamp", "snapshot")
        with self._naming_failures():
            number, stamp, content = self._snapshots.hmget(KEY, *fields)
        return (Position(int(number), stamp.decode()), content) if content else None

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        with self._naming_failures():
            self._snapshots.eval(_SAVE_SNAPSHOT, 1, KEY, *position, snapshot)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise StateAway(f"{self.name}: {str(error).rstrip('.')}") from error


def _client(url: str, seconds: float) -> Any:
    # No retries: an append that timed out may have been stored.
    return redis.Redis.from_url(
        url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=Retry(NoBackoff(), 0)
    )
