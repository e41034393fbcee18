"""Showing the end of a process's log file if it is killed or aborts, as NCCL's watchdog makes it."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from bigfair.core.console import log_file, screen_descriptor

# Its input ends with no line only if the process is gone.
_WITNESS = 'trap "" INT TERM; read -r _ || { echo "$1"; tail -n 20 "$2"; }'


@contextmanager
def showing_log_after_crash() -> Iterator[None]:
    """Only under a launcher, where that file lies on some node, and the job's log is all there is."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    log = log_file().name
    heading = f"error: rank {os.environ['RANK']} on {socket.gethostname()} has died. {log} ends:"
    command = ["sh", "-c", _WITNESS, "witness", heading, log]
    witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=screen_descriptor())
    try:
        yield
    finally:
        witness.communicate(b"\n")
