"""Connections to a Redis or Valkey server, which find the new primary after a failover."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bigfair.core.errors import InputError
from bigfair.serve.state.log import StateAway

# How long each kind of call may take, in seconds.
GLANCE, USUAL, LARGE = 0.5, 3.0, 60.0


class RedisServer:
    def __init__(self, url: str) -> None:
        try:
            self._given = parts = urlsplit(url)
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

    @contextmanager
    def client(self, seconds: float = USUAL) -> Iterator[Any]:
        clients = self._clients
        try:
            yield clients[seconds]
        except redis.RedisError as error:
            if clients is self._clients:
                self._connect_anew(may_be_demoted=isinstance(error, redis.ReadOnlyError))
            raise StateAway(f"{self.name}: {str(error).rstrip('.')}") from error

    def _connect_anew(self, may_be_demoted: bool) -> None:
        """The name may lead to another server by now. If it leads to a replica, ask that."""
        clients = _clients(self._given.geturl())
        with suppress(redis.RedisError):
            if may_be_demoted and (role := clients[GLANCE].info("replication")).get("master_host"):
                login, at, _ = self._given.netloc.rpartition("@")
                host = f"[{name}]" if ":" in (name := str(role["master_host"])) else name
                primary = self._given._replace(netloc=f"{login}{at}{host}:{role['master_port']}")
                if role["master_link_status"] == "up":
                    clients = _clients(primary.geturl())
        self._clients = clients


def _clients(url: str) -> dict[float, Any]:
    # No retries: an append that timed out may have been stored.
    clients = {
        seconds: redis.Redis.from_url(
            url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=Retry(NoBackoff(), 0)
        )
        for seconds in (GLANCE, USUAL, LARGE)
    }
    clients[GLANCE].connection_pool.make_connection()  # which checks the URL's options
    return clients
