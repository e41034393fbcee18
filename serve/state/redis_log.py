"""The log on a Redis or Valkey server, which replicas on any machines share.

The log and its snapshot lie in one hash, so a server that evicts or loses it loses it whole.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bigfair.core.errors import InputError
from bigfair.serve.state import Change, LogHead, LogPosition, StateAway, StoredEntry
from bigfair.store.forgotten import ErasureList
from bigfair.store.location import Location

# How long each kind of call may take, in seconds.
_QUICK, _USUAL, _SLOW = 0.5, 3.0, 60.0
KEY = "bigfair:state"

_READER = "bigfair:reader:"
_REWRITES = "bigfair:rewrites"  # those of the server's files that hold erased bytes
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
        try:
            self._url = parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:  # It is part of a password.
                raise ValueError
            self._clients = _clients(url)
        except (ValueError, TypeError):  # Its text may quote a password.
            raise InputError(
                "--state is no valid URL. Write redis://:PASSWORD@HOST:PORT/DATABASE, and in the "
                "password write / as %2F, ? as %3F and # as %23."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._connect_anew(may_be_demoted=True)
        home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.erasures = ErasureList(Location.of(f"{home}/bigfair/{quote(self.name, '')}.erased"))
        with suppress(StateAway), self._client(_QUICK) as client:
            if client.info("cluster").get("cluster_enabled"):
                raise InputError(
                    f"{self.name} is a Redis Cluster, which cannot change several readers at once.\n"
                    "Give --state a server that is not in cluster mode. It may have replicas."
                )

    @contextmanager
    def _client(self, seconds: float = _USUAL) -> Iterator[Any]:
        clients = self._clients
        try:
            yield clients[seconds]
        except redis.RedisError as error:
            if clients is self._clients:
                self._connect_anew(may_be_demoted=isinstance(error, redis.ReadOnlyError))
            raise StateAway(f"{self.name}: {str(error).rstrip('.')}") from error

    def _connect_anew(self, may_be_demoted: bool) -> None:
        """After a failover the host may be another server. If that is a replica, use its primary."""
        clients = _clients(self._url.geturl())
        with suppress(redis.RedisError):
            if may_be_demoted and (role := clients[_QUICK].info("replication")).get("master_host"):
                login, at, _ = self._url.netloc.rpartition("@")
                host = f"[{name}]" if ":" in (name := str(role["master_host"])) else name
                primary = self._url._replace(netloc=f"{login}{at}{host}:{role['master_port']}")
                if role["master_link_status"] == "up":
                    clients = _clients(primary.geturl())
        self._clients = clients

    def head(self) -> LogHead | None:
        with self._client(_QUICK) as client:
            number, stamp, snapshot = client.hmget(KEY, "number", "stamp", "snapshot_number")
        if not number:
            return None
        return LogHead(LogPosition(int(float(number)), stamp.decode()), int(snapshot))

    def refill(self, position: LogPosition, snapshot: bytes) -> None:
        with self._client(_SLOW) as client:
            client.eval(_REFILL, 1, KEY, *position, snapshot)

    def append(self, known: int, stamp: str, content: bytes) -> None:
        with self._client() as client:
            client.eval(_APPEND, 1, KEY, known, stamp, content)

    def entries_after(self, number: int, most: int) -> list[StoredEntry]:
        with self._client() as client:
            entries = client.hmget(KEY, list(range(number + 1, number + 1 + most)))
        return [_stored(entry) for entry in itertools.takewhile(bool, entries)]

    def snapshot(self) -> tuple[LogPosition, bytes] | None:
        fields = ("snapshot_number", "snapshot_stamp", "snapshot")
        with self._client(_SLOW) as client:
            number, stamp, content = client.hmget(KEY, *fields)
        return (LogPosition(int(number), stamp.decode()), content) if content else None

    def save_snapshot(self, position: LogPosition, snapshot: bytes) -> None:
        with self._client(_SLOW) as client:
            client.eval(_SAVE_SNAPSHOT, 1, KEY, *position, snapshot)

    def try_writing(self, size: int) -> None:
        with self._client() as client:
            client.set(_TRIAL, bytes(size), ex=5)

    def vectors(self, model: str, ids: Sequence[str]) -> list[bytes | None]:
        with self._client() as client:
            return list(client.hmget(f"{_MODELS}:{model}", ids))

    def save_vectors(self, model: str, vectors: Mapping[str, bytes | None]) -> None:
        with self._client() as client:
            if kept := {news_id: each for news_id, each in vectors.items() if each}:
                client.sadd(_MODELS, model)
                client.hset(f"{_MODELS}:{model}", mapping=kept)
            if removed := vectors.keys() - kept.keys():
                client.hdel(f"{_MODELS}:{model}", *removed)

    def remove_vectors(self, but_of: Collection[str]) -> None:
        with self._client() as client:
            for model in {each.decode() for each in client.smembers(_MODELS)} - set(but_of):
                client.unlink(f"{_MODELS}:{model}")
                client.srem(_MODELS, model)

    def reader(self, key: str) -> bytes | None:
        with self._client(_QUICK) as client:
            content: bytes | None = client.get(_READER + key)
        return content

    def change_readers(self, keys: Sequence[str], change: Change, seconds: int) -> None:
        names = [_READER + key for key in keys]

        def attempt(transaction: Any) -> None:
            stored = transaction.mget(names)
            transaction.multi()
            for name, before, content in zip(names, stored, change(stored), strict=True):
                if not content:
                    transaction.delete(name)
                elif content != before:
                    transaction.set(name, content, ex=seconds)

        with self._client() as client:
            client.transaction(attempt, *names)  # It is repeated if another replica came between.

    def tidy(self) -> None:
        """Readers expire by themselves. But erased bytes stay in files until those are rewritten."""
        with self._client() as client, suppress(redis.ResponseError):  # A host may forbid it.
            if not client.exists(_REWRITES):
                return
            files = client.info("persistence")
            if not (files.get("aof_rewrite_in_progress") or files.get("rdb_bgsave_in_progress")):
                if (due := client.spop(_REWRITES)) == b"aof" and files.get("aof_enabled"):
                    client.bgrewriteaof()
                elif due == b"dump" and client.config_get("save").get("save"):
                    client.bgsave()

    def erase_entries(self, up_to: int) -> None:
        with self._client(_SLOW) as client:
            client.eval(_ERASE, 1, KEY, up_to)
            client.sadd(_REWRITES, "aof", "dump")

    def finish(self) -> None:
        """The server keeps its own files."""


def _clients(url: str) -> dict[float, Any]:
    # No retries: an append that timed out may have been stored.
    clients = {
        seconds: redis.Redis.from_url(
            url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=Retry(NoBackoff(), 0)
        )
        for seconds in (_QUICK, _USUAL, _SLOW)
    }
    clients[_QUICK].connection_pool.make_connection()  # which checks the URL's options
    return clients


def _stored(entry: bytes) -> StoredEntry:
    """It never fails. Damage is found later, by the entry's checksum and stamps."""
    previous, _, rest = entry.partition(b" ")
    stamp, _, content = rest.partition(b" ")
    return StoredEntry(previous.decode(errors="replace"), stamp.decode(errors="replace"), content)
