"""What gets in: a request's token or origin, its size and queue, and how long a connection may idle."""

import asyncio
import base64
import hmac
import math
import re
import resource
import time
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import ClassVar

import psutil
from prometheus_client import Histogram
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bigfair.serve.messages import MOST_BODY_BYTES
from bigfair.serve.options import TOKEN_VARIABLE, ServeOptions, token

MOST_WAITING = 128  # for each route and method, in each worker

_MOST_BYTES_ARRIVING = 64 * MOST_BODY_BYTES
_OPEN = [("GET", "/health"), ("HEAD", "/health")]
# A browser sends the password along with any site's request, so it opens only pages that read.
_IN_A_BROWSER = [("GET", "/"), ("GET", "/metrics"), ("GET", "/openapi.json")]
_GONE = 499  # as nginx counts a caller who did not wait for an answer
_BUSY = "too many such requests are waiting already. Send it again later."
_NOT_LOCAL = (
    "with no token, this service answers only programs on its own machine, and no proxy or web "
    f"page. Start it with {TOKEN_VARIABLE} set to a secret."
)
_AS_A_PASSWORD = "In a browser, give it as the password, with any user name."
_ASKING_FOR_A_PASSWORD = {"WWW-Authenticate": 'Basic realm="bigfair", charset="UTF-8"'}
_OF_A_PROXY = re.compile(r"forwarded|^via$|-ip$|^x-(original|envoy)-")  # in a header's name
_TOO_LARGE = f"the body is over the limit of {MOST_BODY_BYTES:,} bytes. Send it in parts."

SECONDS_OF_SILENCE = 10  # before a first request, or within one
SECONDS_TO_KEEP_ALIVE = 75  # A load balancer's is often 60, and it must be the one that closes.

IS_A_PROXYS = "is a proxy's"  # in a request's state: a function that tells so of its connection

_SILENT_PROXIES = {"nginx", "openresty", "haproxy", "socat"}  # which add no header by default
_SECONDS_BETWEEN_LOOKS = 3
_MOST_CONNECTIONS = 10_000
_OTHER_DESCRIPTORS = 200


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    # A message may quote half of a surrogate pair, which has no UTF-8.
    return JSONResponse({"message": message.encode(errors="replace").decode()}, status, headers)


class Guard:
    def __init__(self, app: Starlette, options: ServeOptions, latency: Histogram) -> None:
        self._app, self._options, self._token = app, options, token()
        self._latency = latency
        self._busy = refusal(503, _BUSY, {"Retry-After": "1"})
        self._arriving = 0  # bytes of bodies that are not whole yet
        self._waiting: Counter[tuple[str, str]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), _GONE

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await (self._refusal_of(scope) or self._admit)(scope, receive, noting_status)
        finally:
            seconds = time.perf_counter() - started
            self._latency.labels(self._pattern_of(scope), status).observe(seconds)

    def _pattern_of(self, scope: Scope) -> str:
        """The route's pattern. With the path as a label, callers could create endless metric series."""
        if not (route := scope.get("route")):  # It was refused before it got there.
            routes = (each for each in self._app.routes if isinstance(each, Route))
            route = next((each for each in routes if each.path_regex.match(scope["path"])), None)
        return getattr(route, "path_format", "other")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request joins its queue once its body is here, so a slow sender takes nobody's place."""
        if (body := await self._body(receive)) is None:
            return None
        queue = scope["method"], scope["path"][1:].partition("/")[0]
        if isinstance(body, JSONResponse):
            return await body(scope, receive, send)
        if self._waiting[queue] >= MOST_WAITING:
            return await self._busy(scope, receive, send)
        whole = [{"type": "http.request", "body": body}]

        async def receiving() -> Message:
            return whole.pop() if whole else await receive()

        self._waiting[queue] += 1
        try:
            await self._app(scope, receiving, send)
        finally:
            self._waiting[queue] -= 1
            if not self._waiting[queue]:
                del self._waiting[queue]

    async def _body(self, receive: Receive) -> bytes | JSONResponse | None:
        """The whole body, or a refusal, or None if the sender has disconnected."""
        body = bytearray()
        try:
            while (message := await receive())["type"] != "http.disconnect":
                body += (piece := message.get("body", b""))
                self._arriving += len(piece)
                if len(body) > MOST_BODY_BYTES:  # One that comes in chunks states no length.
                    return refusal(413, _TOO_LARGE)
                if not message.get("more_body"):
                    return bytes(body)
                if self._arriving > _MOST_BYTES_ARRIVING:
                    return self._busy
            return None
        finally:
            self._arriving -= len(body)

    def _refusal_of(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        is_guarded = (scope["method"], scope["path"]) not in _OPEN
        if is_guarded and self._token:
            scheme, _, sent = headers.get("authorization", "").encode("latin-1").partition(b" ")
            takes_password = (scope["method"], scope["path"]) in _IN_A_BROWSER
            if takes_password and scheme.lower() == b"basic":
                with suppress(ValueError):
                    scheme, sent = b"bearer", base64.b64decode(sent).partition(b":")[2]
            if scheme.lower() != b"bearer" or not hmac.compare_digest(sent.strip(), self._token):
                message = f"send the service's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`."
                if takes_password:
                    return refusal(401, f"{message} {_AS_A_PASSWORD}", _ASKING_FOR_A_PASSWORD)
                return refusal(401, message, {"WWW-Authenticate": "Bearer"})
        elif is_guarded and not (self._options.allow_no_token or self._is_local(scope, headers)):
            return refusal(403, _NOT_LOCAL)
        if int(headers.get("content-length", 0)) > MOST_BODY_BYTES:
            return refusal(413, _TOO_LARGE)
        return None

    def _is_local(self, scope: Scope, headers: Headers) -> bool:
        """Listening on loopback is not enough: a proxy or a browser there passes on others' requests.

        A proxy says so, or keeps the caller's Host, or speaks HTTP/1.0, or is known by its program.
        """
        address, port = scope["server"]
        address = f"[{address}]" if ":" in address else address
        names = {"localhost", self._options.host.lower(), address}
        own = names | {f"{name}:{port}" for name in names}
        named = [*headers.getlist("host"), *headers.getlist("origin")]
        return (
            all(each.lower().removeprefix("http://") in own for each in named)
            and not any(map(_OF_A_PROXY.search, headers))
            and scope["http_version"] != "1.0"
            and not scope.get("state", {}).get(IS_A_PROXYS, bool)()
        )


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
