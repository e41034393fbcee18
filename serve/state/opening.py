"""From `--state` to its store."""

from pathlib import Path

from bigfair.core.errors import InputError
from bigfair.serve.state.log import StateLog
from bigfair.serve.state.redis_log import RedisLog
from bigfair.serve.state.sqlite_log import SqliteLog


def open_log(state: str) -> StateLog:
    if state.startswith(("redis://", "rediss://")):
        return RedisLog(state)
    if "://" in state:
        raise InputError("--state takes a file's path, or redis://HOST:PORT, for Valkey too.")
    path = Path(state).expanduser().absolute()
    return SqliteLog(path / "state.db" if path.is_dir() else path)
