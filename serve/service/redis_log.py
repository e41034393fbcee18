"""The log on a Redis or Valkey server, which replicas on any machines share.

All of it lies in one hash, so a server that evicts or loses anything loses it whole.
"""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bigfair.core.errors import InputError
from bigfair.serve.service.log import Head, Position, StateAway

KEY = "bigfair:state"

_SECONDS_FOR_A_GLANCE = 0.5  # A request may be waiting for it.
_SECONDS_FOR_ENTRIES = 3
_SECONDS_FOR_A_SNAPSHOT = 60

_BEGIN = """
if (redis.call('HGET', KEYS[1], 'log') or ARGV[1]) ~= ARGV[1] then return end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'log', ARGV[2], 'newest', 0, 'trimmed', 0, 'snapshot_entry', 0,
           'snapshot', ARGV[3])
"""
_APPEND = """
if redis.call('HGET', KEYS[1], 'log') ~= ARGV[1] then return end
local number = redis.call('HGET', KEYS[1], 'newest') + 1
redis.call('HSET', KEYS[1], 'newest', number, number, ARGV[2])
return number
"""
_SAVE_SNAPSHOT = """
local log, before, trimmed = unpack(redis.call('HMGET', KEYS[1], 'log', 'snapshot_entry', 'trimmed'))
if log ~= ARGV[1] or tonumber(before) >= tonumber(ARGV[2]) then return end
redis.call('HSET', KEYS[1], 'snapshot_entry', ARGV[2], 'snapshot', ARGV[3], 'trimmed', before)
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
            log, newest, snapshot = self._glance.hmget(KEY, "log", "newest", "snapshot_entry")
        return Head(Position(log.decode(), int(newest)), int(snapshot)) if log else None

    def begin(self, replaced: str | None, snapshot: bytes) -> None:
        with self._naming_failures():
            self._snapshots.eval(_BEGIN, 1, KEY, replaced or "", uuid.uuid4().hex, snapshot)

    def append(self, log: str, entry: bytes) -> int | None:
        with self._naming_failures():
            number: int | None = self._entries.eval(_APPEND, 1, KEY, log, entry)
        return number

    def entries_after(self, position: Position, most: int) -> list[bytes]:
        numbers = range(position.entry + 1, position.entry + 1 + most)
        with self._naming_failures():
            log, *entries = self._entries.hmget(KEY, "log", *numbers)
        return list(itertools.takewhile(bool, entries)) if log == position.log.encode() else []

    def snapshot(self) -> tuple[Position, bytes] | None:
        with self._naming_failures():
            log, entry, content = self._snapshots.hmget(KEY, "log", "snapshot_entry", "snapshot")
        return (Position(log.decode(), int(entry)), content) if log else None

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
