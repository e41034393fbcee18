"""One worker's FastAPI application, and its background tasks."""

import ctypes
import gc
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from bigfair.core import __version__
from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.process import yield_to_other_threads
from bigfair.serve.guard import Guard, refusal
from bigfair.serve.messages import Refusal, fault_of
from bigfair.serve.options import ServeOptions, token
from bigfair.serve.routes import Routes
from bigfair.serve.state import StateAway
from bigfair.serve.status import Metrics
from bigfair.serve.worker import Worker

Tasks = dict[Callable[[], None], float]  # each with the seconds between its runs

_SECONDS_FOR_TASKS_TO_END = 1
_LOW_PRIORITY_SECONDS = 1  # A task that runs this seldom gets a low priority.
_SECONDS_FOR_THE_LOG = 3
_SWITCH_INTERVAL_SECONDS = 0.0002


def build_app(options: ServeOptions, more_tasks: Tasks | None = None) -> ASGIApp:
    replica = (worker := Worker(options)).replica
    if as_of := replica.model.recommender.recommend(candidates=[]).counts_as_of:
        note(f"Popularity is that of {as_of:%Y-%m-%d %H:%M} UTC, until /events gets fresh views.")
    worker.follow_production()  # so that a restart gives each reader their arm at once
    tasks = {
        worker.follow: 0.03,
        worker.apply_edits: 0.02,
        worker.keep_prepared: 0.02,
        replica.try_writing: 0.5,
        replica.save_snapshot_if_due: 1.0,
        worker.follow_production: 1.0,
        replica.tidy: 1.0,
        worker.restore: 0.9,  # An erasure must not wait behind requests.
        _return_freed_memory: 60.0,
    }
    if worker.log_writer:
        tasks[worker.log_writer.write_if_due] = 1.0
    app = app_of(worker, tasks | (more_tasks or {}))
    # A request releases the GIL at every torch operator, and must get it back quickly from a task.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # A full collection over all of torch's objects would stall requests for 0.2 s.
    return app


def app_of(worker: Worker, tasks: Tasks) -> ASGIApp:
    metrics = Metrics(worker)
    app = FastAPI(
        title="bigfair",
        version=__version__,
        docs_url=None,  # Those pages load their scripts from another host.
        redoc_url=None,
        lifespan=partial(_running_tasks, worker, tasks),
        responses={
            "4XX": {"model": Refusal, "description": "Refused, and why."},
            503: {"model": Refusal, "description": "It is busy, or its store is away."},
        },
    )
    Routes(worker, metrics).add_to(app.router)
    for kind in (HTTPException, RequestValidationError, InputError, StateAway):
        app.add_exception_handler(kind, _refuse)
    if token():
        schema = app.openapi()
        schema["security"] = [{"token": []}]
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return Guard(app, worker.options, metrics.latency)  # outermost, where a refusal costs the least


def _return_freed_memory() -> None:
    """A failed request's body is in a reference cycle with its error, and glibc keeps freed memory."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@asynccontextmanager
async def _running_tasks(worker: Worker, tasks: Tasks, _app: FastAPI) -> AsyncIterator[None]:
    stopping = threading.Event()

    def repeat(task: Callable[[], None], seconds: float) -> None:
        if seconds >= _LOW_PRIORITY_SECONDS:
            yield_to_other_threads()
        while not stopping.wait(seconds):
            try:
                task()
            except Exception:  # A thread that died would silently leave the service stale.
                warn(traceback.format_exc())

    threads = [threading.Thread(target=repeat, args=each, daemon=True) for each in tasks.items()]
    for thread in threads:
        thread.start()
    yield
    stopping.set()
    deadline = time.monotonic() + _SECONDS_FOR_TASKS_TO_END
    for thread in threads:
        thread.join(deadline - time.monotonic())
    if worker.log_writer:  # What it cannot write in time stays in the state, for the next start.
        (last := threading.Thread(target=worker.log_writer.write, daemon=True)).start()
        last.join(_SECONDS_FOR_THE_LOG)


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        return refusal(422, _explained(error.errors()[0], request))
    if isinstance(error, StateAway):
        message = "the state's store is away, so this may not be stored. Send it again later."
        return refusal(503, message, {"Retry-After": "1"})
    return refusal(422, str(error))


def _explained(problem: dict[str, Any], request: Request) -> str:
    if "json" not in request.headers.get("content-type", ""):
        return "send the body as JSON, with `Content-Type: application/json`."
    if problem["type"] == "json_invalid":
        return f"the body is not JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}."
    return f"{fault_of(problem['loc'][1:], problem['msg'])} /openapi.json has the schema."
