"""The log on a Redis or Valkey server, which replicas on any machines share.

The log and its snapshot lie in one hash, so a server that evicts or loses it loses it whole.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from bigfair.serve.state.log import Head, Position, Stored
from bigfair.serve.state.redis_server import GLANCE, LARGE, RedisServer

KEY = "bigfair:state"

_READER = "bigfair:reader:"
_TRIAL = "bigfair:trial"
_MODELS = "bigfair:vectors"  # and after a colon, each model's own

# An entry lies in the field of its number, as "PREVIOUS STAMP CONTENT".
# Numbers go through string.format, since some servers would write 100,000,000 as 1e+8.
_REFILL = """
if tonumber(redis.call('HGET', KEYS[1], 'number') or -1) >= tonumber(ARGV[1]) then return end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'number', ARGV[1], 'stamp', ARGV[2], 'trimmed', ARGV[1],
           'snapshot_number', ARGV[1], 'snapshot_stamp', ARGV[2], 'snapshot', ARGV[3])
"""
_APPEND = """
local number, previous = unpack(redis.call('HMGET', KEYS[1], 'number', 'stamp'))
if tonumber(number or -1) < tonumber(ARGV[1]) then return end
local entry, next = previous .. ' ' .. ARGV[2] .. ' ' .. ARGV[3], string.format('%d', number + 1)
redis.call('HSET', KEYS[1], 'number', next, 'stamp', ARGV[2], next, entry)
"""
_SAVE_SNAPSHOT = """
local entry, before, trimmed = unpack(redis.call('HMGET', KEYS[1], ARGV[1], 'snapshot_number', 'trimmed'))
if not entry or entry:match('^%S* (%S*)') ~= ARGV[2] then return end
if tonumber(before) >= tonumber(ARGV[1]) then return end
redis.call('HSET', KEYS[1], 'snapshot_number', ARGV[1], 'snapshot_stamp', ARGV[2],
           'snapshot', ARGV[3], 'trimmed', before)
for number = trimmed + 1, tonumber(before) do redis.call('HDEL', KEYS[1], string.format('%d', number)) end
"""
_ERASE = """
local covered, trimmed = unpack(redis.call('HMGET', KEYS[1], 'snapshot_number', 'trimmed'))
local last = math.min(tonumber(covered or 0), tonumber(ARGV[1]))
for number = (trimmed or 0) + 1, last do redis.call('HDEL', KEYS[1], string.format('%d', number)) end
"""


class RedisLog:
    def __init__(self, url: str) -> None:
        self._server = RedisServer(url)
        self.name = self._server.name

    def head(self) -> Head | None:
        with self._server.client(GLANCE) as client:
            number, stamp, snapshot = client.hmget(KEY, "number", "stamp", "snapshot_number")
        return Head(Position(int(float(number)), stamp.decode()), int(snapshot)) if number else None

    def refill(self, position: Position, snapshot: bytes) -> None:
        with self._server.client(LARGE) as client:
            client.eval(_REFILL, 1, KEY, *position, snapshot)

    def append(self, known: int, stamp: str, content: bytes) -> None:
        with self._server.client() as client:
            client.eval(_APPEND, 1, KEY, known, stamp, content)

    def entries_after(self, number: int, most: int) -> list[Stored]:
        with self._server.client() as client:
            entries = client.hmget(KEY, list(range(number + 1, number + 1 + most)))
        return [_stored(entry) for entry in itertools.takewhile(bool, entries)]

    def snapshot(self) -> tuple[Position, bytes] | None:
        fields = ("snapshot_number", "snapshot_stamp", "snapshot")
        with self._server.client(LARGE) as client:
            number, stamp, content = client.hmget(KEY, *fields)
        return (Position(int(number), stamp.decode()), content) if content else None

    def save_snapshot(self, position: Position, snapshot: bytes) -> None:
        with self._server.client(LARGE) as client:
            client.eval(_SAVE_SNAPSHOT, 1, KEY, *position, snapshot)

    def try_writing(self, size: int) -> None:
        with self._server.client() as client:
            client.set(_TRIAL, bytes(size), ex=5)

    def vectors(self, model: str, ids: Sequence[str]) -> list[bytes | None]:
        with self._server.client() as client:
            return list(client.hmget(f"{_MODELS}:{model}", ids))

    def save_vectors(self, model: str, vectors: Mapping[str, bytes | None]) -> None:
        with self._server.client() as client:
            if kept := {news_id: each for news_id, each in vectors.items() if each}:
                client.sadd(_MODELS, model)
                client.hset(f"{_MODELS}:{model}", mapping=kept)
            if removed := vectors.keys() - kept.keys():
                client.hdel(f"{_MODELS}:{model}", *removed)

    def remove_vectors(self, but_of: Collection[str]) -> None:
        with self._server.client() as client:
            for model in {each.decode() for each in client.smembers(_MODELS)} - set(but_of):
                client.unlink(f"{_MODELS}:{model}")
                client.srem(_MODELS, model)

    def reader(self, key: str) -> bytes | None:
        with self._server.client(GLANCE) as client:
            content: bytes | None = client.get(_READER + key)
        return content

    def change_readers(
        self, keys: Sequence[str], change: Callable[[list[bytes | None]], list[bytes]], seconds: int
    ) -> None:
        names = [_READER + key for key in keys]

        def attempt(transaction: Any) -> None:
            changed = change(transaction.mget(names))
            transaction.multi()
            for name, content in zip(names, changed, strict=True):
                transaction.set(name, content, ex=seconds)

        with self._server.client() as client:
            client.transaction(attempt, *names)  # It is repeated if another replica came between.

    def remove_reader(self, key: str) -> bool:
        with self._server.client() as client:
            return bool(client.delete(_READER + key))

    def remove_expired_readers(self) -> None:
        """The server does so by itself."""

    def erase_entries(self, up_to: int) -> None:
        with self._server.client(LARGE) as client:
            client.eval(_ERASE, 1, KEY, up_to)

    def finish(self) -> None:
        """The server keeps its own files."""


def _stored(entry: bytes) -> Stored:
    """Whatever its damage, which its reader then finds."""
    previous, _, rest = entry.partition(b" ")
    stamp, _, content = rest.partition(b" ")
    return Stored(previous.decode(errors="replace"), stamp.decode(errors="replace"), content)
