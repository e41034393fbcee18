"""The routes for lists, health and metrics. Whatever may wait for the store runs in a thread."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import fastapi
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from bigfair.events.times import time_of
from bigfair.recommend.arguments import (
    microseconds_now,
)
from bigfair.recommend.lists import Ranking
from bigfair.recommend.request import Request
from bigfair.serve import messages
from bigfair.serve.request_ids import ServedList, reader_mark, request_id
from bigfair.serve.state.arms import Prepared, ServedArm
from bigfair.serve.state.log import StateAway
from bigfair.serve.state.replica import ServedModel
from bigfair.serve.status import Metrics, editors_page
from bigfair.serve.worker import Worker

_THREADS_FOR_HISTORIES = 4
_SECONDS_FOR_A_HISTORY = 1
_RANDOM = random.Random()  # Our own, since a plugin may seed the common one.
_LARGEST_BATCH = 32  # Between two batches the loop takes in new requests, or refuses them.


class Routes:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._replica, self._metrics = worker, worker.replica, metrics
        self._batches = _Batches()
        # A separate pool, since writes that wait for the store may take all the shared threads.
        self._history_threads = ThreadPoolExecutor(_THREADS_FOR_HISTORIES)

    def add_to(self, router: APIRouter) -> None:
        router.get("/", response_class=HTMLResponse)(self.editors_page)
        router.post("/recommend", response_model=messages.Answer)(self.recommend)
        router.get("/health", openapi_extra={"security": []})(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)

    def editors_page(self, request: fastapi.Request) -> HTMLResponse:
        """Today's click rates, a newcomer's front page, editors' rules and any problem."""
        page = editors_page(self._worker, str(request.base_url))
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})

    async def recommend(self, question: messages.Question) -> Response:
        """Rank candidates, or choose a front page. Without a history, the remembered one counts."""
        asked: Any = {"variety": self._worker.options.variety, "skip_unknown": True}
        asked |= {name: value for name, value in question if value is not None}
        user_id = asked["user_id"] = self._worker.reader(asked.get("user_id"))
        if "history" in asked:
            length = len(asked["history"])
        else:
            asked["history"], length = await self._remembered(user_id, asked.get("time"))
        request = Request(**asked)
        arm, assigned = self._worker.arm_for(user_id)
        for subject in request.interests or ():  # Encoding it must not hold up other requests.
            await run_in_threadpool(arm.answering.recommender.interest_vector, subject)
        if request.time:
            model, ranking = await run_in_threadpool(self._replayed, arm, request, request.time)
        else:
            prepared = arm.prepared_for_request() or await run_in_threadpool(arm.prepare)
            model, ranking = prepared.model, await self._batches.rank(request, prepared)
        listed = ranking.to_dicts()
        if shuffled := self._should_shuffle(model, ranking, request.time):
            _RANDOM.shuffle(listed)
        name, share, experiment = assigned
        reader = reader_mark(user_id, self._replica.state.secret)
        page, context = request.page, dict(request.context or {})
        served = ServedList(
            model.identity, name, length, page, context, shuffled, share, experiment, reader
        )
        if name:
            self._metrics.arm_requests.labels(name).inc()
        is_cold = length <= model.folder.record.cold_threshold
        (self._metrics.cold_requests if is_cold else self._metrics.heavy_requests).inc()
        self._metrics.unknown_ids.inc(len(ranking.unknown))
        ids = [str(each["news_id"]) for each in listed]
        answer = {
            "recommendations": listed,
            "unknown": ranking.unknown,
            "unknown_filters": ranking.unknown_filters,
            "counts_as_of": ranking.counts_as_of,
            "request_id": request_id(served, ids, self._replica.state.secret),
            "model": served.model,
            "arm": served.arm,
        }
        return Response(to_json(answer), media_type="application/json")

    def _should_shuffle(self, model: ServedModel, ranking: Ranking, time: datetime | None) -> bool:
        """A list with a pinned story is never shuffled, since the pin must keep its place."""
        if _RANDOM.random() >= self._worker.options.shuffle_share or len(ranking) < 2:
            return False
        now = time_of(time) if time else microseconds_now()
        pinned = {pin.news_id for pin in model.recommender.catalogue.pins if now < pin.until}
        return pinned.isdisjoint(each.news_id for each in ranking)

    async def _remembered(
        self, user_id: str | None, time: datetime | None
    ) -> tuple[list[str], int]:
        """The history and its length. If the store is away, those of a newcomer."""
        if not (user_id and self._worker.options.remember):
            return [], 0
        if self._replica.can_read:
            recalled = self._history_threads.submit(self._worker.histories.of, user_id)
            with suppress(StateAway, TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_A_HISTORY):
                    history = await asyncio.wrap_future(recalled)
                return history.before(time_of(time) if time else None)
        self._metrics.histories_missed.inc()
        return [], 0

    def _replayed(
        self, arm: ServedArm, request: Request, time: datetime
    ) -> tuple[ServedModel, Ranking]:
        """A replay runs faster than replicas follow each other, and must see all earlier writes."""
        if not self._replica.trouble:
            arm.replica.follow()
        arm.replica.apply_edits()
        recommender = (model := arm.replica.model).recommender
        return model, recommender.rank([request], *recommender.lister_at(time))[0]

    async def health(self) -> messages.Health:
        """200 as long as it can recommend. It needs no token, and so names no path."""
        problems = [name for name, is_so in self._worker.problems().items() if is_so]
        experiment = None
        if running := self._worker.watcher.experiment:
            plan, candidate = running.plan, running.candidate.answering.identity
            experiment = messages.Experiment(id=plan.id, candidate=candidate, share=plan.share)
        status, model = "degraded" if problems else "ok", self._worker.control.answering.identity
        fields = {"status": status, "model": model, "experiment": experiment, "problems": problems}
        return messages.Health.model_validate(fields)

    def metrics(self) -> Response:
        """For Prometheus."""
        return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST)


class _Queued(NamedTuple):
    request: Request
    prepared: Prepared
    answer: asyncio.Future[Ranking]


class _Batches:
    """Ranks the requests that are waiting at one moment together, and never waits for more.

    Most of a ranking's time goes to starting small operators, which a batch does only once.
    """

    def __init__(self) -> None:
        self._waiting: list[_Queued] = []

    def rank(self, request: Request, prepared: Prepared) -> asyncio.Future[Ranking]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._rank_some)
        self._waiting.append(_Queued(request, prepared, answer := loop.create_future()))
        return answer

    def _rank_some(self) -> None:
        # An experiment's two arms arrive mixed, so a batch passes over the other arm's requests.
        prepared, batch, rest = self._waiting[0].prepared, list[_Queued](), list[_Queued]()
        for each in self._waiting:
            (batch if each.prepared is prepared and len(batch) < _LARGEST_BATCH else rest).append(
                each
            )
        self._waiting = rest
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._rank_some)
        batch = [each for each in batch if not each.answer.cancelled()]
        try:
            requests = [each.request for each in batch]
            rankings = prepared.model.recommender.rank(
                requests, prepared.lister, microseconds_now()
            )
        except Exception as error:  # Pass it on, or the requests would wait for ever.
            for each in batch:
                each.answer.set_exception(error)
            return
        for each, ranking in zip(batch, rankings, strict=True):
            each.answer.set_result(ranking)
