"""Listening on a port, with one worker or several, until a signal ends it."""

import ipaddress
import os
import signal
import socket
import tempfile
import time
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.process import noting_termination
from bigfair.serve.guard import SECONDS_TO_KEEP_ALIVE, Connection, allow_many_connections
from bigfair.serve.options import TOKEN_VARIABLE, ServeOptions, token

_SECONDS_TO_FINISH_REQUESTS = 4  # `docker stop` gives 10, also for tasks, the log and the state.
_BACKLOG = 2_048
_SECONDS_BETWEEN_STARTS = 2
_SECONDS_FOR_A_SIGN_OF_LIFE = 60  # Importing torch on a busy machine can take a worker that long.


def bind(host: str, port: int, allow_no_token: bool) -> socket.socket:
    """It does not listen yet, so nobody is kept waiting while the model loads."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or token()):
            if not allow_no_token:
                raise InputError(
                    f"--host {host} lets other machines read and change what is recommended.\nSet "
                    f"{TOKEN_VARIABLE} to a secret, or give --allow-no-token if a proxy guards it."
                )
            warn(f"anyone who can reach {host} can read and change what is recommended.")
        bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    return bound


def run_service(options: ServeOptions, bound: socket.socket) -> None:
    from bigfair.serve.app import build_app
    from bigfair.serve.state.state_copy import open_log
    from bigfair.serve.status import SHARED_FOLDER_VARIABLE
    from bigfair.serve.worker import open_replica

    allow_many_connections()
    configure = partial(
        uvicorn.Config,
        http=Connection,
        loop="asyncio",  # uvloop accepts one connection a turn, and so would hide the queue.
        timeout_keep_alive=SECONDS_TO_KEEP_ALIVE,
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH_REQUESTS,
    )
    if options.workers == 1:
        server = uvicorn.Server(configure(build_app(options)))
        _announce(options, bound)
        with noting_termination():  # uvicorn raises the signal again once it has shut down.
            server.run([bound])
    else:
        open_replica(options)  # Report a bad model or state once, and not in each worker.
        config = configure(
            partial(_worker_app, options, os.getpid()),
            factory=True,
            workers=options.workers,
            timeout_worker_healthcheck=_SECONDS_FOR_A_SIGN_OF_LIFE,
        )
        with tempfile.TemporaryDirectory(prefix="bigfair-metrics-") as folder:
            os.environ[SHARED_FOLDER_VARIABLE] = folder
            _announce(options, bound)
            _Supervisor(config, [bound]).run()
    try:
        open_log(options.state).finish()
    except BigfairError as error:
        raise BigfairError(
            f"the latest writes are still in the state's -wal file, so keep the two together: {error}"
        ) from error
    note("Stopped. All that was acknowledged is stored.")


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # With our copy of its pipe open, a worker that dies while it is asked for a sign of life
        # would be waited for in full.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def _worker_app(options: ServeOptions, supervisor: int) -> ASGIApp:
    from bigfair.serve.app import build_app

    def stop_if_orphaned() -> None:
        """Otherwise the workers of a killed service would keep its port."""
        if os.getppid() != supervisor:
            signal.raise_signal(signal.SIGTERM)

    told = None
    while True:  # If it gave up, uvicorn would stop the other workers, which may be answering.
        try:
            return build_app(options, {stop_if_orphaned: 0.2})
        except BigfairError as error:
            if str(error) != told:
                warn(f"a worker cannot start yet, and keeps trying: {(told := str(error))}")
        time.sleep(_SECONDS_BETWEEN_STARTS)
        stop_if_orphaned()


def _announce(options: ServeOptions, bound: socket.socket) -> None:
    bound.listen(_BACKLOG)
    host, port = bound.getsockname()[:2]
    state = "on its server" if "://" in options.state else f"in {options.state}"
    address = f"[{host}]" if ":" in host else host
    note(f"Serving {options.model} at http://{address}:{port}, with its state {state}")
