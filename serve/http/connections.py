"""Telling a proxy's connections, and closing silent ones before they use up our file descriptors."""

import asyncio
import math
import resource
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import ClassVar

import psutil
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SECONDS_OF_SILENCE = 10  # before a first request, or within one
SECONDS_TO_KEEP_ALIVE = 75  # A load balancer's is often 60, and it must be the one that closes.

IS_A_PROXYS = "is a proxy's"  # in a request's state: a function that tells so of its connection

_SILENT_PROXIES = {"nginx", "openresty", "haproxy", "socat"}  # which add no header by default
_SECONDS_BETWEEN_LOOKS = 3
_MOST_CONNECTIONS = 10_000
_OTHER_DESCRIPTORS = 200


class Connection(HttpToolsProtocol):
    # When to close each connection that awaits no answer. The longest silent comes first.
    _deadlines: ClassVar[dict["Connection", float]] = {}
    _is_within_request = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {IS_A_PROXYS: cache(partial(_is_a_proxy, self.client))}
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_DESCRIPTORS
        if len(self.connections) > min(room, _MOST_CONNECTIONS) and self._deadlines:
            next(iter(self._deadlines))._hang_up()
        self._close_if_silent_for(SECONDS_OF_SILENCE)
        self._check_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        is_owed_an_answer = self.cycle and not self.cycle.response_complete
        if self._is_within_request or not is_owed_an_answer:
            self._close_if_silent_for(SECONDS_OF_SILENCE)
        else:
            self._deadlines.pop(self, None)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_within_request = True

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_within_request = False

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self._is_within_request:
            self._close_if_silent_for(SECONDS_TO_KEEP_ALIVE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadlines.pop(self, None)
        super().connection_lost(exc)

    def _close_if_silent_for(self, seconds: float) -> None:
        self._deadlines.pop(self, None)
        if not self.transport.is_closing():
            self._deadlines[self] = self.loop.time() + seconds

    def _check_deadline(self) -> None:
        """It polls, since setting a timer for each request would cost as much as refusing it."""
        if self._deadlines.get(self, math.inf) < self.loop.time():
            self._hang_up()
        elif not self.transport.is_closing():
            self.loop.call_later(_SECONDS_BETWEEN_LOOKS, self._check_deadline)

    def _hang_up(self) -> None:
        self._deadlines.pop(self, None)
        self.transport.abort()


def _is_a_proxy(client: object) -> bool:
    """While a proxy runs here, a program of another user may be that proxy, as we cannot see which it is."""
    if _SILENT_PROXIES.isdisjoint(map(_program_of, psutil.pids())):
        return False
    with suppress(psutil.AccessDenied):  # macOS tells only root.
        pid = next((c.pid for c in psutil.net_connections("tcp") if c.laddr == client), None)
        return pid is None or _program_of.__wrapped__(pid) in _SILENT_PROXIES
    return False


@lru_cache(2**12)
def _program_of(pid: int) -> str:
    with suppress(psutil.Error):
        return str(psutil.Process(pid).name())
    return ""


def allow_many_connections() -> None:
    """The usual limit of 1,024 descriptors is a soft one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_CONNECTIONS + _OTHER_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
